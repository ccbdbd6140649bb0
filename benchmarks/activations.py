"""A training step of BatchNorm with each activation, against stock's two operators."""

from argparse import Namespace
from collections import Counter

import torch

from torch_dnnl_norm._core.activations import ROWS

from . import contenders, timing
from .contenders import LAYOUTS, Layer

_PAIR = ("ours", "stock eager")
# Channels, and height and width: early, middle and late layers of an image model.
_SHAPES = [(64, 56), (256, 14), (1024, 7)]


def run(args: Namespace) -> dict:
    batch, results = 32 if args.device == "cpu" else 128, {}
    for dtype in (torch.float32, torch.bfloat16):
        for layout in LAYOUTS:
            totals = {name: Counter() for name in ROWS if not args.only or name in args.only}
            for channels, side in _SHAPES:
                layer = Layer((batch, channels, side, side), layout, dtype, args.device, True)
                for name, total in totals.items():
                    total.update(
                        timing.race(contenders.batch_norm(layer, _PAIR, name), args.rounds)
                    )
            column = f"{str(dtype).removeprefix('torch.')} {layout}"
            results[column] = {name: t["stock eager"] / t["ours"] for name, t in totals.items()}
    timing.print_table(
        "BatchNorm + activation, forward and backward. Stock's time as a multiple of ours.",
        ["", *results],
        [[name, *(column[name] for column in results.values())] for name in totals],
    )
    return results
