"""Normalizes with the statistics of all ranks, and synchronizes backward."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._batch_norm.reference import only_where, widen
from .._core import watcher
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
    keeping: ops.Keeping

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


class _Context(saving.Context, Protocol):
    """What `Normalize` has in autograd's `ctx`."""

    needs_input_grad: tuple[bool, ...]
    settings: Settings
    dtypes: list[torch.dtype | None]  # Of the tensors that get gradients.
    strides: list[int]

    def set_materialize_grads(self, value: bool) -> None: ...


class _Gradients(NamedTuple):
    """In the order of the first arguments of `Normalize`."""

    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    slopes: Tensor | None = None


def apply(
    input: Tensor,
    transform: ops.Transform,
    stats: Tensor,
    count: Tensor,
    peers: Peers,
    on_kernels: bool,
) -> Tensor:
    """Records `Normalize`, with copies of those parameters that it may not keep themselves."""
    weight, bias, eps, epilogue, mask, _ = transform
    residual, slopes = epilogue.tensors()
    # Other ranks need this one's sums, so it keeps what its input's gradient would need.
    wanted, is_cast = ops.Wanted(input=True), slopes is not None and slopes.dtype != input.dtype
    keeping = ops.keeping(epilogue.activation, wanted, frozen=False, slopes_are_cast=is_cast)
    watched_weight = watched_slopes = None
    if keeping.copies and torch.is_grad_enabled():
        watched_weight = weight.detach() if weight is not None and keeping.weight else None
        watched_slopes = slopes.detach() if slopes is not None and keeping.slopes else None
        weight, bias, slopes = (t if t is None else ops.own_copy(t) for t in (weight, bias, slopes))
    constants = Epilogue(None, epilogue.activation, epilogue.slope if slopes is None else 0.0)
    settings = Settings(eps, constants, peers, on_kernels, keeping)
    tensors = input, weight, bias, residual, slopes, mask, stats, count
    arguments = *tensors, watched_weight, watched_slopes, settings
    if torch.compiler.is_compiling():
        return Normalize.apply(*arguments)
    return watcher.call_as_ours(Normalize.apply, *arguments)


class Normalize(torch.autograd.Function):
    """The apply phase. Its backward accounts for how `stats` depends on every rank's input.

    Without the kernels, its result is in at least single precision.
    """

    @staticmethod
    def forward(
        ctx: _Context,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        slopes: Tensor | None,
        mask: Tensor | None,
        stats: Tensor,
        count: Tensor,
        watched_weight: Tensor | None,
        watched_slopes: Tensor | None,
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
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        kept = saving.Tensors(input, residual, weight, bias, slopes, stats, workspace, mask, count)
        saving.save(ctx, kept, settings.keeping, (watched_weight, watched_slopes))
        return output

    @staticmethod
    def backward(ctx: _Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        kept = saving.load(ctx, ctx.dtypes[0])
        transform = ctx.settings.transform(
            kept.weight, kept.bias, kept.residual, kept.slopes, kept.mask
        )
        saved = ops.Saved(kept.input, kept.stats, kept.workspace, transform)
        count = kept.values_per_channel
        grads = saving.with_tangents(lambda each: _gradients(ctx, each, saved, count), grad)
        return *grads, None, None, None, None, None, None


def _gradients(ctx: _Context, grad: Tensor | None, saved: ops.Saved, count: Tensor) -> _Gradients:
    """The collective runs whatever this rank has or wants: it shares its statistics with others."""
    needs_input, needs_weight, needs_bias, needs_residual, needs_slopes, *_ = ctx.needs_input_grad
    wanted = ops.Wanted(needs_input, needs_weight, needs_bias, needs_residual, needs_slopes)
    input, totals = saved.input, None
    assert input is not None
    if grad is None:
        totals = exchange.total_of_others(saved.stats, ctx.settings.peers)
        if totals is None:
            return _Gradients()
        grad, wanted = torch.zeros_like(input), ops.Wanted(input=needs_input)
    if ctx.settings.on_kernels and totals is None and not torch.is_grad_enabled():
        grads = _on_kernels(ctx, grad, input, saved, count, wanted)
    else:
        grads = _on_reference(ctx, grad, input, saved, count, totals)
    results = [
        each.to(dtype) if is_wanted and each is not None else None
        for each, is_wanted, dtype in zip(grads, wanted, ctx.dtypes, strict=False)
    ]
    return _Gradients(*results)


def _on_kernels(
    ctx: _Context, grad: Tensor, input: Tensor, saved: ops.Saved, count: Tensor, wanted: ops.Wanted
) -> _Gradients:
    if ctx.strides and grad.stride() != input.stride():  # Once, and not in both phases.
        grad = grad.new_empty_strided(grad.shape, ctx.strides).copy_(grad)
    first = ops.Wanted(weight=True, bias=True, slopes=wanted.slopes, sums=True)
    own = ops.backward(grad, saved, first, frozen=False, strides=ctx.strides)
    rows = exchange.gather(own.sums, ctx.settings.peers)
    if len(rows) > MOST_RANKS_IN_KERNEL:
        rows = exchange.add_rows(rows)
    ranks = ops.RankSums(rows.view(-1, *own.sums.shape), count)
    altered = ctx.settings.epilogue.activation is not None or saved.transform.mask is not None
    second = ops.Wanted(input=wanted.input, residual=wanted.residual and altered)
    grads = ops.backward(grad, saved, second, frozen=False, ranks=ranks, strides=ctx.strides)
    grad_residual = grads.residual if altered else grad
    return _Gradients(grads.input, own.weight, own.bias, grad_residual, own.slopes)


def _on_reference(
    ctx: _Context,
    grad: Tensor,
    input: Tensor,
    saved: ops.Saved,
    count: Tensor,
    totals: Tensor | None,
) -> _Gradients:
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
    return _Gradients(only_where(grad_input, mask), sums[1], sums[0], g, grad_slopes)


@torch.no_grad()
def _open_gates(ctx: _Context, grad: Tensor, saved: ops.Saved) -> Tensor:
    """The workspace's bits. Under a ReLU, the gradient of ones is those bits."""
    gate = ops.Saved(None, saved.stats, saved.workspace, ops.Transform(None, None, 1.0, _RELU))
    ones, wanted = torch.ones_like(grad), ops.Wanted(residual=True)
    return ops.backward(ones, gate, wanted, frozen=True, strides=ctx.strides).residual == 1
