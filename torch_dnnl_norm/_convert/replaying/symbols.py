"""What stands for values while a replay is recorded, and the names that they get in its source."""

import dataclasses
import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from types import MethodType

from torch import nn

from ..running.purity import SCALARS
from ..running.values import Value

VARIABLE_NAME = re.compile(r"(?<![.\w])_v\d+\b")
_CONSTANT_NAME = re.compile(r"(?<![.\w])_k\d+\b")


class Unrecordable(Exception):
    """Says why a block cannot be replayed."""


class BranchesOnInput(Unrecordable):
    """Which way the code goes depends on a Variable."""


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """Something that only a real call knows: a tensor, or what was computed from one."""

    name: str
    is_tensor: bool = False  # If False, it may still be one.
    is_list: bool = False  # The script has made it with `list`.


@dataclasses.dataclass(frozen=True, eq=False)
class MethodOfVariable:
    """One of torch's tensor methods, which has been looked up and not yet called."""

    receiver: Variable
    name: str


def is_literal(value: object) -> bool:
    """Whether it is made of numbers, strings and the like, and so holds no tensor or code."""
    if type(value) is slice:
        return is_literal((value.start, value.stop, value.step))
    if isinstance(value, tuple | list) and type(value) in (tuple, list):
        return all(map(is_literal, value))
    return type(value) in SCALARS


def is_data(value: object) -> bool:
    """As `is_literal`, but it may hold Variables."""
    if type(value) is slice:
        return is_data((value.start, value.stop, value.step))
    if isinstance(value, tuple | list) and type(value) in (tuple, list):
        return all(map(is_data, value))
    return type(value) is Variable or type(value) in SCALARS


class Symbols:
    """The names that the check and the steps of one replay share."""

    def __init__(self) -> None:
        self._constants: dict[str, object] = {}
        self._constant_names: dict[int, str] = {}
        # The modules and lists that the check fetches, by id. Holding each keeps its id unique.
        self._fetched: dict[int, tuple[str, object]] = {}
        self._variables = 0

    def new_name(self) -> str:
        self._variables += 1
        return f"_v{self._variables}"

    def constant(self, value: object) -> str:
        """A name for `value`, which the replay will keep alive."""
        name = self._constant_names.setdefault(id(value), f"_k{len(self._constants)}")
        self._constants[name] = value
        return name

    def constants_in(self, source: str) -> dict[str, object]:
        return {name: self._constants[name] for name in _CONSTANT_NAME.findall(source)}

    def note_fetched(self, value: object, name: str) -> None:
        self._fetched[id(value)] = name, value

    def fetched_as(self, value: object) -> str | None:
        return self._fetched[id(value)][0] if id(value) in self._fetched else None

    def source(self, value: object) -> str:
        """An expression for `value`."""
        if type(value) is Variable:
            return value.name
        if (name := self.fetched_as(value)) is not None:
            return name
        if type(value) is list:
            return f"[{', '.join(map(self.source, value))}]"
        if type(value) is tuple and not is_constant(value):
            return f"({''.join(f'{self.source(item)}, ' for item in value)})"
        if type(value) is dict:
            return f"{{{', '.join(f'{k!r}: {self.source(v)}' for k, v in value.items())}}}"
        if type(value) is slice:
            return f"slice({self.arguments([value.start, value.stop, value.step], {})})"
        if isinstance(value, nn.Module | MethodType | MethodOfVariable | Value | Iterator):
            raise Unrecordable(f"it passes on a {type(value).__name__}")
        return self.constant(value)

    def arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
        """What stands between the parentheses of a call."""
        if not all(name.isidentifier() and not keyword.iskeyword(name) for name in kwargs):
            raise Unrecordable("a keyword argument has no proper name")
        named = (f"{name}={self.source(value)}" for name, value in kwargs.items())
        return ", ".join([*map(self.source, args), *named])


def is_constant(value: object) -> bool:
    """Whether it is a literal that nobody can change."""
    return all(map(is_constant, value)) if type(value) is tuple else type(value) in SCALARS
