"""Memory and time of a training step: stock, converted, and converted with recompute."""

import contextlib
import copy
import gc
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import torch_dnnl_norm as dn
from torch_dnnl_norm._benchmark.allocations import bytes_allocated

from . import timing, zoo

MODELS = ["mobilenet_v2", "efficientnet_b0", "densenet121", "resnet50", "yolo11n", "resnet20"]


def allocations(forward: Callable[[], Tensor], device: str) -> tuple[int, int]:
    """The bytes that a step has allocated when `forward` returns its loss, and at its peak."""
    gc.collect()
    if device == "cuda":
        forward().backward()  # cuBLAS allocates its workspace on first use, and keeps it.
    gpus = [torch.device(device)] if device == "cuda" else []
    return bytes_allocated(forward, Tensor.backward, gpus)


def _loss(model: nn.Module, x: Tensor, block: Callable = contextlib.nullcontext) -> Tensor:
    with block():
        return zoo.loss(model(x))


def variants(stock: nn.Module, x: Tensor) -> dict[str, Callable[[], Tensor]]:
    """The forward passes to compare."""
    converted = dn.convert(copy.deepcopy(stock))
    return {
        "stock": partial(_loss, stock, x),
        "converted": partial(_loss, converted, x),
        "recompute": partial(_loss, converted, x, dn.recompute),
    }


def _step(forward: Callable[[], Tensor]) -> None:
    forward().backward()


def measure(forwards: dict[str, Callable[[], Tensor]], args: Namespace) -> dict:
    # Timing goes first, and leaves the parameters' gradients allocated, as in training.
    seconds = timing.race({k: partial(_step, f) for k, f in forwards.items()}, args.rounds)
    figures = {}
    for variant, forward in forwards.items():
        held, peak = allocations(forward, args.device)
        figures[variant] = {"held": held, "peak": peak, "seconds": seconds[variant]}
    return figures


def print_figures(title: str, results: dict) -> None:
    rows = [
        [name, variant, own["held"] >> 20, own["peak"] >> 20, own["seconds"]]
        + [value / figures["stock"][key] for key, value in own.items()]
        for name, figures in results.items()
        for variant, own in figures.items()
    ]
    absolute = "held, MiB", "peak, MiB", "step, s"
    header = ["", "", *absolute, "held / stock", "peak / stock", "step / stock"]
    timing.print_table(f"{title} Held is between forward and backward.", header, rows)


def run(args: Namespace) -> dict:
    batch = 16 if args.device == "cpu" else 64
    results = {}
    for name, model in zoo.models(args.only or MODELS):
        shape = (8 * batch, 3, 32, 32) if name == "resnet20" else (batch, 3, 224, 224)
        x = torch.randn(shape, device=args.device)
        results[name] = measure(variants(model.to(args.device), x), args)
    title = f"Float32 forward and backward at batch {batch}, or {8 * batch} for resnet20."
    print_figures(title, results)
    return results
