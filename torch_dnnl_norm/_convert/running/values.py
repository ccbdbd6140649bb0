"""The stand-ins that derived code passes around in place of tensors and methods."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn


class Value:
    """A new tensor that only derived code has seen. It has none yet while its norm waits."""

    tensor: Any = None
    shared = False  # More than one variable may hold this Value.
    exposed = False  # The tensor itself has been handed out.
    input_of: nn.Module | None = None  # The frozen norm whose forward it was passed to.

    def __call__(self) -> "Value":
        """Lets `Run.prepare` return a Value, since derived code calls whatever that returns."""
        return self

    # For a debugger that looks at a frame of derived code from outside, as after an error.

    def __repr__(self) -> str:
        return "<a norm's output, not yet computed>" if self.tensor is None else repr(self.tensor)

    def __getattr__(self, name: str) -> Any:
        if self.tensor is None or name.startswith("__"):
            raise AttributeError(f"{self!r} has no attribute {name!r}")
        self.exposed = True
        return getattr(self.tensor, name)


def fresh(tensor: Tensor) -> Value:
    value = Value()
    value.tensor = tensor
    return value


def passed_on(result: object, shared: bool, exposed: bool) -> object:
    """The Value with which derived code goes on, for what a replay has made."""
    if type(result) is not Tensor:
        return result
    value = fresh(result)
    value.shared, value.exposed = shared, exposed
    return value


def is_owned(x: object) -> bool:
    """Whether nothing else can ever see `x`."""
    return type(x) is Value and not (x.shared or x.exposed)


class TensorMethod(NamedTuple):
    """A method that has been looked up on a tensor or a Value, and not yet called."""

    receiver: Any
    name: str


class ClassMethod(NamedTuple):
    """A bound method that super() has found, or that an entry stands in for.

    Dynamo cannot take a real bound method of either kind apart.
    """

    receiver: object
    function: Callable[..., Any]


class OtherMethod(NamedTuple):
    """A method of anything but a module. It is called as written, and never looked at.

    For many such methods, Dynamo cannot even tell the type.
    """

    bound: Any
    name: str
