"""Process memory outside a steady loop: in one large call, beside other work, and at the end.

Each contender runs each scenario in a process of its own, which runs this file.
"""

import json
import sys
from argparse import Namespace
from pathlib import Path

import torch
from torch import nn

import torch_dnnl_norm as dn

from . import timing, zoo
from .process import in_new_process, status

DECODE = "Decode one image of 512 x 512"
ONE_STEP = "One training step"
OTHER_WORK = "Three steps, then 1 GiB of other work"
FREED = "Three steps, then del model"


def _decoder() -> nn.Module:
    import diffusers

    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "up_block_types": ["UpDecoderBlock2D"] * 3,
    }
    return diffusers.AutoencoderKL(**blocks, block_out_channels=(32, 64, 64)).eval()


def _decode(model: nn.Module, large: bool) -> None:
    side = 128 if large else 4
    with torch.no_grad():
        model.decode(torch.randn(1, 4, side, side))


def _train(model: nn.Module, large: bool) -> None:
    model(torch.randn((8, 3, 224, 224) if large else (2, 3, 32, 32))).sum().backward()


def _measure(scenario: str, contender: str) -> dict[str, int]:
    """How far the scenario raises the resident size: at its peak, and at its end."""
    model, step = (
        (_decoder(), _decode) if scenario == DECODE else (zoo.build("mobilenet_v2"), _train)
    )
    if contender == "converted":
        dn.convert(model)
    step(model, False)  # So that the gradients and the libraries exist.
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    for _ in range(1 if scenario in (DECODE, ONE_STEP) else 3):
        step(model, True)
    if scenario == OTHER_WORK:
        torch.ones(1 << 27).add(1)
    if scenario == FREED:
        del model
    return {"peak": status("VmHWM") - before, "left": status("VmRSS") - before}


def run(args: Namespace) -> dict:
    results, rows = {}, []
    for scenario in DECODE, ONE_STEP, OTHER_WORK, FREED:
        if args.only and not any(word in scenario for word in args.only):
            continue
        results[scenario] = stock, ours = [
            in_new_process(__name__, scenario, contender) for contender in ("stock", "converted")
        ]
        rows.append(
            [scenario, *(own[key] >> 20 for key in ("peak", "left") for own in (stock, ours))]
        )
    timing.print_table(
        "Process memory in MiB, with the default allocator",
        ["", "peak, stock", "peak, converted", "left, stock", "left, converted"],
        rows,
    )
    return results


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
