"""A layer's mode, counter and momentum: what they mean for one call, by stock's rules."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core import torch_private
from .._core.torch_private import BatchNormBase
from .arguments import State


def state_of(layer: BatchNormBase, training: bool) -> State:
    """`training` is the layer's mode, or False if its statistics are frozen."""
    mean, var, momentum, counter = layer.running_mean, layer.running_var, layer.momentum, None
    if not training:
        training = mean is None and var is None
    elif layer.track_running_stats:
        counter = layer.num_batches_tracked
    else:
        mean = var = None
    if momentum is None and (counter is None or mean is None):
        momentum = 0.0
    return State(mean, var, layer.weight, layer.bias, training, momentum, layer.eps, counter)


def cumulative_momentum(counter: Tensor) -> Tensor:
    """The next batch's share. As a tensor, it neither breaks a graph nor waits for a GPU."""
    return (counter + 1).double().reciprocal()


def move_average(running: Tensor, batch: Tensor, momentum: float | Tensor) -> Tensor:
    return (1 - momentum) * running.double() + momentum * batch.double()


def store_statistic(running: Tensor, value: Tensor) -> None:
    """Stock saves the running statistics for backward, so their version must stay as it is."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    (running if traced else running.data).copy_(value)


def run_counted(normalize: Callable[[State], Tensor], input: Tensor, state: State) -> Tensor:
    """Calls `normalize` with a number for the momentum, and then counts the batch."""
    batch = state
    if state.momentum is None:  # With a momentum of 1, zeros become the batch's statistics.
        mean, var = (None if t is None else torch.zeros_like(t) for t in state[:2])
        batch = State(mean, var, state.weight, state.bias, True, 1.0, state.eps)
    try:
        output = normalize(batch)
    except torch_private.StopRecomputation:  # A checkpoint's rerun ends after the kernel has run.
        _count(input, state, batch)
        raise
    _count(input, state, batch)
    return output


def _count(input: Tensor, state: State, batch: State) -> None:
    assert state.counter is not None
    if batch is not state and input.numel() != 0:
        momentum = cumulative_momentum(state.counter)
        for running, value in zip(state[:2], batch[:2], strict=True):
            assert running is not None and value is not None
            store_statistic(running, move_average(running, value, momentum))
    state.counter.add_(1)
