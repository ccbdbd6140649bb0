"""Autograd's contract for a node in Python. csrc/ops/batch_norm/autograd.cpp keeps the same one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import torch_private
from . import ops
from .arguments import Epilogue
from .observer import are_hooks_exact

_Optional: TypeAlias = Tensor | None


def save(ctx: Any, saved: ops.Saved, count: _Optional = None) -> None:
    weight, bias, eps, (residual, activation, slope), mask = saved.transform
    ctx.constants, ctx.bias = (eps, activation, slope), None
    copies: list[_Optional] = [None, None]
    if activation is not None and saved.workspace is None:
        # Its argument must be rebuilt as it was, whatever happens to the parameters.
        copies = [t if t is None else t.clone() for t in (weight, bias)]
    else:
        bias = residual = None
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
        ctx.bias = bias
    # A hook that compresses what it gets would ruin these.
    exact = [saved.stats, saved.workspace, mask, count, *copies]
    ctx.hidden, shown = (exact, []) if are_hooks_exact() is False else ([], exact)
    ctx.save_for_backward(saved.input, weight, residual, *shown)


def load(ctx: Any, dtype: torch.dtype) -> tuple[ops.Saved, Tensor]:
    """What `save` was given. A hook may have cast the full-size tensors from `dtype`."""
    input, weight, residual, *exact = list(ctx.saved_tensors) + ctx.hidden
    if ctx.hidden and not torch_private.keeps_graph():
        ctx.hidden = []
    stats, workspace, mask, count, weight_copy, bias_copy = exact
    input, residual = (t if t is None else t.to(dtype) for t in (input, residual))
    if weight_copy is not None:
        weight = _reattached(weight_copy, weight)
    eps, activation, slope = ctx.constants
    epilogue = Epilogue(residual, activation, slope)
    transform = ops.Transform(weight, _reattached(bias_copy, ctx.bias), eps, epilogue, mask)
    return ops.Saved(input, stats, workspace, transform), count


def _reattached(copy: Tensor, original: _Optional) -> Tensor:
    """The values of `copy`, with the derivative of `original`."""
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
