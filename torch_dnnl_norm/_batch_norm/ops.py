"""Typed calls of BatchNorm's operators. Their schemas, in csrc/ops, describe the arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.library import ops, short_check, short_cut
from .._core.routing import uses_kernels
from .arguments import Epilogue, State

PUBLIC, ACCEPTS = ops.batch_norm, ops._batch_norm_accepts.default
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

    def flat(self) -> tuple[object, ...]:
        residual, activation, slope = self.epilogue
        slopes = self.epilogue.tensors()[1]
        epilogue = activation, slope if slopes is None else 0.0, slopes
        return self.weight, self.bias, residual, self.eps, *epilogue, self.mask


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


class Merged(NamedTuple):
    stats: Tensor
    values_per_channel: Tensor
    accepted: Tensor  # Whether no rank reported a failure.


class RankSums(NamedTuple):
    sums: Tensor  # `Gradients.sums` of each rank.
    values_per_channel: Tensor


# Takes the arguments of `functional.batch_norm` in order, then a counter for the kernels to
# advance. Gives None unless the call is ordinary.
try_ordinary_call = short_cut
# Takes the input and the first seven of a State. Gives None unless they have the usual types.
try_accepts = short_check


def accepts(input: Tensor, *state: object) -> bool:
    """The same answer from an operator, which fake tensors can be put to."""
    return ACCEPTS(input, *state).numel() == 1


def batch_norm(input: Tensor, state: State, transform: Transform) -> Tensor:
    """The public, differentiable operator."""
    _, _, residual, _, activation, slope, slopes, mask = transform.flat()
    return PUBLIC.default(input, *state[:7], activation, slope, residual, slopes, mask)


def batch_norm_eager(
    input: Tensor, state: State, transform: Transform, *, inplace: bool, exact_hooks: bool
) -> tuple[Tensor, Tensor]:
    """As `batch_norm`, but it cannot be traced. Returns the output, and any saved stats."""
    settings = state.training, state.momentum, inplace, None, False, exact_hooks
    output, stats = ops._batch_norm_eager.default(input, *state[:2], *settings, *transform.flat())
    return input if output is None else output, stats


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


def moments(input: Tensor, mask: Tensor | None = None) -> Tensor:
    """A row for `merge`: the count of a channel's values, the means, and the biased variances."""
    return ops._batch_norm_stats.default(input, mask)


def can_merge(rows: Tensor, state: State) -> bool:
    counter = state.counter
    return (
        not torch.compiler.is_compiling()
        and uses_kernels(rows, state.running_mean, state.running_var, counter)
        and rows.dtype == torch.float64
        and (counter is None or (counter.dtype, counter.device) == (torch.int64, rows.device))
    )


def merge(rows: Tensor, state: State) -> Merged:
    """Also brings the running statistics and the counter up to date."""
    counting = state.momentum or 0.0, state.counter, state.momentum is None
    return Merged(*ops._batch_norm_merge.default(rows, *state[:2], *counting))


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
