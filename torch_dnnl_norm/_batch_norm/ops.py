"""Typed calls of BatchNorm's operators. Their schemas, in csrc/ops, describe the arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.library import VERDICTS, load_short_cut, ops
from .._core.routing import uses_kernels
from .._norm.ops import Transform
from .arguments import State

PUBLIC, ACCEPTS = ops.batch_norm, ops._batch_norm_accepts.default


class Merged(NamedTuple):
    stats: Tensor
    values_per_channel: Tensor
    accepted: Tensor  # Whether no rank reported a failure.


# Takes the arguments of `functional.batch_norm` in order, then a counter for the kernels to
# advance. Gives None unless the call is ordinary.
try_ordinary_call = load_short_cut("batch_norm", VERDICTS)
# Takes the arguments of `F.batch_norm`. Gives None unless they have the usual types.
try_accepts = load_short_cut("accepts", VERDICTS)


def accepts(input: Tensor, *state: object) -> bool:
    """The same answer from an operator, which fake tensors can be put to."""
    return ACCEPTS(input, *state).numel() == 1


def batch_norm(input: Tensor, state: State, transform: Transform) -> Tensor:
    """The public, differentiable operator."""
    mean, var, weight, bias, training, momentum, eps, _ = state
    rest = *transform.epilogue.flat(), transform.mask
    return PUBLIC.default(input, mean, var, weight, bias, training, momentum, eps, *rest)


def batch_norm_eager(
    input: Tensor, state: State, transform: Transform, *, inplace: bool, exact_hooks: bool
) -> Tensor:
    """As `batch_norm`, but it cannot be traced."""
    settings = state.training, state.momentum, inplace, None, False, exact_hooks
    output = ops._batch_norm_eager.default(input, *state.statistics(), *settings, *transform.flat())
    return input if output is None else output


def moments(input: Tensor, mask: Tensor | None = None) -> Tensor:
    """A row for `merge`: the count of a channel's values, the means, and the biased variances."""
    return ops._norm_stats.default(input, mask)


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
    return Merged(*ops._norm_merge.default(rows, *state.statistics(), *counting))
