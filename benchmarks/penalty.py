"""A training step with a gradient penalty, which differentiates backward itself."""

import copy
import itertools
from argparse import Namespace
from functools import partial

import torch
from torch import Tensor, nn

import torch_dnnl_norm as dn

from . import memory, timing, zoo
from .models import LAYOUTS

MODELS = ["resnet20", "resnet50", "mobilenet_v2", "efficientnet_b0"]
BATCH, SIDE = 16, 64


def _loss(model: nn.Module, x: Tensor) -> Tensor:
    loss = zoo.loss(model(x))
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + gradient.square().sum()


def run(args: Namespace) -> dict:
    results = {}
    for (name, stock), layout in itertools.product(zoo.models(args.only or MODELS), LAYOUTS):
        place = {"device": args.device, "memory_format": LAYOUTS[layout]}
        x = torch.randn(BATCH, 3, SIDE, SIDE).to(**place).requires_grad_()
        models = {"stock": stock.to(**place), "converted": dn.convert(copy.deepcopy(stock))}
        losses = {key: partial(_loss, model, x) for key, model in models.items()}
        steps = {key: lambda loss=loss: loss().backward() for key, loss in losses.items()}
        seconds = timing.race(steps, args.rounds)
        theirs, ours = (memory.allocations(loss, args.device) for loss in losses.values())
        speed = seconds["stock"] / seconds["converted"]
        results[f"{name}, {layout}"] = [speed, ours[0] / theirs[0], ours[1] / theirs[1]]
    timing.print_table(
        f"Float32 at batch {BATCH} and {SIDE}x{SIDE}, converted over stock",
        ["", "speed", "held", "peak"],
        [[label, *figures] for label, figures in results.items()],
    )
    return results
