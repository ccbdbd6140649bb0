"""Keeps the one norm that may wait, and runs it before any code could tell that it had not."""

import operator
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, ClassVar

from torch import Tensor, nn

from ..._core.activations import DEFAULT_SLOPE, Activation
from ..deriving import METADATA
from .callees import TENSOR_METHODS
from .purity import (
    SCALARS,
    TENSORS,
    is_plain_attribute,
    is_plain_container,
    place_of_inherited,
)
from .values import InheritedMethod, Norm, OtherMethod, TensorMethod, Value, fresh, is_owned

OPERATORS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
}
_NUMBERS = (int, float)
_PLAIN_OPERANDS = (*TENSORS, *_NUMBERS)

# Why a norm ran without an activation, where the cause is not a callee.
IS_READ_AGAIN, UNFIT_RESIDUAL, OTHER_CODE = "is read again", "unfit residual", "other code"

# Is told of each norm: its layer, its activation, whether it has a residual, and the cause above.
Listener = Callable[[nn.Module | None, Activation | None, bool, object], None]


class Waiting:
    """The helpers for everything but calls. `deriving.expressions` says what each promises."""

    listener: ClassVar[Listener | None] = None

    waiting: Value | None = None
    norm: Any = None  # The Norm whose result `waiting` stands for.

    def flush(self, cause: object = OTHER_CODE) -> None:
        if self.waiting is not None:
            self._finish(None, DEFAULT_SLOPE, cause)

    def _wait(self, norm: Norm) -> Value:
        self.waiting, self.norm = Value(), norm
        return self.waiting

    def _finish(self, activation: Activation | None, slope: float, cause: object) -> None:
        value, norm = self.waiting, self.norm
        assert value is not None
        self.waiting = self.norm = None  # First, so that an error does not run it again.
        value.tensor = norm.run(activation, slope)
        if Waiting.listener is not None:
            Waiting.listener(norm.layer, activation, norm.residual is not None, cause)

    def share(self, x: Any) -> Any:
        if type(x) is Value:
            x.shared = True
        return x

    def is_shared(self, x: Any) -> bool:
        return type(x) is Value and x.shared

    def take_back(self, x: Any, was_shared: bool, _: object) -> None:
        if type(x) is Value:
            x.shared = was_shared

    def real(self, x: Any, cause: object = None) -> Any:
        if type(x) is not Value:
            return x
        if x is self.waiting:
            self.flush(cause)
        x.exposed = True
        return x.tensor

    def real_items(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple([self.real(item) for item in items])

    def real_values(self, items: dict[str, Any]) -> dict[str, Any]:
        return {name: self.real(item) for name, item in items.items()}

    def final(self, x: Any) -> Any:
        x = self.real(x)
        self.flush()
        return x

    def operand(self, x: Any, cause: object = None) -> Any:
        x = self.real(x, cause)
        if self.waiting is not None and not self._is_inert(x):
            self.flush()
        return x

    def later_operand(self, waited: Value | None, x: Any) -> Any:
        return self.operand(x) if self.waiting is waited else self.final(x)

    def container(self, x: Any) -> Any:
        """For an object that is indexed, unpacked, or tested for truth."""
        if self.waiting is None or not is_plain_container(type(x)):
            return self.operand(x)
        return x

    def iterable(self, x: Any) -> Any:
        return x if is_plain_container(type(x)) else self._flushing(self.final(x))

    def _flushing(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            self.flush()

    def _is_inert(self, x: Any) -> bool:
        """Whether reading `x` runs none of the program's code, and sees nothing of the norm's."""
        kind = type(x)
        if kind in TENSORS:
            return not self.norm.changes(x)
        if kind is tuple or kind is list:
            return all(self._is_inert(item) for item in x)
        return kind in SCALARS or kind is type

    def before_reading(self, owner: Any, name: str) -> None:
        if self.waiting is not None and not is_plain_attribute(type(owner), name):
            self.flush()

    def owner(self, x: Any, name: str) -> Any:
        """The object from which to read the attribute `name`."""
        if isinstance(x, ModuleType):  # First: Dynamo gets the exact type of some of torch's wrong.
            return x
        if type(x) is Value:
            if name not in METADATA:
                return self.real(x)
            return self.norm.input if x is self.waiting else x.tensor
        if self.waiting is not None and not is_plain_attribute(type(x), name):
            self.flush()
        return x

    def method(self, x: Any, name: str) -> Any:
        if isinstance(x, ModuleType):
            return getattr(x, name)
        if name in TENSOR_METHODS and (type(x) is Value or type(x) in TENSORS):
            return TensorMethod(x, name)
        x = self.owner(x, name)
        bound = getattr(x, name)
        return bound if isinstance(x, nn.Module) else OtherMethod(bound, name)

    def other_method(self, bound: Any, name: str) -> OtherMethod:
        return OtherMethod(bound, name)

    def inherited(self, after: type, x: Any, name: str) -> Any:
        """``super(after, x).name``, for a call."""
        x = self.real(x)
        if (place := place_of_inherited(type(x), after, name)) is not None:
            return InheritedMethod(x, getattr(type(x).__mro__[place], name))
        self.flush()
        return getattr(super(after, x), name)

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        if (total := self._add_to_norm(left, right, in_place)) is not None:
            return total
        if not in_place:
            return self.arithmetic("Add", left, right)
        was_owned = is_owned(left)
        left, right = self.operand(left), self.operand(right)
        if type(left) not in SCALARS:
            self.flush()
        is_new = (was_owned or type(left) in _NUMBERS) and type(right) in _PLAIN_OPERANDS
        left += right
        return fresh(left) if is_new and type(left) is Tensor else left

    def arithmetic(self, name: str, left: Any, right: Any) -> Any:
        left, right = self.operand(left), self.operand(right)
        result = OPERATORS[name](left, right)
        is_new = type(left) in _PLAIN_OPERANDS and type(right) in _PLAIN_OPERANDS
        return fresh(result) if is_new and type(result) is Tensor else result

    def _add_to_norm(self, left: Any, right: Any, in_place: bool) -> Value | None:
        """The sum, if one term is the waiting norm and it can take the other as its residual."""
        value = self.waiting
        if value is None or (left is value) == (right is value):
            return None
        comes_first = right is value
        other = left if comes_first else right
        owns, is_zero = is_owned(other), type(other) is int and other == 0
        # The norm's own output will never exist, and a write to `other` will never be made.
        loses_output = value.shared and (comes_first or not in_place)
        if loses_output or (comes_first and in_place and not (owns or is_zero)):
            self.flush(IS_READ_AGAIN)
            return None
        if is_zero or self.norm.add(self.real(other), owns, comes_first):
            return value
        self.flush(UNFIT_RESIDUAL)
        return None
