"""Runs benchmark suites. docs/performance.md describes the method."""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

# Each suite's module and function.
SUITES = {
    "layers": "layers.run",
    "lrn": "layers.run_lrn",
    "groups": "layers.run_groups",
    "activations": "activations.run",
    "tiny": "shapes.run_tiny",
    "small-planes": "sweep.run_small_planes",
    "sweep": "sweep.run",
    "scaling": "shapes.run_scaling",
    "accuracy": "accuracy.run",
    "models": "models.run",
    "compiled": "models.run_compiled",
    "inside": "inside.run",
    "reach": "reach.run",
    "reach-groups": "unets.run_reach",
    "overhead": "overhead.run",
    "masks": "masks.run",
    "unets": "unets.run",
    "memory": "memory.run",
    "process": "process.run",
    "footprint": "footprint.run",
    "penalty": "penalty.run",
    "peers": "recomputing.run_peers",
    "any-model": "recomputing.run_any_model",
    "batches": "recomputing.run_batches",
    "sync": "sync.run",
    "gpu": "gpu.run",
}
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=list(SUITES))
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add("--rounds", type=int, default=7)
    add("--only", nargs="+", help="models, dtypes, or words from the titles of tables")
    add(
        "--skip",
        nargs="+",
        default=[],
        choices=[
            *("stock eager", "torch.compile", "oneDNN", "oneDNN blocked", "checkpoint"),
            *("stock in the pool", "converted, no pool", "recompute, no pool"),
            *("stock, warm", "converted, warm"),
        ],
    )
    add("--layout", default="NHWC", choices=["NCHW", "NHWC"], help="for the process suite")
    add("--detail", action="store_true", help="print a row for each shape")
    add("--miniature", action="store_true", help="try the gpu suite out, on tiny tensors")
    add("--seed", type=int, default=0, help="for the sweep")
    add("--default-allocator", action="store_true", help="leave glibc's malloc as users have it")
    add("--json", type=Path, help="save the figures here")
    add("--chart", type=Path, help="draw the process or the peers suite here")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if not args.default_allocator and not WARM_ALLOCATOR.items() <= os.environ.items():
        # glibc reads these only as a process starts.
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:]]
        os.execve(sys.executable, command, os.environ | WARM_ALLOCATOR)

    import torch

    import torch_dnnl_norm as dn
    from torch_dnnl_norm._core.devices import serves

    from . import onednn

    if args.device == "cuda" and not (torch.cuda.is_available() and dn.info().cuda):
        sys.exit("--device cuda needs a GPU, and a build with the CUDA kernels")
    if args.device == "cuda" and not serves(torch.device("cuda", torch.cuda.current_device())):
        sys.exit("the CUDA kernels fail on this GPU, so this would time stock against itself")
    where = (
        torch.cuda.get_device_name()
        if args.device == "cuda"
        else f"{torch.get_num_threads()} threads"
    )
    allocator = "default" if args.default_allocator else "warm"
    print(f"{dn.info()}, {where}, {allocator} allocator")
    print(onednn.MISSING or f"oneDNN {onednn.version()}")

    results = {}
    for suite in args.suites:
        module, function = SUITES[suite].split(".")
        results[suite] = getattr(importlib.import_module(f"benchmarks.{module}"), function)(args)
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            args.json.write_text(json.dumps(results, indent=1))
    if args.chart:
        from . import chart

        draw = chart.draw_peers if "peers" in results else chart.draw
        draw(results.get("peers") or results["process"], args.chart)


if __name__ == "__main__":
    main()
