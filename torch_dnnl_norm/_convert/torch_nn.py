"""Adapters for torch.nn's norm layers and Sequential."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm

from .. import functional
from .._batch_norm import modules as _modules
from .._batch_norm.arguments import Epilogue
from .._batch_norm.function import normalize
from .._batch_norm.fx import path_of, trace_layer
from .._batch_norm.layout import in_stock_layout
from .._batch_norm.state import state_of
from .._core.checks import FLOAT_DTYPES
from .._core.routing import uses_kernels
from .adapter import Adapter
from .classes import stock_class
from .fx import call_as
from .site import RUNNERS, Site, activation_of, is_observed


def run_stock_layer(
    layer: Any, x: Tensor, residual: Tensor | None, activation: Any, slope: float
) -> Tensor:
    layer._check_input_dim(x)
    state = state_of(layer, layer.training)
    return normalize(in_stock_layout(x), state, Epilogue(residual, activation, slope))


def _run_our_layer(
    layer: Any, x: Tensor, residual: Tensor | None, activation: Any, slope: float
) -> Tensor:
    return layer._run(x, Epilogue(residual, activation, slope))


def _trace(layer: Any, x: Any) -> Any:
    if not isinstance(x, Proxy):
        return NotImplemented
    # The tracer has already recorded any hooks, which a call to the module would run again.
    if path_of(layer, x) and not is_observed(layer):
        return call_as(stock_class(type(layer)), layer, x)
    return trace_layer(layer, x) if isinstance(layer, _BatchNorm) else NotImplemented


def _batch_norm_forward(layer: Any, x: Any) -> Any:
    return run_stock_layer(layer, x, None, None, 0.01) if uses_kernels(x) else _trace(layer, x)


def _lrn_forward(layer: Any, x: Any) -> Any:
    if not uses_kernels(x) or x.dtype not in FLOAT_DTYPES:
        return _trace(layer, x)
    if x.element_size() < 4 and torch.is_autocast_enabled(x.device.type):  # noqa: SIM102
        if x.is_cuda or x.dim() > 3:  # Where autocast widens one of stock's steps.
            x = x.float()
    return functional.local_response_norm(x, layer.size, layer.alpha, layer.beta, layer.k)


def run_layers(layers: Sequence[Any], x: Any) -> Any:
    """What a Sequential of `layers` does."""
    fused = False
    for index, layer in enumerate(layers):
        if fused:
            fused = False
        elif (
            type(layer) in RUNNERS and index + 1 < len(layers) and activation_of(layers[index + 1])
        ):
            x, fused = Site(layer, layers[index + 1]).run(x), True
        else:
            x = layer(x)
    return x


def plain_layers(module: Any) -> list[Any]:
    """The layers of `module` if it is a plain Sequential, converted or not, and else nothing."""
    return list(module) if stock_class(type(module)) is nn.Sequential else []


def _sequential_forward(sequential: Any, x: Any) -> Any:
    return run_layers(list(sequential), x)


def _sequential_sites(sequential: Any) -> Iterator[Site]:
    for layer, following in pairwise(sequential):
        if hasattr(layer, "running_var") and following is not None:
            yield Site(layer, following)


SEQUENTIAL = Adapter({"forward": _sequential_forward}, sites=_sequential_sites)
_BATCH_NORM = Adapter({"forward": _batch_norm_forward}, runner=run_stock_layer, is_norm=True)

ADAPTERS = {
    "torch.nn.modules.container.Sequential": SEQUENTIAL,
    "torch.nn.modules.batchnorm.BatchNorm1d": _BATCH_NORM,
    "torch.nn.modules.batchnorm.BatchNorm2d": _BATCH_NORM,
    "torch.nn.modules.batchnorm.BatchNorm3d": _BATCH_NORM,
    "torch.nn.modules.normalization.LocalResponseNorm": Adapter(
        {"forward": _lrn_forward}, is_norm=True
    ),
}

RUNNERS.update(
    dict.fromkeys(
        (_modules.BatchNorm1d, _modules.BatchNorm2d, _modules.BatchNorm3d), _run_our_layer
    )
)
