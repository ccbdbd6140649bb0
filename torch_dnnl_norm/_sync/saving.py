"""Autograd's contract, for our one node in Python. The C++ nodes' Keeper does the same."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import torch_private
from .._norm import ops
from .._norm.observer import are_hooks_exact

_Optional: TypeAlias = Tensor | None


def save(ctx: Any, saved: ops.Saved, count: Tensor) -> None:
    weight, bias, _, epilogue, mask, _ = saved.transform
    residual, slopes = epilogue.tensors()
    copies: list[_Optional] = [None] * 3
    if epilogue.activation is not None and saved.workspace is None:
        # Its argument must be rebuilt as it was, whatever happens to the parameters.
        copies = [t if t is None else t.clone() for t in (weight, bias, slopes)]
    else:
        bias = residual = None
    ctx.bias = None
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
        ctx.bias = bias  # Only for its graph.
    # A hook that compresses what it gets would ruin these.
    exact = [saved.stats, saved.workspace, mask, count, *copies]
    ctx.hidden, shown = (exact, []) if are_hooks_exact() is False else ([], exact)
    ctx.save_for_backward(saved.input, weight, residual, slopes, *shown)


def load(ctx: Any) -> tuple[ops.Saved, Tensor]:
    input, weight, residual, slopes, *exact = list(ctx.saved_tensors) + ctx.hidden
    if ctx.hidden and not torch_private.keeps_graph():
        ctx.hidden = []
    stats, workspace, mask, count, *copies = exact
    # A hook may have cast these.
    input, residual = (t if t is None else t.to(ctx.dtypes[0]) for t in (input, residual))
    weight, bias, slopes = map(_reattached, copies, (weight, ctx.bias, slopes))
    transform = ctx.settings.transform(weight, bias, residual, slopes, mask)
    return ops.Saved(input, stats, workspace, transform), count


def _reattached(copy: _Optional, original: _Optional) -> _Optional:
    """The values of `copy`, if there is one, with the derivative of `original`."""
    if copy is None:
        return original
    if original is None or not torch.is_grad_enabled():
        return copy
    return copy + (original - original.detach())


def with_tangents(
    backward: Callable[[_Optional], Sequence[_Optional]], grad: _Optional
) -> Sequence[_Optional]:
    """Backward is linear, so a forward-mode tangent goes through it as a gradient does."""
    if not torch_private.in_forward_mode_ad():
        return backward(grad)
    primal, tangent = (None, None) if grad is None else forward_ad.unpack_dual(grad)
    return [
        value if value is None or change is None else forward_ad.make_dual(value, change)
        for value, change in zip(backward(primal), backward(tangent), strict=True)
    ]
