"""Typed calls of GroupNorm's and InstanceNorm's operators. Their schemas are in csrc/ops."""

from torch import Tensor

from .._core.library import VERDICTS, load_short_cut, ops
from .._norm.epilogue import Epilogue
from .._norm.ops import Transform
from .arguments import Groups, Modulation, groups_of_call

GROUP_NORM, INSTANCE_NORM = ops.group_norm, ops.instance_norm
ACCEPTS = ops._group_norm_accepts.default

# Takes the input, the fields of Groups, Epilogue and Modulation, and `inplace`. Gives None unless
# the call is ordinary.
try_ordinary_call = load_short_cut("group_norm", VERDICTS)
# Takes the input and the fields of Groups. Gives None unless they have the usual types.
try_accepts = load_short_cut("group_accepts", VERDICTS)


def accepts(input: Tensor, *groups: object) -> bool:
    """The same answer from an operator, which fake tensors can be put to."""
    return ACCEPTS(input, *groups).numel() == 1


def accepts_group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> bool:
    """For the arguments of ``F.group_norm``."""
    return accepts(input, *groups_of_call(num_groups, weight, bias, eps))


def accepts_instance_norm(input: Tensor, *others: object) -> bool:
    """For the arguments of ``F.instance_norm``."""
    return accepts(input, None, *others)


def group_norm(input: Tensor, groups: Groups, epilogue: Epilogue, modulation: Modulation) -> Tensor:
    """One of the two public, differentiable operators."""
    num_groups, mean, var, weight, bias, use_input_stats, momentum, eps = groups
    rest = eps, *epilogue.flat(), *modulation
    if num_groups is None:
        return INSTANCE_NORM.default(
            input, mean, var, weight, bias, use_input_stats, momentum, *rest
        )
    return GROUP_NORM.default(input, num_groups, weight, bias, *rest)


def group_norm_eager(
    input: Tensor,
    groups: Groups,
    epilogue: Epilogue,
    modulation: Modulation,
    *,
    inplace: bool,
    exact_hooks: bool,
) -> Tensor:
    """As `group_norm`, but it cannot be traced."""
    num_groups, mean, var, weight, bias, use_input_stats, momentum, eps = groups
    settings = use_input_stats, momentum, *modulation, inplace, exact_hooks
    transform = Transform(weight, bias, eps, epilogue).flat()
    output = ops._group_norm_eager.default(input, num_groups, mean, var, *settings, *transform)
    return input if output is None else output
