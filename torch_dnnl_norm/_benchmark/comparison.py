"""Races a model's stock and converted copies."""

import copy
import math
import statistics
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn

from .._convert import convert, revert
from .._convert.classes import check_model
from .._core.isolation import random_state_kept
from .._recompute import recompute
from .results import Benchmark, Row
from .steps import Step

_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 101
_ENOUGH_SECONDS = 3.0
_QUIET_SECONDS = 4.0  # After this long, it shows progress.


def benchmark(model: nn.Module, *inputs: Any, **keyword_inputs: Any) -> Benchmark:
    """Times `model` as stock and converted, and compares their memory and their outputs.

    It times forward and backward, or inference for a model in ``eval()``, under the caller's
    autocast. It works on copies, so the model and the random state stay as they are.
    """
    check_model(model)
    began = time.monotonic()
    with torch.inference_mode(False), random_state_kept(model):
        arguments = inputs, keyword_inputs
        steps = {
            "stock": Step(revert(copy.deepcopy(model)), arguments),
            "converted": Step(convert(copy.deepcopy(model)), arguments),
        }
        if model.training:
            steps["recompute"] = Step(convert(copy.deepcopy(model)), arguments, recompute)
        inspected = {name: _inspect_seeded(step) for name, step in steps.items()}
        samples = _race(steps, began)
    seconds = {name: statistics.median(times) for name, times in samples.items()}
    errors = {name: _error(found[0], inspected["stock"][0]) for name, found in inspected.items()}
    result = Benchmark(
        Row(name, seconds[name], seconds["stock"] / seconds[name], held, errors[name])
        for name, (_, held) in inspected.items()
    )
    kind = "Forward and backward" if model.training else "Inference"
    result.title = f"{kind}, median of {len(samples['stock'])} rounds"
    others = list(steps)[1:]
    result.within_noise = tuple(n for n in others if is_noise(samples[n], samples["stock"]))
    return result


def _inspect_seeded(step: Step) -> tuple[list[Tensor], int]:
    """Every contender draws the same random numbers."""
    with random_state_kept(step.model):
        return step.inspect()


def _race(steps: dict[str, Step], began: float) -> dict[str, list[float]]:
    """In turn, so that a busy machine slows them alike."""
    warm_up = sum(step.time() for step in steps.values())
    rounds = min(max(math.ceil(_ENOUGH_SECONDS / warm_up), _FEWEST_ROUNDS), _MOST_ROUNDS)
    samples: dict[str, list[float]] = {name: [] for name in steps}
    names, shown = list(steps), False
    for index in range(rounds):
        if time.monotonic() - began > _QUIET_SECONDS:
            shown = True
            print(
                f"\rbenchmark: round {index + 1} of {rounds}", end="", file=sys.stderr, flush=True
            )
        names = names[1:] + names[:1]
        for name in names:
            samples[name].append(steps[name].time())
    if shown:
        print(file=sys.stderr)
    return samples


def is_noise(times: list[float], stock_times: list[float]) -> bool:
    """The sign test at 5%: could it be chance that one of them wins so many rounds?"""
    wins = sum(ours < stock for ours, stock in zip(times, stock_times, strict=True))
    rarer = min(wins, len(times) - wins)
    return 2 * sum(math.comb(len(times), k) for k in range(rarer + 1)) > 0.05 * 2 ** len(times)


def _error(outputs: list[Tensor], stock_outputs: list[Tensor]) -> float:
    if [y.shape for y in outputs] != [y.shape for y in stock_outputs]:
        return math.inf  # As when a detector keeps another number of boxes.
    errors = [0.0]
    for ours, stock in zip(outputs, stock_outputs, strict=True):
        if stock.is_floating_point() and stock.numel():
            ours, stock = ours.to("cpu", torch.float64), stock.to("cpu", torch.float64)
            same = (ours == stock) | (ours.isnan() & stock.isnan())
            largest = stock.nan_to_num(0, 0, 0).abs().max().item()
            difference = (ours - stock).masked_fill(same, 0).abs().nan_to_num(math.inf, math.inf)
            errors.append(difference.max().item() / (largest or 1))
    return max(errors)
