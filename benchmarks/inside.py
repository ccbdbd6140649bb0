"""The time that norms take inside whole models, where a convolution decides what is in cache."""

import copy
import resource
import statistics
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse as fold

import torch_dnnl_norm as dn

from . import timing, zoo
from .models import LAYOUTS

BATCH, SIDE = 8, 224
# The model, and whether it trains.
CASES = [
    *(("resnet50", True), ("mobilenet_v2", True), ("yolov8n", True)),
    *(("resnet50", False), ("mobilenet_v2", False)),
]
# Norm time is the self time of every other operator.
_NOT_NORM = ("conv", "mm", "linear", "matmul", "pool", "upsample", "::cat", "catback")


def _step(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    with torch.set_grad_enabled(model.training):
        result = model(x)
        if model.training:
            zoo.loss(result).backward()


def _self_times(step: Callable[[], None]) -> Counter[str]:
    """Seconds of norm time, by operator."""
    with torch.autograd.profiler.profile() as profile:
        step()
    times: Counter[str] = Counter()
    for event in profile.function_events:
        if not any(word in event.name.lower() for word in _NOT_NORM):
            times[event.name] += event.self_cpu_time_total / 1e6
    return times


def _measure(steps: dict[str, Callable[[], None]], rounds: int, detail: bool) -> dict[str, float]:
    """Medians of each round's ratio to the converted model."""
    for step in [*steps.values()] * 2:
        step()
    samples: dict[str, list[float]] = {}
    for index in range(rounds):
        names = list(steps)[:: 1 if index % 2 else -1]
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        whole = {}
        for name in names:
            began = time.perf_counter()
            steps[name]()
            whole[name] = time.perf_counter() - began
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
        norm = {name: _self_times(steps[name]) for name in names if name != "folded"}
        ratios = {name: whole[name] / whole["converted"] for name in steps if name != "converted"}
        ratios["norm"] = norm["stock"].total() / norm["converted"].total()
        ratios["share"] = norm["stock"].total() / whole["stock"]
        for key, value in (ratios | {"faults": faults}).items():
            samples.setdefault(key, []).append(value)
    for name, times in norm.items() if detail else ():
        print(name, *(f"\n  {1e3 * t:7.2f} ms  {op}" for op, t in times.most_common(7)))
    return {key: statistics.median(values) for key, values in samples.items()}


def run(args: Namespace) -> dict[str, Any]:
    results = {}
    for name, training in CASES:
        for layout, memory_format in LAYOUTS.items():
            label = f"{name}, {'training' if training else 'inference'}, {layout}"
            if args.only and not any(words in label for words in args.only):
                continue
            for _, stock in zoo.models([name]):
                models = {
                    "stock": stock.train(training),
                    "converted": dn.convert(copy.deepcopy(stock)),
                }
                if not training:
                    models["folded"] = fold(stock).eval()
                x = torch.randn(BATCH, 3, SIDE, SIDE).to(memory_format=memory_format)
                steps = {
                    key: partial(_step, model.to(memory_format=memory_format), x)
                    for key, model in models.items()
                }
                results[label] = _measure(steps, args.rounds, args.detail)
    columns = {
        "norm": "stock's norm time",
        "stock": "stock's step",
        "folded": "folded model's step",
        "share": "norms' share of stock's step",
        "faults": "page faults a round",
    }
    timing.print_table(
        f"Float32 at batch {BATCH} and {SIDE}x{SIDE}. Times are multiples of ours.",
        ["", *columns.values()],
        [[label, *(figures.get(key, "") for key in columns)] for label, figures in results.items()],
    )
    return results
