"""Whole training steps: converted against stock eager, and our backend against Inductor's."""

import copy
import statistics
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import torch_dnnl_norm as dn

from . import timing

MODELS = ("resnet50", "densenet121", "mobilenet_v2", "efficientnet_b0")
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
BATCH, SIDE = 16, 224

Prepare = Callable[[nn.Module], Any]


def run(args: Namespace) -> dict[str, Any]:
    """Races stock eager against dn.convert."""
    return _race(args, "eager", {"stock": lambda model: model, "converted": dn.convert})


def run_compiled(args: Namespace) -> dict[str, Any]:
    """Races default torch.compile against our backend."""
    contenders: dict[str, Prepare] = {
        "inductor": lambda model: torch.compile(model, fullgraph=True),
        "dnnl_norm": lambda model: torch.compile(model, backend="dnnl_norm", fullgraph=True),
    }
    return _race(args, "compiled", contenders)


def training_step(model: Any, images: Tensor, labels: Tensor) -> Callable[[], None]:
    """Forward, backward and an SGD update."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if images.is_cuda:
            torch.cuda.synchronize()

    return step


def _race(args: Namespace, kind: str, contenders: dict[str, Prepare]) -> dict[str, Any]:
    from torchvision.models import get_model

    baseline, ours = contenders
    cases: list[dict[str, Any]] = []
    for name in args.only or MODELS:
        for layout, memory_format in LAYOUTS.items():
            torch.manual_seed(0)
            torch.compiler.reset()
            model = get_model(name).to(args.device, memory_format=memory_format)
            images = torch.randn(BATCH, 3, SIDE, SIDE).to(args.device, memory_format=memory_format)
            labels = torch.randint(1000, (BATCH,), device=args.device)
            steps = {
                label: training_step(prepare(copy.deepcopy(model)), images, labels)
                for label, prepare in contenders.items()
            }
            seconds = timing.race(steps, args.rounds)
            speedup = seconds[baseline] / seconds[ours]
            cases.append({"model": name, "layout": layout, "seconds": seconds, "speedup": speedup})

    mean = statistics.geometric_mean(case["speedup"] for case in cases)
    rows = [
        [
            *(case["model"], case["layout"]),
            *(f"{case['seconds'][label] * 1e3:.0f}" for label in contenders),
            f"{case['speedup']:.2f}x",
        ]
        for case in cases
    ]
    timing.print_table(
        f"Training step, {kind}, batch {BATCH} at {SIDE}x{SIDE}, float32",
        ["model", "layout", *(f"{label} (ms)" for label in contenders), "speedup"],
        [*rows, ["geometric mean", "", "", "", f"{mean:.2f}x"]],
    )
    return {"batch": BATCH, "side": SIDE, "cases": cases, "geometric_mean": mean}
