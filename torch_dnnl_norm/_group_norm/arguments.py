"""The values that describe a GroupNorm or InstanceNorm call, beside its input and its Epilogue."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._core.library import plain_members

_OF_GROUP_NORM = "num_groups", "weight", "bias", "eps"
_OF_INSTANCE_NORM = "running_mean", "running_var", "weight", "bias", "momentum", "eps"


class Groups(NamedTuple):
    """What a layer brings to one call. All but the first are ``F.instance_norm``'s arguments."""

    num_groups: int | None  # None for InstanceNorm. Only that has running statistics.
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    use_input_stats: bool
    momentum: float
    eps: float


class Modulation(NamedTuple):
    """A scale and a shift for each channel of each sample."""

    scale: Tensor | None = None
    shift: Tensor | None = None


NO_MODULATION = Modulation()


def groups_of_call(
    num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Groups:
    """From ``F.group_norm``'s arguments."""
    return Groups(num_groups, None, None, weight, bias, True, 0.0, eps)


def groups_of(layer: nn.Module) -> Groups:
    """By stock's rules, for either kind of layer."""
    if isinstance(layer, nn.GroupNorm):
        return groups_of_call(*_members(layer, _OF_GROUP_NORM))
    mean, var, weight, bias, momentum, eps = _members(layer, _OF_INSTANCE_NORM)
    use_input_stats = layer.training or not layer.track_running_stats
    momentum = 0.0 if momentum is None else momentum
    return Groups(None, mean, var, weight, bias, use_input_stats, momentum, eps)


def _members(layer: nn.Module, names: tuple[str, ...]) -> Any:
    found = None if is_dynamo_compiling() else plain_members(layer, names)
    return found or [getattr(layer, name) for name in names]
