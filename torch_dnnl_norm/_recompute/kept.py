"""The values of one storage as backward will need them: stored, or as the call that gives them."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import torch_private
from .policy import Burden
from .recipes import Call
from .saved import Saved, Stored


class Geometry(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


class Form(NamedTuple):
    geometry: Geometry
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(Geometry.of(tensor), tensor.dtype, tensor.device)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or torch_private.is_dense(tensor)


def fills_its_storage(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and is_dense(tensor)


class Reader:
    """One view of kept values, for an autograd node or for a recipe."""

    def __init__(self, kept: "Kept", geometry: Geometry) -> None:
        self.kept, self.geometry = kept, geometry
        kept.readers += 1

    def __del__(self) -> None:
        self.kept.readers -= 1

    def read(self) -> Tensor:
        return self.kept.values().as_strided(*self.geometry)


class Recipe(NamedTuple):
    call: Call
    operands: Sequence[Reader | Tensor]  # Small copies are here themselves.

    def borrow(self) -> Tensor:
        with torch.no_grad():
            return self.call(
                [each.read() if isinstance(each, Reader) else each for each in self.operands]
            )


class Kept:
    def __init__(self) -> None:
        self.readers = 0
        self.slots: list[weakref.ref[Any]] = []  # Autograd's, that hold a Reader.
        self.aliases: list[weakref.ref[Saved]] = []  # Ours, of the program's storage.
        self.is_operand = self.is_saved = False  # By a recipe, and by autograd.
        # For each running backward pass and stream: the values, and how many have yet to read them.
        self._shared: dict[Any, tuple[Tensor, int]] = {}

    def take(self, source: Saved | Recipe, form: Form, burden: Burden | None = None) -> None:
        """`source` gives a tensor of that `form`, unless a hook changes it."""
        self.source, self.form, self.burden = source, form, burden or Burden()

    def values(self) -> Tensor:
        """Rebuilds once for all readers, of which a loop over slices can make thousands."""
        if isinstance(self.source, Stored):
            return self.source.borrow().detach()
        task = torch_private.current_backward_pass()
        if task == -1 or (self.readers == 1 and not self._shared):
            return self._load()
        device = self.form.device
        key = task, torch.cuda.current_stream(device) if device.type == "cuda" else None
        values, waiting = self._shared.pop(key, (None, self.readers))
        if values is None:
            values = self._load()
            # Some readers may have no part in this pass.
            forget = weakref.WeakMethod(self._forget)
            torch_private.after_backward(lambda: (method := forget()) and method(key))
        if waiting > 1:
            self._shared[key] = values, waiting - 1
        return values

    def _forget(self, key: Any) -> None:
        self._shared.pop(key, None)

    def _load(self) -> Tensor:
        values = self.source.borrow().detach()
        if Form.of(values) == self.form:
            return values
        (shape, strides, _), dtype, device = self.form
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(values)
