"""Typed calls of the kernel operators. Their schemas, in csrc/ops, describe the arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._core.library import ops
from .epilogue import Epilogue

# In a traced graph: the calls that give the output and then the stats, and one that takes those.
FORWARDS = ops._batch_norm_forward.default, ops._batch_norm_update.default
APPLY = ops._batch_norm_apply.default


class Transform(NamedTuple):
    """What the kernels do to a normalized value."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    epilogue: Epilogue
    mask: Tensor | None = None
    group_size: int = 0  # The channels of a sample that share statistics. 0 for BatchNorm.

    def flat(self) -> tuple[object, ...]:
        residual, activation, slope = self.epilogue
        slopes = self.epilogue.tensors()[1]
        epilogue = activation, slope if slopes is None else 0.0, slopes
        return self.weight, self.bias, residual, self.eps, *epilogue, self.mask, self.group_size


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


class RankSums(NamedTuple):
    sums: Tensor  # `Gradients.sums` of each rank.
    values_per_channel: Tensor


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
        return Forward(*ops._batch_norm_forward.default(input, mean, variance, *rest))
    given = mean, variance, None, None, False
    return Forward(into, *ops._batch_norm_forward_into.default(into, input, *given, *rest)[1:])


def apply(input: Tensor, stats: Tensor, transform: Transform) -> Forward:
    """As `forward` for backward, but a traced graph does not take `stats` for constants."""
    output, workspace = ops._batch_norm_apply.default(input, stats, *transform.flat())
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
    rest = frozen, list(wanted), list(strides), sums, count, *saved.transform.flat()
    return Gradients(*ops._batch_norm_backward.default(grad_output, *saved[:3], *rest))


def backward_into(
    grad_input: Tensor, grad_output: Tensor, saved: Saved, wanted: Wanted, *, frozen: bool
) -> Gradients:
    rest = *saved[:3], frozen, list(wanted), *saved.transform.flat()
    others = ops._batch_norm_backward_into.default(grad_input, grad_output, *rest)[1:]
    return Gradients(grad_input, *others)
