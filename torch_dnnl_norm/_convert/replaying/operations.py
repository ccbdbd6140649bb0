"""Python's own operations, during a recording.

On what is known, each gives its result at once. On a Variable, it becomes a step of the script.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import GeneratorType, MethodDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..running.purity import place_of_method
from .check import MISSING, Check
from .script import Script
from .symbols import (
    BranchesOnInput,
    MethodOfVariable,
    Symbols,
    Unrecordable,
    Variable,
    is_data,
    is_literal,
)

_MOST_STEPS = 20_000  # Loops are unrolled. A network of 200 layers takes a few thousand steps.
_SEQUENCES = (tuple, list, range)
GROWING = ("append", "extend")
# A recording makes these only over what it has checked.
_ITERATORS: tuple[type, ...] = (
    enumerate,
    zip,
    reversed,
    type(reversed([])),
    type(reversed(range(0))),
    GeneratorType,
)
# Most of a tensor's methods that are written in Python take a hook or run one, but these do not.
_PLAIN_PYTHON_METHODS = ("split", "unflatten", "norm")


@contextlib.contextmanager
def raising_is_unrecordable() -> Iterator[None]:
    """For what the program itself does. Its derived code will then raise the same error."""
    try:
        yield
    except Exception as error:
        raise Unrecordable(f"it raises {error!r}") from error


class Operations:
    # While every path through a function is tried: the way to go at each branch on a Variable.
    path: Iterator[bool] | None = None

    def __init__(self) -> None:
        self.symbols = Symbols()
        self.check, self.script = Check(self.symbols), Script(self.symbols)
        self._steps_left = _MOST_STEPS

    def count_step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise Unrecordable("it is too long")

    @contextlib.contextmanager
    def on_a_draft(self) -> Iterator[Script]:
        """Within this, steps go to a draft, and not yet to the script."""
        script, self.script = self.script, self.script.draft()
        try:
            yield self.script
        finally:
            self.script.postponed, self.script = None, script

    def attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is Variable:
            return self._attribute_of_variable(owner, name)
        if isinstance(owner, ModuleType):
            return self.check.in_namespace(vars(owner), name)
        if isinstance(owner, nn.Module):
            if (found := self.check.attribute(owner, name)) is not MISSING:
                return found
        elif isinstance(owner, type) and place_of_method(owner, name) is not None:
            return self.check.result_of(getattr, owner, name)
        elif type(owner) is list and name in GROWING and not self.symbols.fetched_as(owner):
            return getattr(owner, name)  # Only the recording has this list.
        elif type(owner) not in _SEQUENCES and self.symbols.fetched_as(owner):
            return self.check.field(owner, name)
        raise Unrecordable(f"it reads {name} of a {type(owner).__name__}")

    def _attribute_of_variable(self, owner: Variable, name: str) -> Variable | MethodOfVariable:
        if owner.is_list and name in GROWING:
            return MethodOfVariable(owner, name)
        if (
            type(getattr(Tensor, name, None)) is MethodDescriptorType
            or name in _PLAIN_PYTHON_METHODS
        ):
            self.check.result_of(getattr, Tensor, name)
            return MethodOfVariable(owner, name)
        return self.script.assign(f"{owner.name}.{name}")

    def items(self, container: Any) -> Iterable[Any]:
        """What a loop over `container` gets. A list may grow while the loop runs."""
        if isinstance(container, nn.Module):
            self.check.note_children(container)
            return list(container)  # type: ignore[call-overload]
        if type(container) not in (*_SEQUENCES, *_ITERATORS):
            raise Unrecordable(f"it iterates over a {type(container).__name__}")
        return container

    def item(self, container: Any, index: Any) -> Any:
        if isinstance(container, nn.Module) and type(index) in (int, str):
            self.check.note_children(container)
        elif not (type(container) in _SEQUENCES and is_literal(index)):
            return self.compute("{}[{}]", container, index)
        with raising_is_unrecordable():
            return container[index]

    def truth(self, value: Any) -> bool:
        if isinstance(value, nn.Module):
            return self.check.truth(value)
        if type(value) is Variable:
            if self.path is None:
                raise BranchesOnInput("it branches on its input")
            return next(self.path)
        if not (type(value) in (*_SEQUENCES, dict) or is_literal(value)):
            raise Unrecordable(f"it branches on a {type(value).__name__}")
        return bool(value)

    def is_same(self, left: Any, right: Any) -> bool:
        for constant, other in (left, right), (right, left):
            is_known = type(other) is not Variable or other.is_tensor
            if is_known and (constant is None or type(constant) is bool):
                return left is right
        raise Unrecordable("it compares the identities of two objects")

    def compute(self, template: str, *operands: Any) -> Any:
        """The value of the expression `template`, which has a ``{}`` for each operand."""
        if is_literal(operands):
            names = {f"operand{index}": operand for index, operand in enumerate(operands)}
            with raising_is_unrecordable():
                return eval(template.format(*names), self.symbols.constants_in(template), names)
        if not is_data(operands):
            raise Unrecordable("it computes with something other than tensors and numbers")
        return self.script.assign(template.format(*map(self.symbols.source, operands)))

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """As `compute`, for a function that only computes, such as `min`."""
        places = ", ".join(["{}"] * len(operands))
        return self.compute(f"{self.symbols.constant(function)}({places})", *operands)
