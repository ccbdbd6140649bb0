"""Plots memory against step time: stock, checkpointing, converted, and converted with recompute.

    python examples/recompute_memory.py [--batch 8] [--size 224] [--output recompute_memory.png]

Needs torchvision and matplotlib.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torchvision
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential

import torch_dnnl_norm as dn

Forward = Callable[[Tensor], Tensor]


def with_recompute(model: nn.Module, x: Tensor) -> Tensor:
    with dn.recompute():  # Backward need not be inside the block.
        return model(x)


def held_mib(forward: Forward, x: Tensor) -> float:
    """What the forward pass allocates and leaves for backward."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        before = torch.cuda.memory_allocated() if x.is_cuda else 0
        output = forward(x)
    on_cpu = sum(event.self_cpu_memory_usage for event in profile.function_events)
    held = torch.cuda.memory_allocated() - before if x.is_cuda else on_cpu
    del output
    return held / 2**20


def step_ms(forward: Forward, x: Tensor) -> float:
    began = time.perf_counter()
    forward(x).square().mean().backward()
    if x.is_cuda:
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", default="recompute_memory.png")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(args.batch, 3, args.size, args.size, device=device)
    stock = torchvision.models.mobilenet_v2().features.to(device)
    converted = dn.convert(copy.deepcopy(stock))
    forwards: dict[str, Forward] = {
        "stock": stock,
        "checkpointing": partial(checkpoint_sequential, stock, 4, use_reentrant=False),
        "converted": converted,
        "converted + recompute": partial(with_recompute, converted),
    }
    rounds = [{k: step_ms(f, x) for k, f in forwards.items()} for _ in range(1 + args.rounds)]

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, forward in forwards.items():
        ms, mib = statistics.median(times[name] for times in rounds[1:]), held_mib(forward, x)
        print(f"{name:22} {mib:7.1f} MiB held {ms:8.1f} ms per step")
        axes.scatter(ms, mib, s=70, label=name)
    axes.set(xlabel="Step time, ms", ylabel="Held between forward and backward, MiB")
    axes.set_title(f"MobileNetV2, batch {args.batch}, {device}")
    axes.margins(0.15)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
    figure.savefig(args.output)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
