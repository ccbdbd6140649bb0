"""The values of one storage as backward will get them: stored, or as the call that gives them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._core import torch_private, watcher
from .policy import Burden
from .slots import Delegated

Call: TypeAlias = Callable[[Sequence[Tensor]], Tensor]


class Reader:
    """One view of kept values, for an autograd node or for a recipe."""

    def __init__(self, kept: Kept, view: watcher.View) -> None:
        self.kept, self.view = kept, view
        kept.readers += 1

    def __del__(self) -> None:
        self.kept.readers -= 1

    def __call__(self) -> Tensor:
        return self.kept.read(self.view)


class Recipe(NamedTuple):
    call: Call
    operands: Sequence[Reader]

    def load(self) -> Tensor:
        return self.call([read() for read in self.operands])


class Kept:
    """Values that something in the autograd graph depends on. It lives as long as that does."""

    def __init__(self, values: watcher.Values, view: watcher.View) -> None:
        self.values, self.view = values, view
        self.source: Recipe | Delegated | None = None  # None if the storage itself is kept.
        self.burden = Burden()
        self.readers, self.is_copied = 0, False
        self.dependents: weakref.WeakSet[Kept] = weakref.WeakSet()  # Their recipes read these.
        self._hold: watcher.Hold | None = None
        # For each running backward pass and stream: the values, and how many have yet to read them.
        self._shared: dict[object, tuple[Tensor, int]] = {}

    @property
    def is_rebuilt(self) -> bool:
        return isinstance(self.source, Recipe)

    @property
    def can_do_without_storage(self) -> bool:
        return self.is_rebuilt or self.is_copied

    @property
    def can_be_read(self) -> bool:
        if self.is_rebuilt or self._hold is not None or self.values.is_current:
            return True
        return self.source is not None and self.values.was_freed_intact  # The hooks have a copy.

    def rebuild_by(self, call: Call, operands: Sequence[Reader], burden: Burden) -> None:
        self.source, self.burden = Recipe(call, operands), burden
        for operand in operands:
            operand.kept.dependents.add(self)
            operand.kept.protect()

    def protect(self) -> None:
        """From now on, a write to the storage is preceded by a copy for our readers."""
        if not self.is_rebuilt and self._hold is None:
            # What outer hooks were given is theirs to keep or to move elsewhere.
            self._hold = watcher.Hold(self.values, strong=self.source is None, private=True)

    def copy_now(self) -> None:
        assert self._hold is not None
        self._hold.copy_now()
        self.is_copied = True

    def secure(self) -> None:
        """Makes our readers independent of a storage that the program could write to unseen.

        That takes either a copy of it, or storing what would have been rebuilt from it.
        """
        if self._hold is None or self.source is not None or not self.values.is_reachable:
            return
        dependents = list(self.dependents)
        freed = sum(each.values.size for each in dependents if not each.values.is_current)
        if freed >= self.values.size:
            self.copy_now()
            return
        for each in dependents:
            each._store_after_all()

    def _store_after_all(self) -> None:
        assert isinstance(self.source, Recipe)
        for operand in self.source.operands:
            operand.kept.dependents.discard(self)
        if self.values.is_current:
            self.source = None
            self.protect()
        else:
            result = self.source.load()
            self.source = Recipe(lambda _: result, ())

    def read(self, view: watcher.View) -> Tensor:
        held = None if self._hold is None else self._hold.read(view)
        return view.on(self._load_once()) if held is None else held

    def _load_once(self) -> Tensor:
        """Rebuilds once for all readers, of which a loop over slices can make thousands."""
        task = torch_private.current_backward_pass()
        if task == -1 or (self.readers == 1 and not self._shared):
            return self._load()
        device = self.view.device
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

    def _forget(self, key: object) -> None:
        self._shared.pop(key, None)

    def _load(self) -> Tensor:
        assert self.source is not None
        return self.view.laid_out(self.source.load())
