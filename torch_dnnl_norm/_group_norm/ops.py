"""Typed calls of GroupNorm's and InstanceNorm's operators. Their schemas are in csrc/ops."""

from torch import Tensor

from .._core.library import VERDICTS, load_short_cut, ops
from .._norm.epilogue import Epilogue
from .._norm.ops import Transform
from .arguments import Groups, Modulation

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


def group_norm(input: Tensor, groups: Groups, epilogue: Epilogue, modulation: Modulation) -> Tensor:
    """One of the two public, differentiable operators."""
    residual, slopes = epilogue.tensors()
    slope = epilogue.slope if slopes is None else 0.0
    rest = groups.eps, epilogue.activation, slope, residual, slopes, *modulation
    if groups.num_groups is None:
        return INSTANCE_NORM.default(input, *groups[1:7], *rest)
    return GROUP_NORM.default(input, groups.num_groups, groups.weight, groups.bias, *rest)


def group_norm_eager(
    input: Tensor,
    groups: Groups,
    epilogue: Epilogue,
    modulation: Modulation,
    *,
    inplace: bool,
    exact_hooks: bool,
) -> tuple[Tensor, Tensor, Transform]:
    """As `group_norm`, but it cannot be traced. With the output come any saved stats, and what
    the kernels did with them.
    """
    num_groups, mean, var, weight, bias, use_input_stats, momentum, eps = groups
    settings = use_input_stats, momentum, *modulation, inplace, exact_hooks
    transform = Transform(weight, bias, eps, epilogue)
    output, stats, new_weight, new_bias = ops._group_norm_eager.default(
        input, num_groups, mean, var, *settings, *transform.flat()
    )
    transform = transform._replace(
        weight=weight if new_weight is None else new_weight,
        bias=bias if new_bias is None else new_bias,
        group_size=1 if num_groups is None else input.shape[1] // num_groups,
    )
    return input if output is None else output, stats, transform
