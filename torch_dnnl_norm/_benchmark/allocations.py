"""Counts the bytes of tensors, as their allocator sees them."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch

from .._core import torch_private
from .._core.torch_private import Allocation, ProfiledCall

_Result = TypeVar("_Result")
_BETWEEN_PASSES = "torch_dnnl_norm: between forward and backward"


class HeldTensor(NamedTuple):
    size: int  # In bytes.
    maker: ProfiledCall | None  # The operator that the program called, if the profiler saw one.


@contextlib.contextmanager
def _profile(record_shapes: bool = False) -> Iterator[torch.autograd.profiler.profile]:
    """The CPU allocator keeps no totals, but it reports every change to the profiler."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it prints each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True, record_shapes=record_shapes) as found:
        yield found


def bytes_allocated(
    forward: Callable[[], _Result],
    backward: Callable[[_Result], object],
    gpus: Collection[torch.device],
) -> tuple[int, int]:
    """What a step has added when `forward` returns, and at its peak: on `gpus`, or else the CPU."""
    if gpus:
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        before = _requested("current", gpus)
        result = forward()
        held = _requested("current", gpus) - before
        backward(result)
        return held, _requested("peak", gpus) - before
    with _profile() as profile:
        result = forward()
        with torch.autograd.profiler.record_function(_BETWEEN_PASSES):
            pass
        backward(result)
        del result
    events, boundary = torch_private.profiled_allocations(profile), _end_of_forward(profile)
    held = sum(event.size for event in events if event.time < boundary)
    return held, max(accumulate((event.size for event in events), initial=0))


def _end_of_forward(profile: torch.autograd.profiler.profile) -> int:
    assert profile.kineto_results is not None
    ranges = profile.kineto_results.events()
    return next(each.start_ns() for each in ranges if each.name() == _BETWEEN_PASSES)


def _requested(which: str, gpus: Collection[torch.device]) -> int:
    """Unlike memory_allocated, this leaves out the slack of up to 1 MB in each cached block."""
    return sum(torch.cuda.memory_stats(gpu)[f"requested_bytes.all.{which}"] for gpu in gpus)


def held_tensors(
    forward: Callable[[], _Result], backward: Callable[[_Result], object]
) -> list[HeldTensor]:
    """The tensors that `forward` allocates and `backward` frees."""
    with _profile(record_shapes=True) as profile:
        result = forward()
        with torch.autograd.profiler.record_function(_BETWEEN_PASSES):
            backward(result)
    boundary = _end_of_forward(profile)
    alive: dict[int, Allocation] = {}
    held = []
    for event in torch_private.profiled_allocations(profile):
        if event.size > 0 and event.time < boundary:
            alive[event.address] = event
        elif (made := alive.pop(event.address, None)) is not None and event.time >= boundary:
            held.append(HeldTensor(made.size, _operator_among(made.callers)))
    return held


def _operator_among(callers: list[ProfiledCall]) -> ProfiledCall | None:
    """The outermost, such as `linear`, which a user knows better than the `addmm` inside it."""
    return next((call for call in callers if "::" in call.name), None)
