"""What a block knows of the tensors that are alive, and how it would rebuild them."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .._core.torch_private import version_of
from .kept import Form, Geometry, Kept, Recipe
from .policy import Burden, Candidate
from .recipes import Call
from .saved import Watch


class Offer(NamedTuple):
    """A call that gave a tensor which autograd has yet to save. It keeps its operands alive."""

    call: Call
    operands: Sequence["Operand | Tensor"]
    form: Form  # Of the result.
    joins: bool
    depth: int


class Known:
    """One storage's values, until they are next written. It keeps neither them nor Kept alive."""

    offer: Offer | None = None
    is_overwritten = False
    _kept: weakref.ref[Kept] | None = None

    def __init__(self, tensor: Tensor) -> None:
        self.watch, self.dtype = Watch(tensor), tensor.dtype
        self.size = tensor.untyped_storage().nbytes()

    def describes(self, tensor: Tensor) -> bool:
        return version_of(tensor) == self.watch.version and not self.watch.changed()

    @property
    def kept(self) -> Kept | None:
        return None if self._kept is None else self._kept()

    @kept.setter
    def kept(self, kept: Kept | None) -> None:
        self._kept = None if kept is None else weakref.ref(kept)


class Operand(Candidate):
    """A view of known values."""

    def __init__(self, known: Known, tensor: Tensor, *, is_copy: bool = False) -> None:
        self.key = self.known = known
        self.size, self.geometry, self.is_copy = known.size, Geometry.of(tensor), is_copy
        self.tensor: Tensor | None = tensor.detach()  # None if the call has written over it.

    def burden(self) -> Burden | None:
        if (kept := self.known.kept) is None:
            return None
        return kept.burden if isinstance(kept.source, Recipe) or not kept.source.changed() else None

    def operands(self) -> Sequence["Operand"] | None:
        offer = self.known.offer
        return None if offer is None else [each for each in offer.operands if type(each) is Operand]

    def joins(self) -> bool:
        return self.known.offer is not None and self.known.offer.joins

    def can_be_stored(self) -> bool:
        known = self.known
        return self.tensor is not None and not (known.is_overwritten or known.watch.changed())
