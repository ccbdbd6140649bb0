"""Counts the bytes of tensors, as their allocator sees them."""

import os
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import Any

import torch


def bytes_allocated(
    forward: Callable[[], Any], backward: Callable[[Any], object], gpus: Collection[torch.device]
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
    # The CPU allocator keeps no totals, but reports each allocation and release to the profiler.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it prints each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = forward()
        with torch.autograd.profiler.record_function(__name__):
            pass
        backward(result)
        del result
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    totals = list(accumulate(e.nbytes() if e.name() == "[memory]" else 0 for e in events))
    return totals[[event.name() for event in events].index(__name__)], max(totals)


def _requested(which: str, gpus: Collection[torch.device]) -> int:
    """Unlike memory_allocated, this leaves out the slack of up to 1 MB in each cached block."""
    return sum(torch.cuda.memory_stats(gpu)[f"requested_bytes.all.{which}"] for gpu in gpus)
