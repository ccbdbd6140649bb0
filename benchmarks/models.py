"""Whole training steps: stock eager against convert, Inductor and our backend."""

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
    """Races stock eager against dn.convert, default torch.compile and our backend."""
    contenders: dict[str, Prepare] = {
        "stock": lambda model: model,
        "converted": dn.convert,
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

    baseline, *others = contenders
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
            for step in steps.values():  # The pool keeps memory from the second step on.
                step()
            seconds = timing.race(steps, args.rounds)
            speedups = {label: seconds[baseline] / seconds[label] for label in others}
            cases.append(
                {"model": name, "layout": layout, "seconds": seconds, "speedups": speedups}
            )

    means = {
        label: statistics.geometric_mean(case["speedups"][label] for case in cases)
        for label in others
    }
    rows = [
        [
            *(case["model"], case["layout"], f"{case['seconds'][baseline] * 1e3:.0f}"),
            *case["speedups"].values(),
        ]
        for case in cases
    ]
    timing.print_table(
        f"Speed-up of a training step, {kind}, batch {BATCH} at {SIDE}x{SIDE}, float32",
        ["model", "layout", f"{baseline} (ms)", *others],
        [*rows, ["geometric mean", "", "", *means.values()]],
    )
    return {"batch": BATCH, "side": SIDE, "cases": cases, "geometric_means": means}
