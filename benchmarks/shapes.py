"""BatchNorm against stock on other shapes: tiny, random, extreme, and very large batches."""

import itertools
import math
import random
import statistics
from argparse import Namespace
from collections.abc import Iterator

import torch

import torch_dnnl_norm as dn

from . import contenders, timing
from .contenders import LAYOUTS, Layer
from .memory import allocations

_PAIR = ("ours", "stock eager")
_SWEEP_CASES, _MOST_ELEMENTS = 240, 1 << 24


def run_tiny(args: Namespace) -> dict:
    """Microseconds per call with no activation, where stock makes a single call too."""
    results = {}
    for mode, training in (("inference", False), ("training", True)):
        layer = Layer((2, 16, 4, 4), "NCHW", torch.float32, args.device, training)
        modules = {}
        for name, package in zip(_PAIR, (dn, torch.nn), strict=True):
            module = package.BatchNorm2d(16, device=args.device).train(training)
            modules[name] = layer.through_autograd(
                module.requires_grad_(training), *module.parameters()
            )
        for kind, calls in (
            ("function", contenders.batch_norm(layer, _PAIR, None)),
            ("module", modules),
        ):
            results[f"{kind}, {mode}"] = timing.race(calls, 20 * args.rounds)
    rows = [[label, *(1e6 * times[name] for name in _PAIR)] for label, times in results.items()]
    timing.print_table("Shape (2, 16, 4, 4), microseconds per call", ["", *_PAIR], rows)
    return results


def _random_shape(rng: random.Random) -> tuple[int, ...]:
    def up_to(most: float) -> int:
        return round(most ** rng.random())

    while True:
        axes = rng.randrange(4)
        shape = (up_to(256), up_to(4096), *(up_to(512 ** min(1, 2 / axes)) for _ in range(axes)))
        if shape[1] < math.prod(shape) <= _MOST_ELEMENTS:
            return shape


def _corner_shapes() -> list[tuple[int, ...]]:
    """Few values per channel, where what each channel costs outweighs the data."""
    planes = [(), (2,), (2, 2), (3, 3), (15,), (17,), (31,)]
    shapes = itertools.product([2, 8, 32], [2048, 65536], planes)
    return [(n, c, *plane) for n, c, plane in shapes if n * c * math.prod(plane) <= _MOST_ELEMENTS]


def _sweep_cases(seed: int) -> Iterator[tuple]:
    """The shape, layout, dtype, mode and activation of each."""
    rng, dtypes = random.Random(seed), [torch.float32, torch.bfloat16]
    for _ in range(_SWEEP_CASES):
        shape, layout, dtype = _random_shape(rng), rng.choice(LAYOUTS), rng.choice(dtypes)
        yield shape, layout, dtype, rng.random() < 0.5, rng.choice([None, None, "relu", "silu"])
    for shape in _corner_shapes():
        layouts = LAYOUTS if len(shape) > 2 else LAYOUTS[:1]
        yield from itertools.product([shape], layouts, dtypes, [False, True], [None])


def run_sweep(args: Namespace) -> dict:
    speedups = {}
    for shape, layout, dtype, training, activation in _sweep_cases(args.seed):
        layer = Layer(shape, layout, dtype, args.device, training)
        times = timing.race(contenders.batch_norm(layer, _PAIR, activation), args.rounds)
        label = f"{shape} {layout} {dtype} {'training' if training else 'inference'} {activation}"
        speedups[label] = times["stock eager"] / times["ours"]
    ranked = sorted(speedups.items(), key=lambda item: item[1])
    summary = [("median", statistics.median(speedups.values())), ranked[-1]]
    timing.print_table(
        f"{len(ranked)} cases: the slowest, the median and the fastest",
        ["case", "stock / ours"],
        ranked if args.detail else ranked[:12] + summary,
    )
    return speedups


def run_scaling(args: Namespace) -> dict:
    """A training step's cost at ten times the batch, over that at the usual one."""
    results, norm = {}, dn.BatchNorm2d(256, activation="relu", device=args.device)
    for layout in LAYOUTS:
        steps, peaks = {}, {}
        for batch in (32, 320):
            layer = Layer((batch, 256, 56, 56), layout, torch.float32, args.device, True)
            steps[batch] = layer.through_autograd(norm, *norm.parameters())
            x = layer.x
            peaks[batch] = allocations(
                lambda x=x: norm(x.detach().requires_grad_()).sum(), args.device
            )[1]
        times = timing.race(steps, args.rounds)
        results[layout] = [times[320] / times[32], peaks[320] / peaks[32]]
    rows = [[layout, *ratios] for layout, ratios in results.items()]
    timing.print_table("256x56x56, batch 320 over batch 32", ["", "time", "peak memory"], rows)
    return results
