"""Normalizes with the statistics of all ranks, and synchronizes backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._batch_norm.reference import only_where, widen
from .._norm import ops
from .._norm.epilogue import Epilogue
from . import exchange, reference, saving
from .exchange import Peers

_RELU = Epilogue(activation="relu")
# Each block of the kernel adds the ranks' sums for itself. For more, a launch of their own pays.
MOST_RANKS_IN_KERNEL = 16


class Settings(NamedTuple):
    eps: float
    epilogue: Epilogue  # Without its tensors. Only on the kernels does it have an activation.
    peers: Peers
    on_kernels: bool

    def transform(
        self,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        slopes: Tensor | None,
        mask: Tensor | None,
    ) -> ops.Transform:
        epilogue = self.epilogue.with_tensors(residual, slopes)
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
        slopes: Tensor | None,
        mask: Tensor | None,
        stats: Tensor,
        count: Tensor,
        settings: Settings,
    ) -> Tensor:
        workspace, transform = None, settings.transform(weight, bias, residual, slopes, mask)
        if settings.on_kernels:
            output, _, workspace = ops.apply(input, stats, transform)
        else:
            xhat, _ = reference.normalize(input, stats, settings.eps, mask)
            output = reference.preactivation(xhat, weight, bias, residual, mask)
        ctx.settings = settings
        ctx.dtypes = [
            None if t is None else t.dtype for t in (input, weight, bias, residual, slopes)
        ]
        # Backward is quickest in forward's layout, which a saved-tensor hook may not give back.
        ctx.strides = [] if torch.compiler.is_compiling() else list(output.stride())
        saving.save(ctx, ops.Saved(input, stats, workspace, transform), count)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = saving.load(ctx)
        grads = saving.with_tangents(lambda each: _gradients(ctx, each, saved, count), grad)
        return *grads, None, None, None, None


def _gradients(
    ctx: Any, grad: Tensor | None, saved: ops.Saved, count: Tensor
) -> list[Tensor | None]:
    """The collective runs whatever this rank has or wants: it shares its statistics with others."""
    input, wanted, totals = saved.input, list(ctx.needs_input_grad[:5]), None
    assert input is not None
    if grad is None:
        totals = exchange.total_of_others(saved.stats, ctx.settings.peers)
        if totals is None:
            return [None] * 5
        grad, wanted[1:] = torch.zeros_like(input), [False] * 4
    if ctx.settings.on_kernels and totals is None and not torch.is_grad_enabled():
        grads = _on_kernels(ctx, grad, input, saved, count)
    else:
        grads = _on_reference(ctx, grad, input, saved, count, totals)
    return [grads[i].to(dtype) if wanted[i] else None for i, dtype in enumerate(ctx.dtypes)]


def _on_kernels(
    ctx: Any, grad: Tensor, input: Tensor, saved: ops.Saved, count: Tensor
) -> tuple[Any, ...]:
    if ctx.strides and grad.stride() != input.stride():  # Once, and not in both phases.
        grad = grad.new_empty_strided(grad.shape, ctx.strides).copy_(grad)
    wanted = ops.Wanted(False, True, True, False, ctx.needs_input_grad[4], sums=True)
    own = ops.backward(grad, saved, wanted, frozen=False, strides=ctx.strides)
    rows = exchange.gather(own.sums, ctx.settings.peers)
    if len(rows) > MOST_RANKS_IN_KERNEL:
        rows = exchange.add_rows(rows)
    ranks = ops.RankSums(rows.view(-1, *own.sums.shape), count)
    altered = ctx.settings.epilogue.activation is not None or saved.transform.mask is not None
    wanted = ops.Wanted(ctx.needs_input_grad[0], residual=ctx.needs_input_grad[3] and altered)
    grads = ops.backward(grad, saved, wanted, frozen=False, ranks=ranks, strides=ctx.strides)
    return grads.input, own.weight, own.bias, grads.residual if altered else grad, own.slopes


def _on_reference(
    ctx: Any, grad: Tensor, input: Tensor, saved: ops.Saved, count: Tensor, totals: Tensor | None
) -> tuple[Any, ...]:
    weight, bias, eps, epilogue, mask, _ = saved.transform
    peers, stats, count = ctx.settings.peers, saved.stats, count.clamp(min=1)
    if torch.is_grad_enabled():
        stats = reference.differentiable_stats(input, stats, count, peers, mask)
    xhat, invstd = reference.normalize(input, stats, eps, mask)
    g, grad_slopes = only_where(widen(grad), mask), None
    if saved.workspace is not None:
        closed = g * epilogue.slope if epilogue.activation == "leaky_relu" else 0
        g = torch.where(_open_gates(ctx, grad, saved), g, closed)
    elif epilogue.activation is not None and torch.is_grad_enabled():  # Else `g` is all zeros.
        z = reference.preactivation(xhat, weight, bias, epilogue.residual, mask)
        g, grad_slopes = reference.activation_gradients(g, z, epilogue)
    grad_input, sums = reference.gradients(g, xhat, invstd, weight, count, peers, totals)
    return only_where(grad_input, mask), sums[1], sums[0], g, grad_slopes


@torch.no_grad()
def _open_gates(ctx: Any, grad: Tensor, saved: ops.Saved) -> Tensor:
    """The workspace's bits. Under a ReLU, the gradient of ones is those bits."""
    gate = ops.Saved(None, saved.stats, saved.workspace, ops.Transform(None, None, 1.0, _RELU))
    ones, wanted = torch.ones_like(grad), ops.Wanted(residual=True)
    return ops.backward(ones, gate, wanted, frozen=True, strides=ctx.strides).residual == 1
