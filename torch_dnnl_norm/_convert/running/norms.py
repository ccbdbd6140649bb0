"""Turns each kind of norm call into a `Norm`, or declines it.

A Norm runs late, so it must not fail. Whatever might is declined, and stock code then raises its
own error on the program's own line.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._batch_norm.arguments import State
from ..._batch_norm.function import accepts
from ..._batch_norm.layout import in_stock_layout
from ..._batch_norm.modules import FusedBatchNorm
from ..._batch_norm.state import state_of
from ..._core import torch_private
from ..._core.checks import FLOAT_DTYPES
from ..._core.enums import Algorithm
from ..._core.routing import has_kernels
from ..._core.torch_private import BatchNormBase
from ..._lrn import ops as lrn_ops
from ..._sync import SyncBatchNorm
from .frozen import USUAL_EPS, Frozen
from .purity import TENSORS
from .values import Norm

_NUMBERS = (float, int)


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


BATCH_NORM_PARAMETERS = _defaults(F.batch_norm)
LRN_PARAMETERS = _defaults(F.local_response_norm)
DROPOUT_PARAMETERS = _defaults(F.dropout)


def bind(
    parameters: dict[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any] | None:
    """Every argument, in order. One that is missing comes out as `inspect.Parameter.empty`."""
    if len(args) == len(parameters) and not kwargs:
        return list(args)
    later = list(parameters)[len(args) :]
    if len(args) > len(parameters) or any(name not in later for name in kwargs):
        return None
    return [*args, *(kwargs.get(name, parameters[name]) for name in later)]


def is_norm(module: object) -> bool:
    """Whether `module` is a BatchNorm or an LRN, of any library."""
    return _is_norm_class(type(module))


@torch_private.constant_when_traced
def _is_norm_class(cls: type) -> bool:
    # Each library has a frozen BatchNorm of its own, and they share only the name.
    return issubclass(cls, (BatchNormBase, nn.LocalResponseNorm)) or (
        issubclass(cls, nn.Module) and any("FrozenBatchNorm" in c.__name__ for c in cls.__mro__)
    )


def _stock_norm(layer: nn.Module | None, x: Tensor, state: State, owns: bool) -> Norm:
    synchronized = isinstance(layer, SyncBatchNorm) and layer._peers() is not None
    arranged = in_stock_layout(x, state, synchronized)
    return Norm(layer, arranged, state, owns or arranged is not x)


def of_stock_layer(layer: BatchNormBase, x: Any, owns: bool) -> Norm | None:
    if type(x) not in TENSORS:
        return None
    torch_private.check_input_rank(layer, x)
    state = state_of(layer, layer.training)
    return _stock_norm(layer, x, state, owns) if accepts(x, state) else None


def of_our_layer(layer: FusedBatchNorm, x: Any, owns: bool) -> Norm | None:
    state = state_of(layer, layer.training and not layer._frozen)
    if not accepts(x, state) or x.shape[1] != layer.num_features:
        return None
    layer._check_input_dim(x)
    if not isinstance(layer, SyncBatchNorm):
        return Norm(layer, x, state, owns)
    norm = (_stock_norm if layer._stock_layout else Norm)(layer, x, state, owns)
    norm.synchronizer = layer
    return norm


def of_function(layer: nn.Module | None, x: Any, owns: bool, rest: Sequence[Any]) -> Norm | None:
    state = State(*rest)
    accepted = state.momentum is not None and accepts(x, state)
    return _stock_norm(layer, x, state, owns) if accepted else None


def of_frozen_layer(layer: Any, x: Any, owns: bool, frozen: Frozen) -> Norm | None:
    vectors = layer.running_mean, layer.running_var, layer.weight, layer.bias
    if not has_kernels(x, *vectors) or any(vector is None for vector in vectors):
        return None
    # Stock is plain arithmetic, which promotes, broadcasts, and keeps any order of axes.
    dtype = layer.weight.dtype
    if x.is_nested or x.dim() != 4 or torch.promote_types(x.dtype, dtype) != dtype:
        return None
    if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
        return None
    state = State(*vectors, False, 0.0, layer.eps if frozen.has_eps else USUAL_EPS)
    promoted = x.to(dtype)
    if not accepts(promoted, state):
        return None
    norm = Norm(layer, promoted, state, owns or promoted is not x)
    norm.stock_saves_input = False
    return norm


def run_lrn(x: Any, size: Any, *scalars: Any) -> Tensor | None:
    if not has_kernels(x) or x.is_nested or x.dim() < 3 or x.dtype not in FLOAT_DTYPES:
        return None
    if type(size) is not int or size < 1:
        return None
    if not all(type(each) in _NUMBERS and abs(each) < math.inf for each in scalars):
        return None
    if x.element_size() < 4 and torch.is_autocast_enabled(x.device.type):  # noqa: SIM102
        if x.is_cuda or x.dim() > 3:  # Where autocast widens one of stock's steps.
            x = x.float()
    alpha, beta, k = scalars
    window = lrn_ops.checked_window(size, alpha, beta, k, Algorithm.LRN_ACROSS_CHANNELS, "torch")
    return lrn_ops.lrn(x, window)
