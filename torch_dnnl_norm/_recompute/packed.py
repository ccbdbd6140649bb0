"""Finds out how little of a saved tensor backward reads, and packs that much. Eager mode only."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor

from .._core import watcher
from .._core.stock_operators import aten
from .._core.stock_operators.aten import Read
from . import compact
from .operators import Facts

Unpack = Callable[[], Tensor]


def what_backward_reads(saving: watcher.Saving[Facts]) -> Read | None:
    """None if it reads the tensor's values."""
    facts = saving.facts
    if facts is None or not facts.saves_little:
        return None
    is_frozen = not saving.argument("training") and not saving.differentiates("weight")
    saved = aten.RESULT if saving.place is None else facts.arguments[saving.place]
    return aten.backward_reads(facts.overload, saved, is_frozen)


def as_bits(tensor: Tensor, read: Read | None = None) -> Unpack | None:
    """For a dense mask of zeros and ones, or for a tensor of which only the sign is `read`."""
    view = watcher.View(tensor)
    if view.dtype not in compact.BIT_DTYPES:
        return None
    bits = watcher.call_unwatched(_pack, tensor, read)
    return partial(
        watcher.call_unwatched, compact.unpack_bits, bits, view.shape, view.strides, view.dtype
    )


def _pack(tensor: Tensor, read: Read | None) -> Tensor:
    if read is Read.NOT_BLOCKED:
        return compact.pack_positive(tensor)
    return compact.pack_bits(tensor > 0 if read is Read.POSITIVE else tensor)


def as_places(indices: Tensor, saving: watcher.Saving[Facts]) -> Unpack | None:
    """For the indices of a max pooling."""
    assert saving.facts is not None
    axes = 3 if "3d" in aten.name_of(saving.facts.overload) else 2
    geometry = map(saving.argument, ("kernel_size", "stride", "padding", "dilation"))
    if (input := saving.argument("self")) is None:
        return None
    if (window := compact.pool_window(input, axes, *geometry)) is None:
        return None
    places = watcher.call_unwatched(compact.pack_pool_indices, indices, window)
    return partial(watcher.call_unwatched, compact.unpack_pool_indices, places, window)
