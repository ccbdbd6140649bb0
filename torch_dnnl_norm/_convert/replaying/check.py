"""Reads the model for a recording, and writes the function that tests what was read."""

import builtins
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

from ..._core.library import plain_members
from ..._core.torch_private import CHILDREN
from ..._overlay import Method, has_foreign
from ..._statistics.guarding import Guard
from ..running import untouched
from ..running.callees import Reliance, describe, patch_within, reliances
from ..running.derivation import Derivation, ReplayCheck
from ..running.purity import (
    LISTING_METHODS,
    TENSORS,
    has_stock_listing,
    is_plain_attribute,
    is_plain_container,
    only_runs_forward,
)
from ..running.values import Value
from ..running.waiting import Waiting
from .script import define
from .symbols import Symbols, Unrecordable, Variable, is_constant

_Names = TypeVar("_Names", bound=tuple[object, ...])
MISSING = object()
_CODE = (FunctionType, BuiltinFunctionType, ModuleType, type)


@dataclasses.dataclass
class _ModuleFacts:
    """All that is known of one module. Two calls of C++ test it, and fetch the members."""

    name: str
    # The modules of one class share these attributes of it, and only the first tests them.
    of_class: dict[str, object]
    is_first_of_class: bool
    absent: dict[str, None] = dataclasses.field(default_factory=dict)  # From its `__dict__`.
    members: dict[str, str] = dataclasses.field(default_factory=dict)  # Each one's variable.
    has_no_hooks: bool = False


class Check:
    """Each method answers a question about the model, and adds a test that the answer holds."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._lines: dict[str | int, str | _ModuleFacts] = {}  # In order, and each only once.
        self._globals: dict[tuple[int, str], Reliance] = {}
        self._classes: dict[type, dict[str, object]] = {}
        self._answers: dict[tuple[int, str], Any] = {}

    def arguments(self, run: Waiting, args: Sequence[object]) -> list[Any]:
        """What stands for the call's arguments. A Value becomes one that holds a Variable."""
        names = [self._symbols.new_name() for _ in args]
        self._add(f"[{', '.join(names)}] = args")
        self._require(f"(run.waiting is None) is {run.waiting is None}")
        if run.waiting is not None:
            if run.norm.carriers or sum(each is run.waiting for each in args) > 1:
                raise Unrecordable("it is given an unusual norm")
            self._require("not run.norm.carriers")
        return [self._argument(run, value, name) for value, name in zip(args, names, strict=True)]

    def _argument(self, run: Waiting, value: object, name: str) -> Any:
        if type(value) is not Value:
            return self._fetched(value, name)
        if value.input_of is not None or not (value is run.waiting or type(value.tensor) is Tensor):
            raise Unrecordable("it is given an unusual tensor")
        constant = self._symbols.constant
        self._require(f"type({name}) is {constant(Value)} and {name}.input_of is None")
        self._require(f"{name}.shared is {value.shared} and {name}.exposed is {value.exposed}")
        self._require(f"type({name}.tensor) is {constant(type(value.tensor))}")
        stand_in = Value()
        stand_in.tensor = Variable(name)
        stand_in.shared, stand_in.exposed = value.shared, value.exposed
        return stand_in

    def _fetched(self, value: Any, name: str) -> Any:
        """Tests that the variable `name` is just like `value`. Returns what stands for that."""
        symbols = self._symbols
        if _may_be_kept(value):
            self._require(f"{name} is {symbols.constant(value)}")
            return value
        if (earlier := symbols.fetched_as(value)) is not None:
            self._require(f"{name} is {earlier}")
            return value
        self._require(f"type({name}) is {symbols.constant(type(value))}")
        if type(value) in TENSORS:  # A subclass may run any code.
            return Variable(name, is_tensor=True)
        if isinstance(value, nn.Module):
            symbols.note_fetched(value, name)
            is_first = type(value) not in self._classes
            of_class = self._classes.setdefault(type(value), {})
            self._lines[id(value)] = _ModuleFacts(name, of_class, is_first)
            return value
        if type(value) not in (list, tuple):
            if isinstance(value, Tensor | Collection) or callable(value):
                raise Unrecordable(f"it reads a {type(value).__name__}")
            symbols.note_fetched(value, name)
            return value
        items = type(value)(self._items(value, name))
        symbols.note_fetched(items, name)
        return items

    def _items(self, items: Sequence[object], source: str) -> list[Any]:
        names = [self._symbols.new_name() for _ in items]
        self._add(f"[{', '.join(names)}] = {source}")
        return list(map(self._fetched, items, names))

    def _add(self, line: str) -> None:
        self._lines[line] = line

    def _require(self, condition: str) -> None:
        self._add(f"if not ({condition}): return None")

    def _facts(self, module: nn.Module) -> _ModuleFacts:
        facts = self._lines[id(module)]
        assert isinstance(facts, _ModuleFacts)
        return facts

    def result_of(self, function: Callable[..., Any], *args: object) -> Any:
        """For a function that only looks, and returns something that may be kept."""
        symbols, result = self._symbols, function(*args)
        call = f"{symbols.constant(function)}({', '.join(map(symbols.source, args))})"
        self._require(f"{call} is {symbols.constant(result)}")
        return result

    def field(self, holder: object, name: str) -> Any:
        """A number or the like that is stored in an object, as in Hugging Face's configurations."""
        value = getattr(holder, "__dict__", {}).get(name, MISSING)
        if not is_constant(value) or self.result_of(getattr, holder, name) is not value:
            raise Unrecordable(f"it reads {name} of a {type(holder).__name__}")
        return value

    # Code.

    def is_unpatched(self, known_function: object) -> bool:
        if patch_within(known_function) is not None:
            return False
        for space, name, stock in reliances(known_function):
            if type(space) is dict:
                self._globals[id(space), name] = Reliance(space, name, stock)
            else:  # It is a class's, which C++ cannot read as a dictionary.
                constant = self._symbols.constant
                self._require(f"{constant(space)}.get({name!r}) is {constant(stock)}")
        return True

    def note_function(self, function: FunctionType) -> None:
        """Its code and defaults can be replaced, as when a notebook reloads a file."""
        if set(function.__code__.co_freevars) - {"__class__"} or function.__kwdefaults__:
            raise Unrecordable(f"{function.__qualname__} has a closure or keyword-only defaults")
        if not all(map(_may_be_kept, function.__defaults__ or ())):
            raise Unrecordable(f"{function.__qualname__} has a mutable default")
        constant = self._symbols.constant
        self._require(f"{constant(function)}.__code__ is {constant(function.__code__)}")
        if function.__defaults__:
            self._require(f"{constant(function)}.__defaults__ is {constant(function.__defaults__)}")

    def global_name(self, space: dict[str, Any], name: str) -> Any:
        if name not in space:
            self._require(f"{name!r} not in {self._symbols.constant(space)}")
            space = vars(builtins)
        return self.in_namespace(space, name)

    def in_namespace(self, space: dict[str, Any], name: str) -> Any:
        if not _may_be_kept(value := space.get(name, MISSING)):
            raise Unrecordable(f"it reads the global {name}")
        self._globals[id(space), name] = Reliance(space, name, value)
        return value

    # Modules.

    def attribute(self, module: nn.Module, name: str) -> Any:
        """``getattr(module, name, MISSING)``, where that runs none of the program's code."""
        if (key := (id(module), name)) not in self._answers:
            self._answers[key] = self._attribute(module, name)
        return self._answers[key]

    def _attribute(self, module: nn.Module, name: str) -> Any:
        facts, cls = self._facts(module), type(module)
        if (found := plain_members(module, (name,))) is not None:
            facts.members[name] = self._symbols.new_name()
            return self._fetched(found[0], facts.members[name])
        if not is_plain_attribute(cls, name):
            raise Unrecordable(f"{name} is computed")
        if (inherited := inspect.getattr_static(cls, name, MISSING)) is MISSING:
            if self.result_of(hasattr, module, name):
                raise Unrecordable(f"{name} cannot be fetched")
            return MISSING
        facts.of_class |= {name: inherited, "__getattribute__": object.__getattribute__}
        if name not in vars(module):
            facts.absent[name] = None
        elif _has_entry(module, name):
            self._require(f"(own := {facts.name}.__dict__)[{name!r}] is own.hidden[{name!r}]")
        else:
            raise Unrecordable(f"{name} has been set on the module")
        if type(inherited) is FunctionType:
            return MethodType(inherited, module)
        inherited = inherited.__func__ if type(inherited) is staticmethod else inherited
        if not _may_be_kept(inherited):
            raise Unrecordable(f"{name} is a mutable attribute of the class")
        return inherited

    def derivation(self, module: nn.Module) -> Derivation | None:
        facts, found = self._facts(module), Derivation.of(module)
        if found is None:
            facts.absent[Derivation.key] = None
        else:
            name = facts.members.setdefault(Derivation.key, self._symbols.new_name())
            entries = self._symbols.constant(found.entries)
            self._require(f"{name}.entries == {entries} and {name}.recompute is {found.recompute}")
        return found

    def only_runs_forward(self, module: nn.Module) -> bool:
        """True for a frozen layer too, but not for a guarded one."""
        if not untouched.is_as_expected(module, untouched.STOCK_CALL):
            self._facts(module).absent[Guard.key] = None
            return Guard.of(module) is None and self.result_of(only_runs_forward, module)
        facts = self._facts(module)
        facts.of_class |= dict(untouched.STOCK_CALL.of_class)
        facts.absent |= dict.fromkeys(untouched.STOCK_CALL.absent)
        facts.has_no_hooks = True
        return True

    def truth(self, module: nn.Module) -> bool:
        if not self.result_of(is_plain_container, type(module)):
            raise Unrecordable("a module has a truth of its own")
        if hasattr(module, "__len__"):
            self.note_children(module)
        return bool(module)

    def note_children(self, module: nn.Module) -> None:
        """Which children it has, and in what order. Each is fetched, so it may then be used."""
        if (key := (id(module), CHILDREN)) not in self._answers:
            facts, cls = self._facts(module), type(module)
            if not (hasattr(cls, "__len__") and is_plain_container(cls) and has_stock_listing(cls)):
                raise Unrecordable(f"{cls.__name__} is no plain container")
            facts.of_class |= {name: getattr(cls, name) for name in LISTING_METHODS}
            children, table = getattr(module, CHILDREN), f"{facts.name}.{CHILDREN}"
            self._require(f"(*{table},) == {self._symbols.constant(tuple(children))}")
            self._answers[key] = self._items(list(children.values()), f"{table}.values()")

    # The result.

    def compile(self, wanted: Sequence[str]) -> ReplayCheck:
        """The function returns the variables that are `wanted`."""
        constant = self._symbols.constant
        as_expected = constant(untouched.is_as_expected)
        everywhere = untouched.Expectation((), (), (), functions=tuple(self._globals.values()))
        lines = [f"if not {as_expected}(args[0], {constant(everywhere)}): return None"]
        for line in self._lines.values():
            lines += [line] if isinstance(line, str) else self._lines_for(line, as_expected)
        lines.append(f"return ({''.join(f'{name}, ' for name in wanted)})")
        # A fetch that raises means that the model has changed.
        handler = "except (AttributeError, KeyError, TypeError, ValueError): return None"
        return define(self._symbols, "check", ["run", "args"], lines, handler)

    def _lines_for(self, facts: _ModuleFacts, as_expected: str) -> list[str]:
        constant = self._symbols.constant
        hooks = untouched.STOCK_CALL.empty if facts.has_no_hooks else ()
        expected = _shared(untouched.Expectation((), (*facts.absent,), hooks, ()))
        if facts.is_first_of_class:
            expected = expected._replace(of_class=tuple(facts.of_class.items()))
        lines = [f"if not {as_expected}({facts.name}, {constant(expected)}): return None"]
        if facts.members:
            fetch = (
                f"{constant(plain_members)}({facts.name}, {constant(_shared((*facts.members,)))})"
            )
            lines.append(f"[{', '.join(facts.members.values())}] = {fetch}")
        return lines


@functools.lru_cache(maxsize=1024, typed=True)
def _shared(names: _Names) -> _Names:
    """The first tuple that was equal to `names`.

    The layers between two checks push everything out of the processor's caches. So a check is as
    slow as the objects that it touches are many.
    """
    return names


def _has_entry(module: nn.Module, name: str) -> bool:
    found = vars(module)[name]
    if type(found) is not Method or has_foreign(module, name):
        return False
    return describe(found.func).role == "entry"


def _may_be_kept(value: object) -> bool:
    """Whether a replay may test for this very object, which keeps it alive."""
    if type(value) is FunctionType and value.__closure__:
        return str(value.__globals__.get("__name__")).startswith("torch.")
    return is_constant(value) or isinstance(value, _CODE)
