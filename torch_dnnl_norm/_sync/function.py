"""Normalizes with the statistics of all ranks, and synchronizes backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch_norm import node, ops
from .._batch_norm.arguments import Epilogue
from .._batch_norm.reference import only_where, widen
from .._core.activations import GATED, Activation
from . import exchange, reference
from .exchange import Peers

_RELU = Epilogue(activation="relu")
# Each block of the kernel adds the ranks' sums for itself. For more, a launch of their own pays.
MOST_RANKS_IN_KERNEL = 16


class Settings(NamedTuple):
    eps: float
    activation: Activation | None  # Only on the kernels.
    slope: float
    peers: Peers
    on_kernels: bool

    def transform(
        self,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        mask: Tensor | None,
    ) -> ops.Transform:
        epilogue = Epilogue(residual, self.activation, self.slope)
        return ops.Transform(weight, bias, self.eps, epilogue, mask)


class Normalize(torch.autograd.Function):
    """The apply phase. Its backward accounts for how `stats` depends on every rank's input.

    Without the kernels, its result is in at least single precision.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        mask: Tensor | None,
        stats: Tensor,
        count: Tensor,
        settings: Settings,
    ) -> Tensor:
        workspace = None
        if settings.on_kernels:
            transform = settings.transform(weight, bias, residual, mask)
            output, _, bits = ops.apply(input, stats, transform)
            workspace = bits if settings.activation in GATED and mask is None else None
        else:
            xhat, _ = reference.normalize(input, stats, settings.eps, mask)
            output = reference.preactivation(xhat, weight, bias, residual, mask)
        ctx.settings = settings
        ctx.dtypes = [None if t is None else t.dtype for t in (input, weight, bias, residual)]
        # Backward is quickest in forward's layout, which a saved-tensor hook may not give back.
        ctx.strides = [] if torch.compiler.is_compiling() else list(output.stride())
        transform = settings.transform(weight, bias, residual, mask)
        node.save(ctx, ops.Saved(input, stats, workspace, transform), count)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = node.load(ctx, ctx.dtypes[0])
        grads = node.with_tangents(lambda each: _gradients(ctx, each, saved, count), grad)
        return *grads, None, None, None, None


def _gradients(
    ctx: Any, grad: Tensor | None, saved: ops.Saved, count: Tensor
) -> list[Tensor | None]:
    """The collective runs whatever this rank has or wants: it shares its statistics with others."""
    input, wanted, totals = saved.input, list(ctx.needs_input_grad[:4]), None
    assert input is not None
    if grad is None:
        totals = exchange.total_of_others(saved.stats, ctx.settings.peers)
        if totals is None:
            return [None] * 4
        grad, wanted[1:] = torch.zeros_like(input), [False] * 3
    if ctx.settings.on_kernels and totals is None and not torch.is_grad_enabled():
        grads = _on_kernels(ctx, grad, input, saved, count)
    else:
        grads = _on_reference(ctx, grad, input, saved, count, totals)
    return [grads[i].to(dtype) if wanted[i] else None for i, dtype in enumerate(ctx.dtypes)]


def _on_kernels(
    ctx: Any, grad: Tensor, input: Tensor, saved: ops.Saved, count: Tensor
) -> ops.Gradients:
    if grad.stride() != input.stride() and ctx.strides:  # Once, and not in both phases.
        grad = grad.new_empty_strided(grad.shape, ctx.strides).copy_(grad)
    sums = ops.gradient_sums(grad, saved, strides=ctx.strides)
    rows = exchange.gather(sums.both, ctx.settings.peers)
    if len(rows) > MOST_RANKS_IN_KERNEL:
        rows = exchange.add_rows(rows)
    ranks = ops.RankSums(rows.view(-1, *sums.both.shape), count)
    altered = ctx.settings.activation is not None or saved.transform.mask is not None
    wanted = ops.Wanted(ctx.needs_input_grad[0], residual=ctx.needs_input_grad[3] and altered)
    grads = ops.backward(grad, saved, wanted, frozen=False, ranks=ranks, strides=ctx.strides)
    return ops.Gradients(grads.input, sums.weight, sums.bias, grads.residual if altered else grad)


def _on_reference(
    ctx: Any, grad: Tensor, input: Tensor, saved: ops.Saved, count: Tensor, totals: Tensor | None
) -> ops.Gradients:
    weight, bias, eps, epilogue, mask = saved.transform
    peers, stats, count = ctx.settings.peers, saved.stats, count.clamp(min=1)
    if torch.is_grad_enabled():
        stats = reference.differentiable_stats(input, stats, count, peers, mask)
    xhat, invstd = reference.normalize(input, stats, eps, mask)
    g = only_where(widen(grad), mask)
    if saved.workspace is not None:
        closed = g * epilogue.slope if epilogue.activation == "leaky_relu" else 0
        g = torch.where(_open_gates(ctx, grad, saved), g, closed)
    elif epilogue.activation is not None and torch.is_grad_enabled():  # Else `g` is all zeros.
        z = reference.preactivation(xhat, weight, bias, epilogue.residual, mask)
        g = reference.activation_gradient(g, z, epilogue)
    grad_input, sums = reference.gradients(g, xhat, invstd, weight, count, peers, totals)
    return ops.Gradients(only_where(grad_input, mask), sums[1], sums[0], g)


@torch.no_grad()
def _open_gates(ctx: Any, grad: Tensor, saved: ops.Saved) -> Tensor:
    """The workspace's bits. Under a ReLU, the gradient of ones is those bits."""
    gate = ops.Saved(None, saved.stats, saved.workspace, ops.Transform(None, None, 1.0, _RELU))
    ones, wanted = torch.ones_like(grad), ops.Wanted(residual=True)
    return ops.backward(ones, gate, wanted, frozen=True, strides=ctx.strides).residual == 1
