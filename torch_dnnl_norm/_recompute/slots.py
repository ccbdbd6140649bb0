"""What an autograd node holds in place of a tensor that it saved through our hooks.

Autograd does not check for in-place changes under hooks, so the slots do that.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .._core import watcher
from .._core.torch_private import never_compiled_alone


class Hooks(NamedTuple):
    """The program's own saved-tensor hooks, which were in force when the block began."""

    pack: Callable[[Tensor], object]
    unpack: Callable[[object], Tensor]


class Slot(abc.ABC):
    kept: object = None  # While it lives, other tensors can be rebuilt from its values for nothing.

    @abc.abstractmethod
    def unpack(self) -> Tensor: ...


@never_compiled_alone
def unpack(slot: Slot) -> Tensor:
    return slot.unpack()


def _modified(tensor: Tensor, version: watcher.Version) -> RuntimeError:
    shape = [] if tensor.is_nested else list(tensor.shape)
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{tensor.type()} {shape}] is at version {version.current}; expected "
        f"version {version.expected} instead. Hint: enable anomaly detection to find the operation "
        "that failed to compute its gradient, with torch.autograd.set_detect_anomaly(True)."
    )


class Stored(Slot):
    """A tensor that is not being watched, such as a parameter, kept as autograd would keep it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, watcher.Version(tensor)

    def unpack(self) -> Tensor:
        if self.version.has_changed:
            raise _modified(self.tensor, self.version)
        return self.tensor


class Watched(Slot):
    """A tensor that is being watched. It is stored until it is given a substitute."""

    def __init__(self, tensor: Tensor, hold: watcher.Hold) -> None:
        self.view, self.version, self.hold = watcher.View(tensor), watcher.Version(tensor), hold
        self._substitute: Callable[[], Tensor] | None = None

    def let_go_for(self, substitute: Callable[[], Tensor]) -> None:
        self._substitute = substitute
        self.hold.set_strong(False)

    def unpack(self) -> Tensor:
        if self.version.has_changed:
            raise _modified(self.view.blank(), self.version)
        # While the original lives, the node reads that, and sees any write to it as stock's does.
        if (tensor := self.hold.read(self.view)) is None:
            assert self._substitute is not None
            tensor = self._substitute()
        self.version.share_with(tensor)
        return tensor


class Substituted(Slot):
    """A tensor that outer hooks are spared. Under hooks, stock checks for no change either."""

    def __init__(self, substitute: Callable[[], Tensor]) -> None:
        self._substitute = substitute

    def unpack(self) -> Tensor:
        return self._substitute()


class Delegated(Slot):
    """A tensor that was handed on to outer hooks."""

    def __init__(self, packed: object, hooks: Hooks) -> None:
        self._packed, self._hooks = packed, hooks
        self._loaded: Tensor | None = None

    def load(self) -> Tensor:
        """For a rebuild. It is held until its node takes it, since some hooks unpack only once."""
        self._loaded = tensor = self.unpack()
        return tensor

    def unpack(self) -> Tensor:
        tensor, self._loaded = self._loaded, None
        return self._hooks.unpack(self._packed) if tensor is None else tensor


class Shared(Slot):
    """Ties the life of `kept` to a node, without `kept` and its source referring to each other."""

    def __init__(self, slot: Slot, kept: object) -> None:
        self._slot, self.kept = slot, kept

    def unpack(self) -> Tensor:
        return self._slot.unpack()
