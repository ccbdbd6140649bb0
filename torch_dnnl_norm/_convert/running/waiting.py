"""The rules for everything but calls. They run the waiting norm before any code could tell."""

from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..._core.activations import DEFAULT_SLOPE, Activation
from ..._core.stock_operators.calls import METADATA
from .callees import TENSOR_METHODS
from .executors import Args, Executor
from .norms import WRITTEN_OUT, Kind
from .pending import Norm
from .purity import SCALARS, is_plain_attribute, is_plain_container, place_of_method
from .values import ClassMethod, OtherMethod, TensorMethod, Value, fresh, is_owned

_NUMBERS = (int, float)

# The causes for a norm to run without an activation. A callee, or the name of an attribute or an
# operator, can be a cause too.
IS_READ_AGAIN, UNFIT_RESIDUAL, OTHER_CODE = "is read again", "unfit residual", "other code"
OTHER_USE = "other use"


class Waiting:
    """Keeps the one norm that may wait. Derived code calls its public methods."""

    waiting: Value | None = None
    # The Norm whose result `waiting` stands for. Nothing reads it while no norm waits.
    norm: Norm = None  # type: ignore[assignment]

    def __init__(self, executor: Executor) -> None:
        self.executor = executor

    def flush(self, cause: object = OTHER_CODE) -> None:
        """Runs the waiting norm, if there is one, without an activation."""
        if self.waiting is not None:
            self._finish(None, DEFAULT_SLOPE, cause)

    def _start(self, kind: Kind, layer: nn.Module | None, x: Any, rest: Args) -> Value | None:
        if self.waiting is not None:
            self.flush(layer)  # Norms run in the program's order.
        owns = False
        if type(x) is Value:
            owns, x.exposed, x = not (x.shared or x.exposed), True, x.tensor
        if (norm := self.executor.start(kind, layer, x, owns, rest)) is None:
            return None
        self.norm = norm
        self.waiting = value = Value()
        if not kind.waits:
            self.flush(None)
        return value

    def _finish(self, activation: Activation | None, slope: float | Tensor, cause: object) -> None:
        value, norm = self.waiting, self.norm
        assert value is not None
        # Forget it first, so that an error does not run it again.
        self.waiting = self.norm = None  # type: ignore[assignment]
        value.tensor = self.executor.finish(norm, activation, slope, cause)

    def share(self, x: Any) -> Any:
        """For a variable that is read again later."""
        if type(x) is Value:
            x.shared = True
        return x

    def is_shared(self, x: Any) -> bool:
        return type(x) is Value and x.shared

    def take_back(self, x: Any, was_shared: bool, _: object) -> None:
        """Undoes `share` after a call whose result was dropped, such as ``x.relu_()``."""
        if type(x) is Value:
            x.shared = was_shared

    def real(self, x: Any, cause: object = OTHER_USE) -> Any:
        """The object that the program would have had. If that is the norm's output, it runs."""
        if type(x) is not Value:
            return x
        if x is self.waiting:
            self.flush(cause)
        x.exposed = True
        return x.tensor

    def result(self, x: Any) -> Any:
        """As `real`, for what a converted method returns to other code."""
        return self.real(x, None)

    def real_items(self, items: Args, cause: object = OTHER_USE) -> tuple[Any, ...]:
        return tuple([self.real(item, cause) for item in items])

    def real_values(self, items: dict[str, Any], cause: object = OTHER_USE) -> dict[str, Any]:
        return {name: self.real(item, cause) for name, item in items.items()}

    def final(self, x: Any) -> Any:
        """As `real`, and no norm waits afterwards."""
        x = self.real(x)
        self.flush()
        return x

    def operand(self, x: Any, cause: object = OTHER_USE) -> Any:
        """As `real`, for an object that is about to be read. The norm runs if that could tell."""
        x = self.real(x, cause)
        if self.waiting is not None and not self._is_inert(x):
            self.flush()
        return x

    def later_operand(self, waited: Value | None, x: Any) -> Any:
        """For a second operand. The first was checked only against the norm that `waited` then."""
        return self.operand(x) if self.waiting is waited else self.final(x)

    def container(self, x: Any) -> Any:
        """For an object that is indexed, unpacked, or tested for truth."""
        if self.waiting is None or not is_plain_container(type(x)):
            return self.operand(x)
        return x

    def iterable(self, x: Any) -> Any:
        if is_plain_container(type(x)):
            return x
        self.flush(x := self.real(x))
        return self.executor.iterate(x, self.flush)

    def _is_inert(self, x: Any) -> bool:
        """Whether reading `x` runs none of the program's code, and sees nothing of the norm's."""
        kind = type(x)
        if kind in self.executor.tensors:
            return not self.norm.changes(x)
        if kind is tuple or kind is list:
            return all(self._is_inert(item) for item in x)
        if kind is slice:
            return self._is_inert((x.start, x.stop, x.step))
        return kind in SCALARS or kind is type

    def owner(self, x: Any, name: str) -> Any:
        """The object from which to read the attribute `name`."""
        if isinstance(x, ModuleType):  # Dynamo gives a wrong `type` for some of torch's modules.
            return x
        if type(x) is Value:
            if name not in METADATA:
                return self.real(x, name)
            return self.norm.input if x is self.waiting else x.tensor
        if self.waiting is not None and not is_plain_attribute(type(x), name):
            self.flush()
        return x

    def method(self, x: Any, name: str) -> Any:
        """``x.name``, for a call."""
        executor = self.executor
        if isinstance(x, ModuleType):
            return executor.attribute(x, name)
        if isinstance(x, nn.Module):
            found = executor.plain_members(x, (name,))
            if found is not None and isinstance(found[0], nn.Module):
                return found[0]
            return self._member(self.owner(x, name), name)
        if name in TENSOR_METHODS and (type(x) is Value or type(x) in executor.tensors):
            return TensorMethod(x, name)
        return OtherMethod(executor.attribute(self.owner(x, name), name), name)

    def _member(self, module: nn.Module, name: str) -> Any:
        """``module.name``. An entry is unwrapped, since to Dynamo it is only a partial."""
        found = self.executor.attribute(module, name)
        if not isinstance(found, partial) or self.executor.describe(found.func).role != "entry":
            return found
        is_own = len(args := found.args) == 1 and args[0] is module
        return ClassMethod(module, found.func) if is_own else found

    def other_method(self, bound: Any, name: str) -> OtherMethod:
        return OtherMethod(bound, name)

    def inherited(self, after: type, x: Any, name: str) -> Any:
        """``super(after, x).name``, for a call."""
        x = self.real(x)
        if (place := place_of_method(type(x), name, after)) is not None:
            return ClassMethod(x, getattr(type(x).__mro__[place], name))
        self.flush()
        return self.executor.inherited(after, x, name)

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        if self.waiting is not None and self.executor.patch_within("Add") is None:
            total = self._combine("Add", left, right, in_place)
            total = self._add_to_norm(left, right, in_place) if total is None else total
            if total is not None:
                return total
        if not in_place:
            return self.arithmetic("Add", left, right)
        was_owned = is_owned(left)
        left, right = self.operand(left, "Add"), self.operand(right, "Add")
        if type(left) not in SCALARS:
            self.flush()
        return self._operate("AddInPlace", left, right, was_owned or type(left) in _NUMBERS)

    def arithmetic(self, name: str, left: Any, right: Any) -> Any:
        if (total := self._combine(name, left, right, False)) is not None:
            return total
        left, right = self.operand(left, name), self.operand(right, name)
        is_plain = type(left) in self.executor.tensors or type(left) in _NUMBERS
        return self._operate(name, left, right, is_plain)

    def _operate(self, name: str, left: Any, right: Any, is_new: bool) -> Any:
        """Applies an operator. `is_new` says whether, given `left`, the result is a new tensor."""
        executor = self.executor
        is_new = is_new and (type(right) in executor.tensors or type(right) in _NUMBERS)
        if executor.patch_within(name.removesuffix("InPlace")) is not None:
            self.flush()
            is_new = False
        result = executor.operate(name, left, right)
        return fresh(result) if is_new and type(result) in executor.tensors else result

    def _combine(self, name: str, left: Any, right: Any, in_place: bool) -> Value | None:
        """The result, if a norm can take in this arithmetic with a value for each channel."""
        if comes_first := not self._may_combine(left):
            if in_place or name in ("Sub", "Div") or not self._may_combine(right):
                return None
            left, right = right, left
        if right is self.waiting is not None or self.executor.patch_within(name) is not None:
            return None
        operand = right.tensor if type(right) is Value else right
        value: Any = self.waiting
        if left is not value:
            rest = name, operand
            value = None if in_place else self._start(WRITTEN_OUT, left.input_of, left, rest)
        elif (value.shared and not in_place) or not self.norm.combine(name, operand):
            value = None
        if value is not None:
            self.norm.lay_out(self.real(right), comes_first, in_place)
        return value

    def _may_combine(self, x: Any) -> bool:
        return type(x) is Value and (x is self.waiting or x.input_of is not None)

    def _add_to_norm(self, left: Any, right: Any, in_place: bool) -> Value | None:
        """The sum, if one term is the waiting norm and it can take the other as its residual."""
        value = self.waiting
        if value is None or (left is value) == (right is value):
            return None
        comes_first = right is value
        other = left if comes_first else right
        owns, is_zero = is_owned(other), type(other) is int and other == 0
        # Once fused, the norm's own output never exists, and `other += norm` never writes to
        # `other`. So nothing else may be able to see either.
        loses_output = value.shared and (comes_first or not in_place)
        if loses_output or (comes_first and in_place and not (owns or is_zero)):
            self.flush(IS_READ_AGAIN)
            return None
        if is_zero:
            return value
        if self.norm.add(other := self.real(other), owns, comes_first):
            self.norm.lay_out(other, comes_first, in_place)
            return value
        self.flush(UNFIT_RESIDUAL)
        return None
