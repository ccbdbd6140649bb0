"""A layer's mode, counter and momentum: what they mean for one call, by stock's rules."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import torch_private
from .._core.library import plain_members
from .._core.torch_private import BatchNormBase
from .arguments import State

_MEMBERS = "running_mean", "running_var", "num_batches_tracked", "weight", "bias", "momentum"
# What `freeze` leaves on a layer: the names of the parameters that required gradients before.
FROZEN_PARAMETERS = "_frozen_parameters"


def is_frozen(layer: torch.nn.Module) -> bool:
    return FROZEN_PARAMETERS in layer.__dict__


def state_of(layer: BatchNormBase, training: bool) -> State:
    """`training` is the layer's mode, or False if its statistics are frozen."""
    found = None if is_dynamo_compiling() else plain_members(layer, _MEMBERS)
    mean, var, counter, weight, bias, momentum = found or [getattr(layer, n) for n in _MEMBERS]
    if not training:
        training, counter = mean is None and var is None, None
    elif not layer.track_running_stats:
        mean = var = counter = None
    if momentum is None and (counter is None or mean is None):
        momentum = 0.0
    return State(mean, var, weight, bias, training, momentum, layer.eps, counter)


def cumulative_momentum(counter: Tensor) -> Tensor:
    """The next batch's share. As a tensor, it neither breaks a graph nor waits for a GPU."""
    return (counter + 1).double().reciprocal()


def move_average(running: Tensor, batch: Tensor, momentum: float | Tensor) -> Tensor:
    return (1 - momentum) * running.double() + momentum * batch.double()


def store_statistic(running: Tensor, value: Tensor) -> None:
    """Stock saves the running statistics for backward, so their version must stay as it is."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    (running if traced else running.data).copy_(value)


def update_running(
    mean: Tensor, var: Tensor, stats: Tensor, count: Tensor, momentum: float | Tensor
) -> None:
    has_spread = count > 1
    for running, batch in ((mean, stats[0]), (var, stats[1] * (count / (count - 1)))):
        moved = move_average(running, batch, momentum)
        store_statistic(running, torch.where(has_spread, moved, running))


def count_batch(state: State, stats: Tensor, count: Tensor) -> None:
    """What the merge kernel does to a layer, for a batch whose size only the device knows."""
    mean, var, counter = state.running_mean, state.running_var, state.counter
    if mean is not None and var is not None:
        if state.momentum is not None:
            update_running(mean, var, stats, count, state.momentum)
        elif counter is not None:
            update_running(mean, var, stats, count, cumulative_momentum(counter))
    if counter is not None:
        counter.add_(((count >= 0) & (count != 1)).to(counter.device))


def run_counted(
    normalize: Callable[[State], Tensor], input: Tensor, state: State, mask: Tensor | None
) -> Tensor:
    """Calls `normalize` with a number for the momentum, and then counts the batch."""
    batch = state
    if state.momentum is None:  # With a momentum of 1, zeros become the batch's statistics.
        mean, var = (None if t is None else torch.zeros_like(t) for t in state.statistics())
        batch = State(mean, var, state.weight, state.bias, True, 1.0, state.eps)
    try:
        output = normalize(batch)
    except torch_private.StopRecomputation:  # A checkpoint's rerun ends after the kernel has run.
        _count(input, state, batch, mask)
        raise
    _count(input, state, batch, mask)
    return output


def _count(input: Tensor, state: State, batch: State, mask: Tensor | None) -> None:
    assert state.counter is not None
    count = None if mask is None else mask.sum()
    if batch is not state and input.numel() != 0:
        momentum = cumulative_momentum(state.counter)
        for running, value in zip(state.statistics(), batch.statistics(), strict=True):
            assert running is not None and value is not None
            moved = move_average(running, value, momentum)
            store_statistic(running, moved if count is None else moved.where(count > 1, running))
    state.counter.add_(1 if count is None else (count != 1).to(state.counter.device))
