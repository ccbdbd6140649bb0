"""BatchNorm on other shapes: tiny ones, and very large batches."""

from argparse import Namespace

import torch

import torch_dnnl_norm as dn

from . import contenders, timing
from .contenders import LAYOUTS, Layer
from .memory import allocations

_PAIR = ("ours", "stock eager")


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
