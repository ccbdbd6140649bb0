"""Stores the tensors of SyncBatchNorm's node. csrc/ops/norm/keeping.h chooses them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import torch_private
from .._norm import ops
from .._norm.hooks import are_hooks_exact

_Optional: TypeAlias = Tensor | None


class Tensors(NamedTuple):
    """What the node's backward reads."""

    input: Tensor
    residual: _Optional
    weight: _Optional
    bias: _Optional
    slopes: _Optional
    stats: Tensor
    workspace: _Optional
    mask: _Optional
    values_per_channel: Tensor


class Context(Protocol):
    """The part of autograd's `ctx` that is used here."""

    saved_tensors: tuple[_Optional, ...]
    hidden: dict[str, _Optional]

    def save_for_backward(self, *tensors: _Optional) -> None: ...


_FULL_SIZE = "input", "residual"


def save(
    ctx: Context, tensors: Tensors, keeping: ops.Keeping, watched: Sequence[_Optional]
) -> None:
    """Backward never reads `watched`, but raises if one has changed in place, as stock's does."""
    kept: dict[str, _Optional] = dict(zip(Tensors._fields, tensors, strict=True))
    if not keeping.residual:
        kept["residual"] = None
    if not keeping.copies:
        kept["bias"] = None
    ctx.hidden = {}
    if are_hooks_exact() is False:  # A hook that compresses what it gets would ruin the rest.
        shown = _FULL_SIZE if keeping.copies else (*_FULL_SIZE, "weight")
        ctx.hidden = {name: each for name, each in kept.items() if name not in shown}
    ctx.save_for_backward(*[kept[name] for name in kept if name not in ctx.hidden], *watched)


def load(ctx: Context, dtype: torch.dtype | None) -> Tensors:
    """A hook may have cast the full-size tensors from `dtype`."""
    names = [name for name in Tensors._fields if name not in ctx.hidden]
    kept = {**dict(zip(names, ctx.saved_tensors, strict=False)), **ctx.hidden}
    if ctx.hidden and not torch_private.keeps_graph():
        ctx.hidden = dict.fromkeys(ctx.hidden)
    for name in _FULL_SIZE:
        if (tensor := kept[name]) is not None:
            kept[name] = tensor.to(dtype)
    return Tensors(**kept)  # type: ignore[arg-type]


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
