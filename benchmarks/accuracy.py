"""BatchNorm's float32 error against float64, beside the peers', as the data's mean grows."""

from argparse import Namespace
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_dnnl_norm as dn
from torch_dnnl_norm import PropKind

from . import onednn, timing
from .contenders import LAYOUTS, Layer


def _through_autograd(batch_norm: Callable[..., Tensor]) -> Callable:
    def run(x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        x = x.detach().requires_grad_()
        y = batch_norm(x, None, None, training=True)
        return y, *torch.autograd.grad(y, x, grad)

    return run


def _through_onednn(x: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    y, dx, (mean, variance) = torch.empty_like(x), torch.empty_like(x), torch.empty(2, x.shape[1])
    shared = {"src": x, "mean": mean, "variance": variance}
    forward = onednn.batch_norm_forward(PropKind.FORWARD_TRAINING, x, 1e-5, 0)
    forward.bind(**shared, dst=y)()
    backward = onednn.batch_norm_backward(PropKind.BACKWARD, x, 1e-5, 0, forward)
    backward.bind(**shared, diff_dst=grad, diff_src=dx)()
    return y, dx


def run(args: Namespace) -> dict:
    stock = _through_autograd(F.batch_norm)
    peers = {"ours": _through_autograd(dn.functional.batch_norm), "stock eager": stock}
    if "torch.compile" not in args.skip:
        peers["torch.compile"] = _through_autograd(
            torch.compile(lambda *a, **k: F.batch_norm(*a, **k))
        )
    if "oneDNN" not in args.skip and not onednn.MISSING and args.device == "cpu":
        peers["oneDNN"] = _through_onednn
    results = {}
    torch.manual_seed(0)
    for layout in LAYOUTS:
        layer = Layer((32, 64, 56, 56), layout, torch.float32, args.device, True)
        for mean in (0, 100, 10000):
            x, errors = layer.x + mean, {}
            y, dx = stock(x.double(), layer.grad.double())
            for name, compute in peers.items():
                their_y, their_dx = compute(x, layer.grad)
                gradient_error = (their_dx - dx).abs().max() / dx.abs().max()
                errors[name] = (their_y - y).abs().max().item(), gradient_error.item()
            results[f"{layout}, mean {mean}"] = errors
    timing.print_table(
        "Largest error of the output / of the input's gradient, relative to its largest value",
        ["", *peers],
        [[case, *(f"{a:.1e} / {b:.1e}" for a, b in row.values())] for case, row in results.items()],
    )
    return results
