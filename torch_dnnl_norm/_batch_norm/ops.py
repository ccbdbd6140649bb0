"""Typed calls of BatchNorm's operators. Their schemas, in csrc/ops, describe the arguments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.library import ops, short_check, short_cut
from .._core.routing import uses_kernels
from .arguments import Epilogue, State

PUBLIC, ACCEPTS = ops.batch_norm, ops._batch_norm_accepts.default


class Transform(NamedTuple):
    """What the kernels do to a normalized value."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    epilogue: Epilogue
    mask: Tensor | None = None  # Not for `forward` or `backward_into`.

    def flat(self) -> tuple[object, ...]:
        residual, activation, slope = self.epilogue
        return self.weight, self.bias, residual, self.eps, activation, slope


class Forward(NamedTuple):
    output: Tensor
    stats: Tensor  # The means, then the biased variances, in float64.
    workspace: Tensor


class Saved(NamedTuple):
    """What backward needs from forward."""

    input: Tensor | None
    stats: Tensor
    workspace: Tensor | None
    transform: Transform

    def flat(self) -> tuple[object, ...]:
        return self.input, self.stats, self.workspace, *self.transform.flat()


class Wanted(NamedTuple):
    input: bool = False
    weight: bool = False
    bias: bool = False
    residual: bool = False


class Gradients(NamedTuple):
    """Those that were not wanted are empty."""

    input: Tensor
    weight: Tensor
    bias: Tensor
    residual: Tensor


class Merged(NamedTuple):
    stats: Tensor
    values_per_channel: Tensor
    accepted: Tensor  # Whether no rank reported a failure.


class GradientSums(NamedTuple):
    """Each channel's sums of g and of g * xhat: in float64, and as the parameters' gradients."""

    both: Tensor
    weight: Tensor
    bias: Tensor


class RankSums(NamedTuple):
    sums: Tensor  # `GradientSums.both` of each rank.
    values_per_channel: Tensor


# Takes the arguments of `functional.batch_norm` in order, then a counter for the kernels to
# advance. Gives None unless the call is ordinary.
try_ordinary_call = short_cut
# Takes the input and the first seven of a State. Gives None unless they have the usual types.
try_accepts = short_check


def accepts(input: Tensor, *state: object) -> bool:
    """The same answer from an operator, which fake tensors can be put to."""
    return ACCEPTS(input, *state).numel() == 1


def batch_norm(input: Tensor, state: State, epilogue: Epilogue) -> Tensor:
    """The public, differentiable operator."""
    return PUBLIC.default(input, *state[:7], epilogue.activation, epilogue.slope, epilogue.residual)


def batch_norm_eager(
    input: Tensor, state: State, epilogue: Epilogue, *, inplace: bool, exact_hooks: bool
) -> tuple[Tensor, Tensor]:
    """As `batch_norm`, but it cannot be traced. Returns the output and the stats."""
    residual, activation, slope = epilogue
    arguments = *state[:7], activation, slope, residual, inplace
    output, stats = ops._batch_norm_eager.default(input, *arguments, exact_hooks=exact_hooks)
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
    rest = *transform.flat(), for_backward
    if into is None:
        return Forward(*ops._batch_norm_forward.default(input, mean, variance, *rest))
    saved = ops._batch_norm_forward_into.default(into, input, mean, variance, None, *rest)
    return Forward(into, *saved)


def forward_masked(input: Tensor, transform: Transform) -> tuple[Tensor, Tensor]:
    """Normalizes with the statistics of the positions that count. Also returns their `moments`."""
    return ops._batch_norm_masked.default(input, transform.mask, *transform.flat())


def apply(input: Tensor, stats: Tensor, transform: Transform) -> Forward:
    """As `forward` for backward, but a traced graph does not take `stats` for constants."""
    rest = *transform.flat(), transform.mask
    output, workspace = ops._batch_norm_apply.default(input, stats, *rest)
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
    rest = frozen, sums, list(wanted), list(strides), count, saved.transform.mask
    return Gradients(*ops._batch_norm_backward.default(grad_output, *saved.flat(), *rest))


def backward_into(
    grad_input: Tensor, grad_output: Tensor, saved: Saved, wanted: Wanted, *, frozen: bool
) -> Gradients:
    rest = *saved.flat(), frozen, list(wanted[1:])
    others = ops._batch_norm_backward_into.default(grad_input, grad_output, *rest)
    return Gradients(grad_input, *others)


def gradient_sums(
    grad_output: Tensor, saved: Saved, *, strides: Sequence[int] = ()
) -> GradientSums:
    rest = *saved.flat(), list(strides), saved.transform.mask
    return GradientSums(*ops._batch_norm_grad_sums.default(grad_output, *rest))
