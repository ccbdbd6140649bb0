"""What a block knows of the values that it watches, and how it would rebuild them."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from .._core import watcher
from .kept import Call, Kept
from .policy import Burden, Candidate


class Operand(NamedTuple):
    known: Known
    view: watcher.View


class Offer(NamedTuple):
    """A call that would give some values again. It does not keep its operands' memory alive."""

    call: Call
    operands: Sequence[Operand] = ()
    joins: bool = False
    length: int = 1  # Of the longest chain of offers that ends in this one.
    tiny_copies: Sequence[watcher.Hold] = ()


class Known(Candidate):
    """One storage's values, until they are next written. It keeps neither them nor Kept alive."""

    offer: Offer | None = None
    is_copy = False  # Of an operand that is not being watched. The program cannot reach it.
    _kept: weakref.ref[Kept] | None = None

    def __init__(self, values: watcher.Values, view: watcher.View) -> None:
        self.key = self.values = values
        self.size, self.view = values.size, view

    @property
    def kept(self) -> Kept | None:
        kept = None if self._kept is None else self._kept()
        return kept if kept is not None and kept.can_be_read else None

    def keep(self) -> Kept:
        """The caller must store the result, or give it a source."""
        kept = Kept(self.values, self.view)
        self._kept, self.offer = weakref.ref(kept), None
        return kept

    def burden(self) -> Burden | None:
        return None if (kept := self.kept) is None else kept.burden

    def operands(self) -> Sequence[Known] | None:
        return None if self.offer is None else [each.known for each in self.offer.operands]

    def joins(self) -> bool:
        return self.offer is not None and self.offer.joins

    def can_be_stored(self) -> bool:
        return self.values.is_current


class Grace:
    """Keeps small operands alive for the next few offers and saves, even if the program drops them.

    Storing such an operand in place of its result pays, as with the input of an upsampling. But
    autograd may save the result only a few operators later, or never.
    """

    _EVENTS = 6
    # An operand must be so many times smaller than its result. What only this keeps alive must be
    # so many times smaller, all together, than the largest recent tensor.
    _SMALLER = 2

    def __init__(self) -> None:
        self._sizes: deque[int] = deque(maxlen=self._EVENTS)
        self._holds: deque[Sequence[watcher.Hold]] = deque(maxlen=self._EVENTS)

    @classmethod
    def is_deserved(cls, operand_size: int, result_size: int) -> bool:
        return operand_size * cls._SMALLER <= result_size

    def add(self, size: int, holds: Sequence[watcher.Hold]) -> None:
        """Counts an offer or a save of a tensor of that `size`. Its own `holds` are always kept."""
        self._sizes.append(size)
        self._holds.append(holds)
        if not holds:
            return
        room = max(self._sizes) // self._SMALLER
        counted: set[watcher.Values] = set()
        for index in reversed(range(len(self._holds))):
            dropped = {h.values for h in self._holds[index] if not h.values.is_reachable} - counted
            counted |= dropped
            room -= sum(values.size for values in dropped)
            if room < 0 and dropped and self._holds[index] is not holds:
                self._holds[index] = ()
