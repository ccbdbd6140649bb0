"""Searches for lone layers that are slower than stock, over every kind of norm and many sizes."""

import itertools
import math
import random
import statistics
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torch_dnnl_norm import Algorithm

from . import contenders, timing
from .contenders import LAYOUTS, Layer

_PAIR = ("ours", "stock eager")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_RANDOM_CASES = {"BatchNorm": 160, "GroupNorm": 160, "InstanceNorm": 80, "LRN": 40}
_MOST_ELEMENTS = 1 << 23
_SUSPECT = (
    1.1  # A case below this speed-up is timed again, for longer, so that noise does not lead.
)


class Case(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    layout: str
    dtype: torch.dtype
    training: bool
    activation: str | None = None
    groups: int | None = None

    def __str__(self) -> str:
        kind = f"{self.kind}({self.groups})" if self.groups else self.kind
        layer = f"{kind} + {self.activation}" if self.activation else kind
        dtype = str(self.dtype).removeprefix("torch.")
        mode = "training" if self.training else "inference"
        return f"{layer} {self.shape} {self.layout} {dtype} {mode}"

    def speedup(self, device: str, rounds: int) -> float:
        layer = Layer(self.shape, self.layout, self.dtype, device, self.training)
        if self.kind == "BatchNorm":
            calls = contenders.batch_norm(layer, _PAIR, self.activation)
        elif self.kind == "LRN":
            calls = contenders.lrn(layer, _PAIR, Algorithm.LRN_ACROSS_CHANNELS)
        else:
            calls = contenders.group_norm(layer, _PAIR, self.groups, self.activation)
        times = timing.race(calls, rounds)
        return times["stock eager"] / times["ours"]


def _random_shape(rng: random.Random, fewest_axes: int) -> tuple[int, ...]:
    """Each extent is even on a logarithmic scale. Half of the channel counts are round ones."""

    def up_to(most: float) -> int:
        return round(most ** rng.random())

    while True:
        axes = rng.randint(fewest_axes, 3)
        channels = rng.choice([up_to(4096), 8 * up_to(256)])
        plane = [up_to(512 ** min(1, 2 / axes)) for _ in range(axes)]
        shape = (up_to(256 if axes else 16384), channels, *plane)
        if channels < math.prod(shape) <= _MOST_ELEMENTS and math.prod(plane) > fewest_axes:
            return shape


def _random_cases(seed: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for kind, count in _RANDOM_CASES.items():
        for _ in range(count):
            shape = _random_shape(rng, fewest_axes=int(kind in ("InstanceNorm", "LRN")))
            # Stock has no LRN in 16 bits on the CPU.
            dtype = rng.choices(_DTYPES, [3, 0, 0, 1] if kind == "LRN" else [4, 3, 1, 1])[0]
            activation = None if kind == "LRN" else rng.choice([None, None, "relu", "silu"])
            groups = math.gcd(shape[1], rng.choice([1, 8, 32, 32])) if kind == "GroupNorm" else None
            layout, training = rng.choice(LAYOUTS), rng.random() < 0.5
            yield Case(kind, shape, layout, dtype, training, activation, groups)


def _corner_cases() -> Iterator[Case]:
    """Few values in each of many channels, where what a channel costs outweighs its data."""
    planes = [(), (2, 2), (3, 3), (17,), (9, 9)]
    for batch, plane in itertools.product([2, 32], planes):
        shape, layouts = (batch, 2048, *plane), LAYOUTS if plane else LAYOUTS[:1]
        for settings in itertools.product(layouts, _DTYPES[:2], [False, True]):
            yield Case("BatchNorm", shape, *settings)
            yield Case("GroupNorm", shape, *settings, groups=32)


def run(args: Namespace) -> dict:
    speedups, by_kind = {}, defaultdict(list)
    for case in itertools.chain(_random_cases(args.seed), _corner_cases()):
        if args.only and not all(word in str(case) for word in args.only):
            continue
        speedup = case.speedup(args.device, args.rounds)
        if speedup < _SUSPECT:
            speedup = case.speedup(args.device, 4 * args.rounds)
        speedups[str(case)] = speedup
        by_kind[case.kind].append(speedup)
    ranked = sorted(speedups.items(), key=lambda item: item[1])
    timing.print_table(
        f"The slowest of {len(ranked)} cases",
        ["case", "stock / ours"],
        ranked if args.detail else ranked[:20],
    )
    timing.print_table(
        "Stock's time over ours, by kind",
        ["", "cases", "under 0.95", "worst", "median"],
        [
            [kind, len(own), sum(each < 0.95 for each in own), min(own), statistics.median(own)]
            for kind, own in by_kind.items()
        ],
    )
    return speedups


def run_small_planes(args: Namespace) -> dict:
    """GroupNorm + ReLU in training, on rows and on planes up to 8 x 8."""
    shapes = [(1024, 512), *((32, 512, side, side) for side in range(1, 9))]
    columns = list(itertools.product(_DTYPES[:2], LAYOUTS))
    speedups = {
        str(shape): [
            Case("GroupNorm", shape, layout, dtype, True, "relu", 32).speedup(
                args.device, args.rounds
            )
            for dtype, layout in columns
        ]
        for shape in shapes
    }
    timing.print_table(
        "GroupNorm with 32 groups + ReLU, training. Stock's time over ours.",
        ["", *(f"{str(dtype).removeprefix('torch.')} {layout}" for dtype, layout in columns)],
        [[shape, *ratios] for shape, ratios in speedups.items()],
    )
    return speedups
