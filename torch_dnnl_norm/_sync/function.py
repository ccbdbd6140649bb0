"""Normalizes with the statistics of all ranks, and synchronizes backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._library import ops
from .._reference import activate
from . import exchange, reference
from .exchange import Peers

_GATED = ("relu", "leaky_relu", "relu6")


class Settings(NamedTuple):
    eps: float
    activation: str | None
    slope: float
    peers: Peers
    on_kernels: bool


class Normalize(torch.autograd.Function):
    """The apply phase. Its backward accounts for how `stats` depends on every rank's input."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        stats: Tensor,
        count: Tensor,
        settings: Settings,
    ) -> Tensor:
        eps, activation, slope, _, on_kernels = settings
        workspace = None
        if on_kernels:
            output, _, bits = ops._batch_norm_forward.default(
                input, stats[0], stats[1], weight, bias, residual, eps, activation, slope, True
            )
            workspace = bits if activation in _GATED else None
        else:
            xhat, _ = reference.normalize(input, stats, eps)
            z = reference.preactivation(xhat, weight, bias, residual)
            output = activate(z, activation, slope).to(input.dtype)
        ctx.settings = settings
        ctx.dtypes = [None if t is None else t.dtype for t in (input, weight, bias, residual)]
        # The workspace is in forward's layout, which a saved-tensor hook may not give back.
        ctx.strides = [] if torch.compiler.is_compiling() else list(output.stride())
        if activation is None or workspace is not None:
            bias = residual = None
        ctx.save_for_backward(input, stats, workspace, weight, bias, residual, count)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The collective runs whatever this rank wants: another may want its input's gradient.
        fused = ctx.settings.on_kernels and not torch.is_grad_enabled()
        grad_input, sums, grad_residual = (_on_kernels if fused else _on_reference)(ctx, grad)
        grads = grad_input, sums[1], sums[0], grad_residual
        wanted = [
            grads[index].to(dtype) if ctx.needs_input_grad[index] else None
            for index, dtype in enumerate(ctx.dtypes)
        ]
        return *wanted, None, None, None


def _on_kernels(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    *saved, count = ctx.saved_tensors
    eps, activation, slope, peers, _ = ctx.settings
    if grad.stride() != saved[0].stride() and ctx.strides:  # Once, and not in both phases.
        grad = grad.new_empty_strided(grad.shape, ctx.strides).copy_(grad)
    arguments = grad, *saved, eps, activation, slope
    sums = ops._batch_norm_grad_sums.default(*arguments, ctx.strides)
    means = exchange.total(sums, peers) / count
    wanted = [ctx.needs_input_grad[0], False, False, ctx.needs_input_grad[3] and bool(activation)]
    grads = ops._batch_norm_backward.default(*arguments, False, means, wanted, ctx.strides)
    return grads[0], sums, grad if activation is None else grads[3]


def _on_reference(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    input, stats, workspace, weight, bias, residual, count = ctx.saved_tensors
    eps, activation, slope, peers, _ = ctx.settings
    live = stats
    if torch.is_grad_enabled():
        live = reference.differentiable_stats(input, stats, count, peers)
    xhat, invstd = reference.normalize(input, live, eps)
    g = reference.widen(grad)
    if workspace is not None:
        with torch.no_grad():  # With a slope of 0, the gradient of ones is the mask itself.
            mask = ops._batch_norm_backward.default(
                *(torch.ones_like(grad), None, stats, workspace, None, None, None, eps),
                *(activation, 0.0, True, None, [False, False, False, True], ctx.strides),
            )[3]
        g = torch.where(mask == 1, g, g * slope if activation == "leaky_relu" else 0)
    elif activation is not None:
        z = reference.preactivation(xhat, weight, bias, residual)
        g = reference.activation_gradient(g, z, activation, slope)
    return *reference.gradients(g, xhat, invstd, weight, count, peers), g
