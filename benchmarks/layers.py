"""Single layers against every peer: ResNet-50's BatchNorm layers, UNets' norms, and LRN."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

from torch_dnnl_norm import Algorithm

from . import contenders, timing
from .contenders import LAYOUTS, NAMES, Layer

# Channels, height and width, and how often the shape occurs.
RESNET50 = [
    *[(64, 112, 1), (256, 56, 4), (64, 56, 6), (512, 28, 5), (128, 28, 8)],
    *[(1024, 14, 7), (256, 14, 12), (2048, 7, 4), (512, 7, 6)],
]
LRN_LAYERS = [(96, 55, 1), (256, 27, 1), (64, 57, 1)]
# Whole shapes: the levels of Stable Diffusion's UNet at batch 2, and of a 3-D UNet on two patches.
DIFFUSION_UNET = [
    ((2, 320, 64, 64), 1),
    ((2, 640, 32, 32), 1),
    ((2, 1280, 16, 16), 1),
    ((2, 1280, 8, 8), 1),
]
VOLUME_UNET = [
    ((2, 32, 64, 64, 64), 1),
    ((2, 64, 32, 32, 32), 1),
    ((2, 128, 16, 16, 16), 1),
    ((2, 256, 8, 8, 8), 1),
]


def _weighted_totals(
    args: Namespace, title: str, shapes: list, make: Callable, dtype: torch.dtype, training: bool
) -> dict:
    """Seconds for all of `shapes`, by layout and contender."""
    names = [name for name in NAMES if name not in args.skip]
    batch = 32 if args.device == "cpu" else 128
    totals, rows = {layout: Counter() for layout in LAYOUTS}, []
    for layout in LAYOUTS:
        for *size, count in shapes:
            shape = size[0] if len(size) == 1 else (batch, size[0], size[1], size[1])
            layer = Layer(shape, layout, dtype, args.device, training)
            times = timing.race(make(layer, names), args.rounds)
            totals[layout].update({name: count * seconds for name, seconds in times.items()})
            if args.detail or args.device != "cpu":
                rows.append((f"{layout} {'x'.join(map(str, shape[1:]))}", times))
        rows.append((f"{layout} total", totals[layout]))
    peers = [name for name in names if name != "ours" and name in totals[LAYOUTS[0]]]
    timing.print_against_ours(title, rows, peers[1:])
    return totals


def _run_modes(args: Namespace, shapes: list, modes: dict) -> dict:
    return {
        title: _weighted_totals(args, title, shapes, *mode)
        for title, mode in modes.items()
        if not args.only or any(word in title for word in args.only)
    }


def run(args: Namespace) -> dict:
    make = partial(contenders.batch_norm, activation="relu")
    modes = {
        "BatchNorm + ReLU, float32 training": (make, torch.float32, True),
        "BatchNorm + ReLU, bfloat16 training": (make, torch.bfloat16, True),
        "BatchNorm + ReLU, float32 inference": (make, torch.float32, False),
    }
    if args.device == "cpu":
        modes["BatchNorm + ReLU, float32, over the gradient"] = (
            partial(make, in_place=True),
            torch.float32,
            True,
        )
    else:
        modes["BatchNorm + ReLU, float16 training"] = (make, torch.float16, True)
    return _run_modes(args, RESNET50, modes)


def run_groups(args: Namespace) -> dict:
    kinds = {
        "GroupNorm + SiLU": (DIFFUSION_UNET, {"groups": 32, "activation": "silu"}),
        "InstanceNorm + leaky ReLU": (VOLUME_UNET, {"groups": None, "activation": "leaky_relu"}),
    }
    results = {}
    for kind, (shapes, options) in kinds.items():
        make = partial(contenders.group_norm, **options)
        modes = {
            f"{kind}, {str(dtype).removeprefix('torch.')} training": (make, dtype, True)
            for dtype in (torch.float32, torch.bfloat16)
        }
        results |= _run_modes(args, shapes, modes)
    return results


def run_lrn(args: Namespace) -> dict:
    across = partial(contenders.lrn, algorithm=Algorithm.LRN_ACROSS_CHANNELS)
    within = partial(contenders.lrn, algorithm=Algorithm.LRN_WITHIN_CHANNEL)
    modes = {
        "LRN across channels, forward": (across, torch.float32, False),
        "LRN across channels, training": (across, torch.float32, True),
        "LRN within a channel, forward": (within, torch.float32, False),
    }
    return _run_modes(args, LRN_LAYERS, modes)
