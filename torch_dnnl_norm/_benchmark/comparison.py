"""Races a model's stock and converted copies."""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._convert import convert, revert
from .._core import torch_private
from .._core.checks import check_model
from .._core.isolation import random_state_kept
from .._core.pool import empty_cache
from .._recompute import recompute
from . import advice, makers
from .allocations import HeldTensor
from .copies import copy_model
from .results import Benchmark, Row
from .steps import Inputs, Step

_WARM_UP_ROUNDS = 2  # The first builds what later steps reuse, and so shapes the heap differently.
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 101
_ENOUGH_SECONDS = 1.0
_QUIET_SECONDS = 4.0  # After this long, it shows progress.
_CLEAR_GAIN = 1.1


class _Measured(NamedTuple):
    outputs: list[Tensor]
    held: list[HeldTensor]
    peak: int
    times: list[float]

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def benchmark(model: nn.Module, *inputs: Any, **keyword_inputs: Any) -> Benchmark:
    """Times `model` as stock and converted, and compares their memory and their outputs.

    It times forward and backward, or inference for a model in ``eval()``, under the caller's
    autocast. It works on copies, so the model and the random state stay as they are.
    """
    check_model(model)
    if torch_private.is_profiling():
        raise RuntimeError("expected no profiler to be running: benchmark runs one of its own")
    arguments = inputs, keyword_inputs
    with torch.inference_mode(False), random_state_kept(model), _Race() as race:
        # Stock goes first, while the heap is as the user's own loop would find it.
        found = {"stock": race.run("stock", Step(revert(copy_model(model)), arguments))}
        converted = convert(copy_model(model))
        found["converted"] = race.run("converted", Step(converted, arguments))
        sentences = advice.about_fusing(converted, arguments)
        del converted
        if model.training:
            step = Step(convert(copy_model(model)), arguments, recompute)
            found["recompute"] = race.run("recompute", step)
            del step
            sentences += advice.about_wide_layers(found["recompute"].held)
        sentences += _try_channels_last(race, model, arguments, found["converted"])
    stock = found["stock"]
    result = Benchmark(_row(name, own, stock) for name, own in found.items())
    kind = "Forward and backward" if model.training else "Inference"
    result.title = f"{kind}, median of {len(stock.times)} consecutive steps"
    others = list(found)[1:]
    result.within_noise = tuple(n for n in others if is_noise(found[n].times, stock.times))
    result.advice = sentences
    if model.training:
        result.held_by = makers.bytes_by_operator(found["recompute"].held)
    return result


def _row(name: str, own: _Measured, stock: _Measured) -> Row:
    error = _error(own.outputs, stock.outputs)
    held = sum(tensor.size for tensor in own.held)
    row = Row(name, own.seconds, stock.seconds / own.seconds, held, error)
    row.peak = own.peak
    return row


class _Race(contextlib.AbstractContextManager["_Race"]):
    """Runs one contender after another. Steps in turn would fault in each other's memory."""

    def __init__(self) -> None:
        self.began, self.rounds, self.shown = time.monotonic(), 0, False

    def __exit__(self, *exception: object) -> None:
        if self.shown:
            print(file=sys.stderr)

    def run(self, name: str, step: Step) -> _Measured:
        with _apart(step):
            # First, since whatever outlives a step changes which memory malloc gives back.
            times = self.time(name, step)
            step.model.zero_grad()
            outputs, held = step.inspect()
            return _Measured(outputs, held, step.peak(), times)

    def time(self, name: str, step: Step) -> list[float]:
        warm_up = min(step.time() for _ in range(_WARM_UP_ROUNDS))
        enough = min(max(math.ceil(_ENOUGH_SECONDS / warm_up), _FEWEST_ROUNDS), _MOST_ROUNDS)
        self.rounds = self.rounds or enough
        times = []
        for index in range(self.rounds):
            if time.monotonic() - self.began > _QUIET_SECONDS:
                self.shown = True
                text = f"benchmark: {name}, round {index + 1} of {self.rounds}"
                print(f"\r{text:50}", end="", file=sys.stderr, flush=True)
            times.append(step.time())
        return times


@contextlib.contextmanager
def _apart(step: Step) -> Iterator[None]:
    """Every contender draws the same random numbers, and leaves no memory in the pool."""
    try:
        with random_state_kept(step.model):
            yield
    finally:
        step.model.zero_grad()
        empty_cache()


def _try_channels_last(
    race: _Race, model: nn.Module, inputs: Inputs, usual: _Measured
) -> tuple[str, ...]:
    if (layout := advice.untried_layout(model, inputs)) is None:
        return ()
    try:
        arranged = copy_model(model).to(memory_format=layout.format)  # type: ignore[call-overload]
        step = Step(convert(arranged), layout.arrange(inputs))
        with _apart(step):
            times = race.time("channels-last", step)
    except RuntimeError:  # Not every model runs in it: one that calls view, say.
        return ()
    gain = usual.seconds / statistics.median(times)
    return (layout.advice(gain),) if gain > _CLEAR_GAIN and not is_noise(times, usual.times) else ()


def is_noise(times: list[float], other_times: list[float]) -> bool:
    """Whether the middle halves overlap. Consecutive steps are too alike for a sharper test."""
    (low, _, high), (other_low, _, other_high) = map(statistics.quantiles, (times, other_times))
    return low <= other_high and other_low <= high


def _error(outputs: list[Tensor], stock_outputs: list[Tensor]) -> float:
    if [y.shape for y in outputs] != [y.shape for y in stock_outputs]:
        return math.inf  # As when a detector keeps another number of boxes.
    errors = [0.0]
    for ours, stock in zip(outputs, stock_outputs, strict=True):
        if stock.is_floating_point() and stock.numel():
            ours, stock = (y.to_dense().to("cpu", torch.float64) for y in (ours, stock))
            same = (ours == stock) | (ours.isnan() & stock.isnan())
            largest = stock.nan_to_num(0, 0, 0).abs().max().item()
            difference = (ours - stock).masked_fill(same, 0).abs().nan_to_num(math.inf, math.inf)
            errors.append(difference.max().item() / (largest or 1))
    return max(errors)
