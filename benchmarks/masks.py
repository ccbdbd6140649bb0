"""A masked training step, against our unmasked one and against packing with stock operators."""

import itertools
from argparse import Namespace
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_dnnl_norm.functional import batch_norm

from . import timing

_BATCH, _CHANNELS, _LENGTH = 32, 256, 1000


def _contenders(layout: str, dtype: torch.dtype, activation: str | None, device: str) -> dict:
    def full() -> Tensor:
        if layout == "planar":
            return torch.randn(_BATCH, _CHANNELS, _LENGTH, dtype=dtype, device=device)
        return torch.randn(_BATCH, _LENGTH, _CHANNELS, dtype=dtype, device=device).transpose(1, 2)

    torch.manual_seed(0)
    lengths = torch.randint(_LENGTH // 2, _LENGTH + 1, (_BATCH, 1))
    mask = (torch.arange(_LENGTH) < lengths).to(device)
    x, grad = full().requires_grad_(), full()
    mean, var, weight, bias = (torch.rand(_CHANNELS, device=device) for _ in range(4))
    layer = mean, var, weight.requires_grad_(), bias.requires_grad_(), True

    def packed() -> Tensor:
        positions = x.transpose(1, 2)
        rows = F.batch_norm(positions[mask], *layer)
        output = torch.zeros_like(positions)
        output[mask] = getattr(F, activation)(rows) if activation else rows
        return output.transpose(1, 2)

    def step(forward: Callable[[], Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(forward(), [x, weight, bias], grad)

    return {
        "masked": step(lambda: batch_norm(x, *layer, activation=activation, mask=mask)),
        "unmasked": step(lambda: batch_norm(x, *layer, activation=activation)),
        "stock, packed": step(packed),
    }


def run(args: Namespace) -> dict:
    results = {}
    dtypes = [name for name in ("float32", "bfloat16") if not args.only or name in args.only]
    for dtype, layout, activation in itertools.product(
        dtypes, ["planar", "transposed"], [None, "relu"]
    ):
        contenders = _contenders(layout, getattr(torch, dtype), activation, args.device)
        results[f"{dtype} {layout} {activation or ''}"] = timing.race(contenders, args.rounds)
    timing.print_table(
        f"BatchNorm on {(_BATCH, _CHANNELS, _LENGTH)}, lengths from half to full, forward and "
        "backward. The masked time as a multiple of each other's.",
        ["", "masked, ms", "unmasked", "stock, packed"],
        [
            [name, 1e3 * t["masked"], t["masked"] / t["unmasked"], t["masked"] / t["stock, packed"]]
            for name, t in results.items()
        ],
    )
    return results
