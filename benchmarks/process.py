"""What a user's own process sees: its memory, its page faults and its step time.

Each contender trains in a process of its own, which runs this file.
"""

import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import torch

import torch_dnnl_norm as dn
from torch_dnnl_norm._core import pool

from . import timing, zoo
from .__main__ import WARM_ALLOCATOR
from .models import LAYOUTS

MODELS = ["mobilenet_v2", "efficientnet_b0", "densenet121", "resnet50", "resnet20"]
CONTENDERS = {
    "stock": {},
    "stock in the pool": {},
    "converted, no pool": {"DNNL_NORM_POOL": "0"},
    "converted": {},
    "recompute, no pool": {"DNNL_NORM_POOL": "0"},
    "recompute": {},
    "stock, warm": WARM_ALLOCATOR,
    "converted, warm": WARM_ALLOCATOR,
}
_SHAPES = {"mobilenet_v2": (16, 224), "efficientnet_b0": (16, 224), "resnet20": (128, 32)}
_USUAL_SHAPE = 8, 224
ALLOCATOR_SETTINGS = "MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD", "THP_MEM_", "DNNL_NORM_POOL"
_STEPS, _STEADY_STEPS = 5, 3


def status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _train(name: str, layout: str, contender: str, rounds: int) -> dict[str, float]:
    model = zoo.build(name).to(memory_format=LAYOUTS[layout])
    if not contender.startswith("stock"):
        dn.convert(model)
    blocks = {"stock in the pool": pool.scope, "recompute": dn.recompute}
    block = blocks.get(contender.split(",")[0], contextlib.nullcontext)

    def step(x: torch.Tensor) -> tuple[float, int]:
        began, faults = time.perf_counter(), _faults()
        with block():
            loss = zoo.loss(model(x))
        loss.backward()
        return time.perf_counter() - began, _faults() - faults

    batch, side = _SHAPES.get(name, _USUAL_SHAPE)
    tiny, x = (
        torch.randn(n, 3, s, s).contiguous(memory_format=LAYOUTS[layout])
        for n, s in ((2, 32), (batch, side))
    )
    step(tiny)  # So that the gradients and the libraries exist.
    before = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    steady = [step(x) for _ in range(_STEPS)][-_STEADY_STEPS:]
    memory, faults = status("VmHWM") - before, statistics.mean(count for _, count in steady)
    steady += [step(x) for _ in range(rounds - _STEADY_STEPS)]
    return {"process": memory, "faults": faults, "seconds": statistics.median(s for s, _ in steady)}


def in_new_process(module: str, *arguments: object, **settings: str) -> dict:
    """Runs a module with no allocator setting but those given, and reads its last line as JSON."""
    plain = {k: v for k, v in os.environ.items() if not k.startswith(ALLOCATOR_SETTINGS)}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=plain | settings).splitlines()[-1])


def run(args: Namespace) -> dict:
    if args.device != "cpu":
        sys.exit("the process suite measures the CPU's memory, so it needs --device cpu")
    results, rows = {}, []
    for name in args.only or MODELS:
        results[name] = figures = {
            contender: in_new_process(
                __name__, name, args.layout, contender, args.rounds, **settings
            )
            for contender, settings in CONTENDERS.items()
            if contender not in args.skip
        }
        for contender, own in figures.items():
            absolute = own["process"] >> 20, round(own["faults"]), own["seconds"]
            ratios = [own[key] / figures["stock"][key] for key in ("process", "seconds")]
            rows.append([name, contender, *absolute, *ratios])
    timing.print_table(
        f"Float32 forward and backward in {args.layout}, each in a process of its own. The "
        "allocator is the default but where a row says warm.",
        ["", "", "process, MiB", "faults per step", "step, s", "process / stock", "step / stock"],
        rows,
    )
    return results


if __name__ == "__main__":
    print(json.dumps(_train(*sys.argv[1:4], int(sys.argv[4]))))
