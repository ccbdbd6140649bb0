"""Tensors held for backward by our hooks, which must redo autograd's check for in-place changes."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.carriers import is_carrier, plain
from .._core.torch_private import version_of

_PLAIN = Tensor, torch.nn.Parameter
Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def is_plain(tensor: Any) -> bool:
    """Whether `tensor` is no more than a strided view of its storage."""
    return (
        (type(tensor) in _PLAIN or is_carrier(type(tensor)))
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_neg())
        and torch_private.has_storage(tensor)
    )


def _modified(tensor: Tensor, shape: Any, expected: int) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: [{tensor.type()} {list(shape)}] is at version {version_of(tensor)}; expected "
        f"version {expected} instead. Hint: enable anomaly detection to find the operation that "
        "failed to compute its gradient, with torch.autograd.set_detect_anomaly(True)."
    )


class Watch:
    """Sees in-place changes to a tensor without keeping its memory alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.version = tensor.shape, version_of(tensor)
        # An alias shares the version counter, and keeps it when its data is replaced.
        self.alias = plain(tensor).detach()
        self.alias.data = self.alias.new_empty(0)

    def changed(self) -> bool:
        return version_of(self.alias) != self.version

    def error(self) -> RuntimeError:
        return _modified(self.alias, self.shape, self.version)


class Saved(abc.ABC):
    """A tensor that one autograd node saved, and that others may borrow before that node runs."""

    @abc.abstractmethod
    def changed(self) -> bool:
        """Whether the original has been changed in place since it was saved."""

    @abc.abstractmethod
    def borrow(self) -> Tensor:
        """The tensor, for anyone but the node that saved it."""

    def unpack(self) -> Tensor:
        return self.borrow()


class Stored(Saved):
    """Kept as autograd would keep it."""

    def __init__(self, tensor: Tensor) -> None:
        # A node's own output would refer back to the node. A parameter cannot, and sharding
        # wrappers swap its data between forward and backward.
        self.tensor = tensor if isinstance(tensor, torch.nn.Parameter) else plain(tensor).detach()
        self.version = version_of(tensor)

    def changed(self) -> bool:
        return version_of(self.tensor) != self.version

    def borrow(self) -> Tensor:
        tensor = self.tensor
        if self.changed():
            raise _modified(tensor, () if tensor.is_nested else tensor.shape, self.version)
        return tensor


class Delegated(Saved):
    """Handed to the hooks that were in force outside ours. Autograd checks nothing under hooks."""

    def __init__(self, tensor: Tensor, hooks: Hooks) -> None:
        pack, self.load = hooks
        self.packed = pack(tensor)
        self.loaded: Tensor | None = None
        self.watch = Watch(tensor) if is_plain(tensor) else None

    def changed(self) -> bool:
        return self.watch is not None and self.watch.changed()

    def borrow(self) -> Tensor:
        # Held until its node takes it: some hooks unpack only once.
        self.loaded = tensor = self.unpack()
        return tensor

    def unpack(self) -> Tensor:
        tensor, self.loaded = self.loaded, None
        return self.load(self.packed) if tensor is None else tensor
