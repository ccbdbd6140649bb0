"""What each contender runs for one layer."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_dnnl_norm as dn
from torch_dnnl_norm import Algorithm, Flags, PropKind

from . import onednn

Call = Callable[[], object]
NAMES = ("copy", "ours", "stock eager", "torch.compile", "oneDNN", "oneDNN blocked")
LAYOUTS = ("NCHW", "NHWC")
LRN_WINDOW = (5, 1e-4, 0.75, 1.0)
_GPU_CACHE_BYTES = 128 << 20


class Layer:
    """One layer's data. On a GPU there are enough inputs that L2 never holds the next one."""

    def __init__(
        self, shape: Sequence[int], layout: str, dtype: torch.dtype, device: str, training: bool
    ) -> None:
        def new() -> Tensor:
            x = torch.randn(shape, dtype=dtype, device=device)
            return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "NHWC" else x

        self.x, self.grad, self.training = new(), new(), training
        spare = 0 if device == "cpu" else min(_GPU_CACHE_BYTES // self.x.nbytes, 64)
        pairs = [(self.x, self.grad)] + [(new(), new()) for _ in range(spare)]
        self._pairs = itertools.cycle([(x.detach().requires_grad_(training), g) for x, g in pairs])

    def copy(self) -> Call:
        y, dx = torch.empty_like(self.x), torch.empty_like(self.x)

        @torch.no_grad()
        def run() -> None:
            x, grad = next(self._pairs)
            y.copy_(x)
            if self.training:
                torch.add(x, grad, out=dx)

        return run

    def through_autograd(self, forward: Callable[..., Tensor], *parameters: Tensor) -> Call:
        def run() -> None:
            x, grad = next(self._pairs)
            y = forward(x)
            if self.training:
                torch.autograd.grad(y, (x, *parameters), grad)

        return run

    def contenders(
        self,
        names: Collection[str],
        ours: Callable[..., Tensor],
        stock: Callable[..., Tensor],
        bind_onednn: Callable[..., Sequence[Call]],
        *parameters: Tensor,
    ) -> dict[str, Call]:
        """Those of `names` that can run this layer here."""

        def compiled() -> Call:
            torch.compiler.reset()
            return self.through_autograd(torch.compile(stock), *parameters)

        def library(arrange: Callable[[Tensor], Tensor]) -> Call:
            if onednn.MISSING or not self.x.is_cpu:
                raise onednn.Unsupported
            calls = bind_onednn(*map(arrange, (self.x, self.x, self.grad, self.grad)))
            return lambda: [call() for call in calls]

        makers = {
            "copy": self.copy,
            "ours": partial(self.through_autograd, ours, *parameters),
            "stock eager": partial(self.through_autograd, stock, *parameters),
            "torch.compile": compiled,
            "oneDNN": partial(library, torch.clone),
            "oneDNN blocked": partial(library, onednn.blocked),
        }
        found = {}
        for name in names:
            with contextlib.suppress(onednn.Unsupported):
                found[name] = makers[name]()
        return found


_IN_PLACE = {None: lambda y: y, "relu": torch.relu_, "silu": partial(F.silu, inplace=True)}


def batch_norm(layer: Layer, names: Collection[str], activation: str | None) -> dict[str, Call]:
    training, vector = layer.training, {"size": layer.x.shape[1:2], "device": layer.x.device}
    weight, bias = (torch.rand(**vector).add(0.5).requires_grad_(training) for _ in range(2))
    mean, var = torch.zeros(**vector), torch.ones(**vector)

    def ours(x: Tensor) -> Tensor:
        return dn.functional.batch_norm(x, mean, var, weight, bias, training, activation=activation)

    def stock(x: Tensor, activate: Callable[[Tensor], Tensor] = _IN_PLACE[activation]) -> Tensor:
        return activate(F.batch_norm(x, mean, var, weight, bias, training))

    def bind_onednn(x: Tensor, y: Tensor, dy: Tensor, dx: Tensor) -> list[Call]:
        flags = Flags.USE_SCALESHIFT | Flags.FUSE_NORM_RELU
        flags |= Flags.NONE if training else Flags.USE_GLOBAL_STATS
        kind = PropKind.FORWARD_TRAINING if training else PropKind.FORWARD_INFERENCE
        forward = onednn.batch_norm_forward(kind, x, 1e-5, flags)
        shared = {"src": x, "mean": mean.clone(), "variance": var.clone(), "scale": weight}
        shared["workspace"] = forward.new_workspace()
        calls = [forward.bind(**shared, shift=bias, dst=y)]
        if training:
            backward = onednn.batch_norm_backward(PropKind.BACKWARD, x, 1e-5, flags, forward)
            sums = {"diff_scale": mean.clone(), "diff_shift": mean.clone()}
            calls.append(backward.bind(**shared, **sums, diff_dst=dy, diff_src=dx))
        return calls

    return layer.contenders(names, ours, stock, bind_onednn, weight, bias)


def lrn(layer: Layer, names: Collection[str], algorithm: Algorithm) -> dict[str, Call]:
    size, alpha, beta, k = LRN_WINDOW

    def ours(x: Tensor) -> Tensor:
        return dn.functional.local_response_norm(x, size, alpha, beta, k, algorithm=algorithm)

    def stock(x: Tensor) -> Tensor:
        if algorithm == Algorithm.LRN_ACROSS_CHANNELS:
            return F.local_response_norm(x, size, alpha, beta, k)
        return x / (k + alpha * F.avg_pool2d(x * x, size, 1, size // 2)) ** beta

    def bind_onednn(x: Tensor, y: Tensor, dy: Tensor, dx: Tensor) -> list[Call]:
        kind = PropKind.FORWARD_TRAINING if layer.training else PropKind.FORWARD_INFERENCE
        forward = onednn.lrn_forward(kind, algorithm, x, *LRN_WINDOW)
        shared = {"src": x, "workspace": forward.new_workspace()}
        calls = [forward.bind(**shared, dst=y)]
        if layer.training:
            backward = onednn.lrn_backward(algorithm, x, *LRN_WINDOW, hint=forward)
            calls.append(backward.bind(**shared, diff_dst=dy, diff_src=dx))
        return calls

    return layer.contenders(names, ours, stock, bind_onednn)
