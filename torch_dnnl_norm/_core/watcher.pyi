from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

_Facts = TypeVar("_Facts")
_Result = TypeVar("_Result")

IS_BUILT: bool  # False where Python's headers were missing. Nothing is watched then.
HAS_TRIPWIRES: bool  # Whether this torch tells us when a pointer that can write is taken.

class View:
    """All that there is to a plain tensor, but for its memory."""

    shape: list[int]
    strides: list[int]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    span: int  # The bytes from its first element to the end of its last.
    def __init__(self, tensor: Tensor) -> None: ...
    def fills(self, storage_bytes: int) -> bool: ...
    def blank(self) -> Tensor:
        """Such a tensor in new memory, with arbitrary values."""
    def on(self, tensor: Tensor) -> Tensor:
        """Such a tensor on the storage of `tensor`."""
    def laid_out(self, tensor: Tensor) -> Tensor:
        """The values of `tensor`, in this dtype and layout."""

class Version:
    """A tensor's version counter, without its memory."""

    expected: int
    current: int
    has_changed: bool
    def __init__(self, tensor: Tensor) -> None: ...
    def share_with(self, tensor: Tensor) -> None: ...

class Values:
    """The contents of one storage, until they are next written. It keeps nothing alive."""

    size: int
    is_current: bool  # The storage is alive, and still holds them.
    was_freed_intact: bool  # The storage is gone, and held them to the last.
    is_reachable: bool  # Something other than a Hold keeps the storage alive.

class Hold:
    """Our reference to the storage of some Values.

    A weak hold keeps nothing alive until the storage is about to be written. A private hold then
    takes a copy. Any other sees the write, as autograd's nodes do.
    """

    values: Values
    def __init__(self, values: Values, strong: bool, private: bool = False) -> None: ...
    def read(self, view: View) -> Tensor | None:
        """None if the storage is gone. A weak private hold gives only its copy."""
    def set_strong(self, strong: bool) -> None: ...
    def copy_now(self) -> None: ...

class Offered(Generic[_Facts]):
    """A cheap call whose large result autograd has yet to save."""

    facts: _Facts
    result: Values
    recorded: Callable[[Sequence[Tensor]], Tensor] | None  # None for a random mask.
    operands: list[tuple[Values | None, View]]  # Without Values if they were not being watched.
    def argument(self, name: str) -> Any:
        """A View for a tensor, a list of ints, a bool, or None for anything else."""

class Copies:
    """Copies operands that are not being watched. Equal ones share a copy while that lives."""

    def of(self, call: Offered[Any], operand: int) -> tuple[Hold, View]: ...

class Saving(Generic[_Facts]):
    """A tensor that autograd is saving."""

    facts: _Facts | None  # Of the operator that saves it.
    place: int | None  # Among the operator's arguments. None if the operator made it.
    values: Values | None  # None unless it is being watched.
    def argument(self, name: str) -> Any: ...
    def differentiates(self, name: str) -> bool:
        """Whether that argument requires a gradient."""
    def hold(self, strong: bool) -> Hold: ...
    def pack_with(self, hook: Callable[[Tensor], _Result]) -> _Result: ...
    def as_autograd_keeps_it(self) -> Tensor: ...

class Watcher(Generic[_Facts]):
    """Watches this thread's operators until it is stopped."""

    def __init__(
        self,
        ledger: Callable[[Tensor], object],
        unpack: Callable[[Any], Tensor],
        describe: Callable[[str, str], _Facts],
        smallest: int,
    ) -> None: ...
    def saving(self, tensor: Tensor) -> Saving[_Facts]: ...
    def stop(self) -> None: ...

def is_watching() -> bool: ...
def call_as_ours(function: Callable[..., _Result], *arguments: object) -> _Result:
    """What `function` saves takes part in a block, as if one of our operators saved it."""

def call_unwatched(function: Callable[..., _Result], *arguments: object) -> _Result:
    """The operators that `function` calls only run their kernels. No mode or block sees them."""
