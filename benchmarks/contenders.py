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
from torch_dnnl_norm._core.activations import DEFAULT_SLOPE, ROWS

from . import onednn

Call = Callable[[], object]
NAMES = ("copy", "ours", "stock eager", "torch.compile", "oneDNN", "oneDNN blocked")
LAYOUTS = ("NCHW", "NHWC")
LRN_WINDOW = (5, 1e-4, 0.75, 1.0)
_GPU_CACHE_BYTES = 128 << 20


class Layer:
    """One layer's data. On a GPU there are enough inputs that L2 never holds the next one."""

    def __init__(
        self,
        shape: Sequence[int],
        layout: str,
        dtype: torch.dtype,
        device: str,
        training: bool,
        residual: bool = False,
    ) -> None:
        def new() -> Tensor:
            x = torch.randn(shape, dtype=dtype, device=device)
            return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "NHWC" else x

        def new_case() -> tuple[list[Tensor], Tensor]:
            return [new().requires_grad_(training) for _ in range(1 + residual)], new()

        cases = [new_case()]
        self.x, self.grad = cases[0][0][0].detach(), cases[0][1]
        self.training, self.residual = training, residual
        spare = 0 if device == "cpu" else min(_GPU_CACHE_BYTES // self.x.nbytes, 64)
        cases += [new_case() for _ in range(spare)]
        self.period = len(cases)  # After this many calls, the inputs come round again.
        self._cases = itertools.cycle(cases)

    def copy(self) -> Call:
        """Moves each tensor once."""
        y, dx, dresidual = (torch.empty_like(self.x) for _ in range(3))

        @torch.no_grad()
        def run() -> None:
            (x, *residual), grad = next(self._cases)
            if residual:
                torch.add(x, *residual, out=y)
            else:
                y.copy_(x)
            if self.training:
                torch.add(x, grad, out=dx)
                if residual:
                    dresidual.zero_()

        return run

    def through_autograd(self, forward: Callable[..., Tensor], *parameters: Tensor) -> Call:
        def run() -> None:
            inputs, grad = next(self._cases)
            y = forward(*inputs)
            if self.training:
                torch.autograd.grad(y, (*inputs, *parameters), grad)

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
            if onednn.MISSING or not self.x.is_cpu or self.residual:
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


_IN_PLACE = {
    None: lambda y: y,
    "relu": torch.relu_,
    "leaky_relu": F.leaky_relu_,
    "silu": partial(F.silu, inplace=True),
}


def _stock_activation(
    activation: str | None, slope: float | Tensor, training: bool
) -> Callable[[Tensor], Tensor]:
    """In training SiLU is quicker out of place: in place, it copies its input."""
    if activation is None or (activation in _IN_PLACE and (ROWS[activation].gated or not training)):
        return _IN_PLACE[activation]
    return partial(ROWS[activation].stock_form, slope=slope)


def _parameters(layer: Layer) -> list[Tensor]:
    """A weight and a bias. They stay in float32 for a 16-bit input, as they do under autocast."""
    dtype = torch.promote_types(layer.x.dtype, torch.float32)
    values = (torch.rand(layer.x.shape[1], dtype=dtype, device=layer.x.device) for _ in range(2))
    return [each.add(0.5).requires_grad_(layer.training) for each in values]


def batch_norm(
    layer: Layer, names: Collection[str], activation: str | None, in_place: bool = False
) -> dict[str, Call]:
    """With `in_place`, our backward and oneDNN's write over the incoming gradient."""
    training, (weight, bias) = layer.training, _parameters(layer)
    vector = {"size": weight.shape, "dtype": weight.dtype, "device": weight.device}
    mean, var = torch.zeros(**vector), torch.ones(**vector)
    slopes = [torch.rand(**vector).requires_grad_(training)] if activation == "prelu" else []
    slope = slopes[0] if slopes else DEFAULT_SLOPE
    activate = _stock_activation(activation, slope, training)

    def ours(x: Tensor, residual: Tensor | None = None) -> Tensor:
        return dn.functional.batch_norm(
            x,
            mean,
            var,
            weight,
            bias,
            training,
            activation=activation,
            negative_slope=slope,
            residual=residual,
        )

    def stock(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = F.batch_norm(x, mean, var, weight, bias, training)
        return activate(y if residual is None else y.add_(residual))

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
            dx = dy if in_place else dx
            calls.append(backward.bind(**shared, **sums, diff_dst=dy, diff_src=dx))
        return calls

    found = layer.contenders(names, ours, stock, bind_onednn, weight, bias, *slopes)
    return found | {"ours": _over_the_gradient(layer, weight, bias)} if in_place else found


def _over_the_gradient(layer: Layer, weight: Tensor, bias: Tensor) -> Call:
    """By the primitives. Autograd overwrites only a gradient that a real layer has just made."""
    x, grad, flags = layer.x, layer.grad.clone(), Flags.USE_SCALESHIFT | Flags.FUSE_NORM_RELU
    forward = dn.primitives.BatchNormForward(PropKind.FORWARD_TRAINING, x, flags=flags)
    backward = dn.primitives.BatchNormBackward(PropKind.BACKWARD, x, flags=flags, hint=forward)

    def run() -> None:
        _, mean, variance, bits = forward.execute(x, scale=weight, shift=bias)
        backward.execute(x, mean, variance, grad, scale=weight, workspace=bits, diff_src=grad)

    return run


def group_norm(
    layer: Layer, names: Collection[str], groups: int | None, activation: str | None
) -> dict[str, Call]:
    """InstanceNorm without `groups`. oneDNN cannot train with an activation, so it runs none."""
    channels = layer.x.shape[1]
    weight, bias = _parameters(layer)
    activate = _stock_activation(activation, DEFAULT_SLOPE, layer.training)
    arguments = (None, None, weight, bias) if groups is None else (groups, weight, bias)
    name = "instance_norm" if groups is None else "group_norm"
    our_norm, stock_norm = getattr(dn.functional, name), getattr(F, name)

    def ours(x: Tensor) -> Tensor:
        return our_norm(x, *arguments, activation=activation)

    def stock(x: Tensor) -> Tensor:
        return activate(stock_norm(x, *arguments))

    def bind_onednn(x: Tensor, y: Tensor, dy: Tensor, dx: Tensor) -> list[Call]:
        forward, backward = onednn.group_norm(x, groups or channels, 1e-5)
        mean, variance = torch.empty(2, len(x), groups or channels)
        shared = {"src": x, "mean": mean, "variance": variance, "scale": weight}
        sums = {"diff_scale": torch.empty(channels), "diff_shift": torch.empty(channels)}
        return [
            forward.bind(**shared, shift=bias, dst=y),
            backward.bind(**shared, **sums, diff_dst=dy, diff_src=dx),
        ]

    names = [each for each in names if each != "oneDNN blocked"]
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
