"""Converted models on small inputs, where the time that Python takes counts as much as kernels'."""

import copy
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torch_dnnl_norm as dn

from . import timing, zoo

MODELS = ["mobilenet_v2", "efficientnet_b0", "resnet18", "resnet50", "yolo11n"]


class Work(NamedTuple):
    training: bool
    batch: int
    side: int
    rounds: int  # For each that the user asks for. A quicker step needs more to settle.


WORK = {
    "inference, 1 x 224 x 224": Work(False, 1, 224, 3),
    "inference, 1 x 32 x 32": Work(False, 1, 32, 9),
    "training, 2 x 64 x 64": Work(True, 2, 64, 3),
}


def _models(names: list[str]) -> Iterator[tuple[str, nn.Module]]:
    """Any of torchvision's classifiers, or of the zoo's models that are at hand."""
    from torchvision import models

    for name in names:
        if name in models.list_models(models):
            yield name, models.get_model(name)
        else:
            yield from zoo.models([name])


def _step(model: nn.Module, x: Tensor) -> None:
    with torch.set_grad_enabled(model.training):
        result = model(x)
        if model.training:
            model.zero_grad()
            zoo.loss(result).backward()


def _speedup(stock: nn.Module, converted: nn.Module, work: Work, args: Namespace) -> float:
    x = torch.randn(work.batch, 3, work.side, work.side, device=args.device)
    models = {"stock": stock, "converted": converted}
    steps: dict[str, Any] = {
        k: partial(_step, m.train(work.training), x) for k, m in models.items()
    }
    seconds = timing.race(steps, work.rounds * args.rounds)
    return seconds["stock"] / seconds["converted"]


def run(args: Namespace) -> dict[str, dict[str, float]]:
    results = {}
    for name, stock in _models(args.only or MODELS):
        converted = dn.convert(copy.deepcopy(stock.to(args.device)))
        results[name] = {k: _speedup(stock, converted, work, args) for k, work in WORK.items()}
    rows = [[name, *speedups.values()] for name, speedups in results.items()]
    timing.print_table("Stock's time over the converted model's", ["model", *WORK], rows)
    return results
