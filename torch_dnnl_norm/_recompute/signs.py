"""Saved tensors of which one node reads only the sign, as ReLU's backward does of its output.

Bits would do for that node, but the next layer often saves the same tensor in full. So the tensor
stays as it is until either that happens, or the program drops it.
"""

import weakref
from typing import NamedTuple

from .._core.stock_operators.aten import Read
from . import packed
from .kept import Reader
from .offers import Known
from .slots import Watched

_RECENT = 8  # Older ones wait for the block's end, so that a save takes a bounded time.


class _Sign(NamedTuple):
    slot: weakref.ref[Watched]
    known: Known
    read: Read


class Signs:
    def __init__(self) -> None:
        self._waiting: list[_Sign] = []

    def add(self, slot: Watched, known: Known, read: Read) -> None:
        self._waiting.append(_Sign(weakref.ref(slot), known, read))

    def settle_recent(self) -> None:
        if self._waiting:
            recent = self._waiting[-_RECENT:]
            self._waiting[-_RECENT:] = [sign for sign in recent if not _settle(sign)]

    def settle_all(self) -> None:
        """What the program can still reach stays stored."""
        while self._waiting:
            _settle(self._waiting.pop())


def _settle(sign: _Sign) -> bool:
    """Returns False if it is too early to tell whether anything else will save the tensor."""
    slot, values = sign.slot(), sign.known.values
    if slot is None or not values.is_current:
        return True
    if (kept := sign.known.kept) is not None:
        slot.kept = kept
        if kept.can_do_without_storage:
            slot.let_go_for(Reader(kept, slot.view))
        return True
    if values.is_reachable:
        return False
    tensor = slot.hold.read(slot.view)
    if tensor is not None and (unpack := packed.as_bits(tensor, sign.read)) is not None:
        slot.let_go_for(unpack)
    return True
