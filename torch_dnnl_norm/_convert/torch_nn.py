"""Adapters for torch.nn's norm layers and Sequential."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm

from .. import _fx, _modules, functional
from .._checks import FLOAT_DTYPES
from .._routing import uses_kernels
from .adapter import Adapter
from .classes import stock_class
from .site import RUNNERS, Site, activation_of, is_observed


def run_stock_layer(
    layer: Any, x: Tensor, residual: Tensor | None, activation: str | None, slope: float
) -> Tensor:
    return _modules.run_layer(layer, _modules.in_stock_layout(x), residual, activation, slope)


def _run_our_layer(
    layer: Any, x: Tensor, residual: Tensor | None, activation: str | None, slope: float
) -> Tensor:
    return _modules.run_layer(layer, x, residual, activation, slope, layer.inplace, layer._frozen)


def _trace(layer: Any, x: Any) -> Any:
    if not isinstance(x, Proxy):
        return NotImplemented
    # The tracer has already recorded any hooks, which a call to the module would run again.
    if _fx.path_of(layer, x) and not is_observed(layer):
        return _fx.call_as(stock_class(type(layer)), layer, x)
    return _fx.batch_norm(layer, x) if isinstance(layer, _BatchNorm) else NotImplemented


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
