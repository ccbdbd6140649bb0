"""Typed calls of the kernel operators. Their schemas, in csrc/ops, describe the arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from .._core.activations import Activation
from .._core.library import ops
from .._core.torch_private import constant_when_traced
from .epilogue import Epilogue

# In a traced graph: the calls that give the output and then the stats, and one that takes those.
FORWARDS = ops._norm_forward.default, ops._norm_update.default
APPLY = ops._norm_apply.default
COPY = ops._copy.default


class Transform(NamedTuple):
    """What the kernels do to a normalized value."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    epilogue: Epilogue
    mask: Tensor | None = None
    group_size: int = 0  # The channels of a sample that share statistics. 0 for BatchNorm.

    def flat(self) -> tuple[object, ...]:
        """As the last arguments of a kernel operator."""
        activation, slope, residual, slopes = self.epilogue.flat()
        weight, bias, eps, _, mask, group_size = self
        return weight, bias, residual, eps, activation, slope, slopes, mask, group_size


class Forward(NamedTuple):
    """The last two are None unless backward needs them."""

    output: Tensor
    stats: Tensor  # The means, then the biased variances, in float64.
    workspace: Tensor


class Saved(NamedTuple):
    """What backward needs from forward."""

    input: Tensor | None
    stats: Tensor
    workspace: Tensor | None
    transform: Transform


class Wanted(NamedTuple):
    input: bool = False
    weight: bool = False
    bias: bool = False
    residual: bool = False
    slopes: bool = False
    sums: bool = False


class Gradients(NamedTuple):
    """Those that were not wanted are None."""

    input: Tensor
    weight: Tensor
    bias: Tensor
    residual: Tensor
    slopes: Tensor
    sums: Tensor  # Each channel's sums of g and of g * xhat, in float64.


class Keeping(NamedTuple):
    """What a node keeps for backward. csrc/ops/norm/keeping.h has the rule, and describes these."""

    input: bool
    weight: bool
    residual: bool
    slopes: bool
    copies: bool


class RankSums(NamedTuple):
    sums: Tensor  # `Gradients.sums` of each rank.
    values_per_channel: Tensor


def own_copy(tensor: Tensor) -> Tensor:
    """A differentiable copy for backward to keep. A compiler would remove a plain clone."""
    return COPY(tensor) if is_compiling() else tensor.clone()


def keeping(
    activation: Activation | None, wanted: Wanted, *, frozen: bool, slopes_are_cast: bool
) -> Keeping:
    return Keeping(*_keeping(activation, frozen, slopes_are_cast, *wanted))


@constant_when_traced
def _keeping(
    activation: Activation | None, frozen: bool, slopes_are_cast: bool, *wanted: bool
) -> tuple[bool, ...]:
    return tuple(ops._norm_keeping.default(activation, frozen, list(wanted), slopes_are_cast))


def forward(
    input: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    transform: Transform,
    *,
    for_backward: bool,
    into: Tensor | None = None,
) -> Forward:
    """Normalizes with the given statistics, or else with the batch's."""
    rest = for_backward, *transform.flat()
    if into is None:
        return Forward(*ops._norm_forward.default(input, mean, variance, *rest))
    given = mean, variance, None, None, False
    _, stats, workspace = ops._norm_forward_into.default(into, input, *given, *rest)
    return Forward(into, stats, workspace)


def apply(input: Tensor, stats: Tensor, transform: Transform) -> Forward:
    """As `forward` for backward, but a traced graph does not take `stats` for constants."""
    output, workspace = ops._norm_apply.default(input, stats, *transform.flat())
    return Forward(output, stats, workspace)


def backward(
    grad_output: Tensor,
    saved: Saved,
    wanted: Wanted,
    *,
    frozen: bool,
    ranks: RankSums | None = None,
    strides: Sequence[int] = (),
) -> Gradients:
    sums, count = (None, None) if ranks is None else ranks
    input, stats, workspace, transform = saved
    rest = frozen, list(wanted), list(strides), sums, count, *transform.flat()
    return Gradients(*ops._norm_backward.default(grad_output, input, stats, workspace, *rest))


def backward_into(
    grad_input: Tensor, grad_output: Tensor, saved: Saved, wanted: Wanted, *, frozen: bool
) -> Gradients:
    input, stats, workspace, transform = saved
    rest = input, stats, workspace, frozen, list(wanted), *transform.flat()
    _, *others = ops._norm_backward_into.default(grad_input, grad_output, *rest)
    return Gradients(grad_input, *others)
