"""The ways in which a program calls each kind of norm, and how each call becomes a `Norm`.

A Norm runs late, so it must not fail. Whatever might is declined, and stock code then raises its
own error on the program's own line. So the annotations here say what a valid call passes, and each
function checks for itself what it really got.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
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
from ..._core.torch_private import INSTANCE_NORM_STEPS, BatchNormBase, InstanceNormBase
from ..._group_norm import function as group_norm
from ..._group_norm import layout as group_layout
from ..._group_norm.arguments import Groups, groups_of, groups_of_call
from ..._group_norm.modules import FusedGroups
from ..._kinds import BATCH_NORM, GROUP_NORM, INSTANCE_NORM, LRN, STOCK_LAYERS, NormKind
from ..._lrn import ops as lrn_ops
from ..._norm.layout import is_channels_last
from ..._sync import SyncBatchNorm
from . import pending
from .pending import Norm
from .purity import TENSORS

_NUMBERS = (float, int)


class Kind(NamedTuple):
    """One way to call a norm."""

    # Takes the layer, the input, whether nothing else can see that, and the other arguments.
    start: Callable[..., Norm | None]
    parameters: dict[str, object]  # With their defaults. A layer's forward has `self` first.
    waits: bool = True  # For an add and an activation.
    applies: Callable[..., bool] | None = None  # To this layer, whatever its input.
    modulates: bool = False  # It takes in a scale and a shift for each sample.


def defaults(function: Callable[..., object]) -> dict[str, object]:
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


def bind(
    parameters: dict[str, object], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Sequence[Any] | None:
    """Every argument, in order. One that is missing comes out as `inspect.Parameter.empty`."""
    later = list(parameters)[len(args) :]
    if len(args) > len(parameters) or any(name not in later for name in kwargs):
        return None
    return [*args, *(kwargs.get(name, parameters[name]) for name in later)]


def is_norm(module: object) -> bool:
    """Whether `module` is one of the norms that we have kernels for, of any library."""
    cls = type(module)
    return isinstance(module, STOCK_LAYERS) or is_written_out(cls) or _wraps_a_function(cls)


@torch_private.constant_when_traced
def _wraps_a_function(cls: type) -> bool:
    """An adaptive norm, which calls stock's function with no layer of stock's."""
    if "Norm" not in cls.__name__ or not issubclass(cls, nn.Module):
        return False
    names = set(getattr(getattr(cls.forward, "__code__", None), "co_names", ()))
    return bool(names & {"group_norm", "instance_norm"} and names & {"F", "functional"})


@torch_private.constant_when_traced
def is_written_out(cls: type) -> bool:
    """Each library has a frozen BatchNorm of its own, in arithmetic. They share only the name."""
    for base in cls.__mro__:
        if "FrozenBatchNorm" in base.__name__:
            return issubclass(cls, nn.Module)
    return False


def _in_stocks_place(
    layer: nn.Module | None, x: Tensor, owns: bool, state: State
) -> pending.BatchNorm:
    synchronized = isinstance(layer, SyncBatchNorm) and layer._peers() is not None
    arranged = in_stock_layout(x, state, synchronized)
    return pending.BatchNorm(layer, arranged, owns or arranged is not x, state)


def _stock_layer(layer: BatchNormBase, x: Tensor, owns: bool) -> Norm | None:
    if type(x) not in TENSORS:
        return None
    torch_private.check_input_rank(layer, x)
    state = state_of(layer, layer.training)
    return _in_stocks_place(layer, x, owns, state) if accepts(x, state) else None


def _our_layer(layer: FusedBatchNorm, x: Tensor, owns: bool) -> Norm | None:
    state = state_of(layer, layer.training and not layer._frozen)
    if not accepts(x, state) or x.shape[1] != layer.num_features:
        return None
    layer._check_input_dim(x)
    if not isinstance(layer, SyncBatchNorm):
        return pending.BatchNorm(layer, x, owns, state)
    norm = (_in_stocks_place if layer._stock_layout else pending.BatchNorm)(layer, x, owns, state)
    norm.synchronizer = layer
    return norm


def _has_no_epilogue(layer: FusedBatchNorm) -> bool:
    return layer.activation is None and not layer._needs_residual


def _function(layer: nn.Module | None, x: Tensor, owns: bool, *rest: Any) -> Norm | None:
    state = State(*rest)
    accepted = state.momentum is not None and accepts(x, state)
    return _in_stocks_place(layer, x, owns, state) if accepted else None


def _with_groups(
    layer: nn.Module | None, x: Tensor, owns: bool, groups: Groups, as_stock: bool = True
) -> Norm | None:
    if not group_norm.accepts(x, groups):
        return None
    ready = x
    if as_stock:
        ready, groups = group_layout.as_autocast_would(x, groups)
        ready = group_layout.in_stock_layout(ready, groups)
    return pending.GroupNorm(layer, ready, owns or ready is not x, groups)


def _group_layer(layer: nn.GroupNorm, x: Tensor, owns: bool) -> Norm | None:
    return _with_groups(layer, x, owns, groups_of(layer), not isinstance(layer, FusedGroups))


def _instance_layer(layer: InstanceNormBase, x: Tensor, owns: bool) -> Norm | None:
    if type(x) not in TENSORS or x.is_nested:
        return None
    torch_private.check_input_rank(layer, x)
    axis = x.dim() - torch_private.unbatched_rank(layer)
    if x.shape[axis] != layer.num_features:
        return None
    groups, as_stock = groups_of(layer), not isinstance(layer, FusedGroups)
    if axis == 1:
        return _with_groups(layer, x, owns, groups, as_stock)
    if (norm := _with_groups(layer, x.unsqueeze(0), False, groups, as_stock)) is None:
        return None
    return pending.UnbatchedInstanceNorm(layer, norm.input.squeeze(0), False, groups)


def _our_group_layer(layer: nn.GroupNorm | InstanceNormBase, x: Tensor, owns: bool) -> Norm | None:
    if isinstance(layer, nn.GroupNorm):
        return _group_layer(layer, x, owns)
    return _instance_layer(layer, x, owns)


def _has_no_activation(layer: FusedGroups) -> bool:
    return layer.activation is None


def _has_stock_steps(layer: InstanceNormBase) -> bool:
    own = layer.__dict__
    return _inherits_steps(type(layer)) and not any(name in own for name in INSTANCE_NORM_STEPS)


@torch_private.constant_when_traced
def _inherits_steps(cls: type) -> bool:
    steps = (getattr(cls, name) for name in INSTANCE_NORM_STEPS)
    return all(getattr(step, "__module__", None) == InstanceNormBase.__module__ for step in steps)


def _group_function(layer: nn.Module | None, x: Tensor, owns: bool, *rest: Any) -> Norm | None:
    return None if rest[0] is None else _with_groups(layer, x, owns, groups_of_call(*rest))


def _instance_function(layer: nn.Module | None, x: Tensor, owns: bool, *rest: Any) -> Norm | None:
    return _with_groups(layer, x, owns, Groups(None, *rest))


def _written_out(
    layer: nn.Module, x: Tensor, owns: bool, operator: str, operand: object
) -> Norm | None:
    if not has_kernels(x) or x.is_nested or x.dim() < 2 or x.dtype not in FLOAT_DTYPES:
        return None
    if not pending.is_for_each_channel(operand, x) or operand.dtype not in FLOAT_DTYPES:
        return None
    # Arithmetic promotes, and keeps any order of axes.
    if torch.promote_types(x.dtype, operand.dtype) != operand.dtype or not _is_dense(x):
        return None
    promoted = x.to(operand.dtype)
    norm = pending.Arithmetic(layer, promoted, owns or promoted is not x)
    return norm if norm.combine(operator, operand) and accepts(promoted, norm.state) else None


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or is_channels_last(x)


def _lrn(layer: nn.Module | None, x: Tensor, owns: bool, size: int, *scalars: float) -> Norm | None:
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
    return pending.Alone(layer, x, LRN, window)


def _as_function(kind: NormKind, start: Callable[..., Norm | None]) -> Kind:
    return Kind(start, kind.defaults, kind.takes_epilogue, None, kind.takes_modulation)


def _as_layer(
    kind: NormKind, start: Callable[..., Norm | None], applies: Callable[..., bool] | None = None
) -> Kind:
    parameters = defaults(kind.stock_layer.forward)
    return Kind(start, parameters, kind.takes_epilogue, applies, kind.takes_modulation)


WRITTEN_OUT = Kind(_written_out, {})
# By the function that the program calls. A layer that is not here is followed to its function.
KINDS: dict[Callable[..., object], Kind] = {
    BATCH_NORM.function: _as_function(BATCH_NORM, _function),
    BatchNormBase.forward: _as_layer(BATCH_NORM, _stock_layer),
    FusedBatchNorm.forward: _as_layer(BATCH_NORM, _our_layer, _has_no_epilogue),
    SyncBatchNorm.forward: _as_layer(BATCH_NORM, _our_layer, _has_no_epilogue),
    GROUP_NORM.function: _as_function(GROUP_NORM, _group_function),
    nn.GroupNorm.forward: _as_layer(GROUP_NORM, _group_layer),
    FusedGroups.forward: _as_layer(GROUP_NORM, _our_group_layer, _has_no_activation),
    INSTANCE_NORM.function: _as_function(INSTANCE_NORM, _instance_function),
    InstanceNormBase.forward: _as_layer(INSTANCE_NORM, _instance_layer, _has_stock_steps),
    LRN.function: _as_function(LRN, _lrn),
}
