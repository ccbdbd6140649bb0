"""A module's settings, and how copies and pickles keep them. See NOTE [Overlays]."""

import abc
import copyreg
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._core import torch_private
from .._core.copying import deep_copy
from .attributes import Attributes
from .methods import Method, relayed

_Setting = TypeVar("_Setting", bound="Setting")

# Modules whose pickles must not name this package. When a portable module is pickled, it first adds
# itself and all its submodules.
IN_PORTABLE_PICKLES: weakref.WeakSet[Any] = weakref.WeakSet()


class Reduced(NamedTuple):
    """How pickle makes a module: ``make(*arguments)`` is empty, and then gets `state`."""

    make: Callable[..., Any]
    arguments: tuple[Any, ...]
    state: Any = None


class Setting(abc.ABC):
    """An immutable value, of which a module has at most one of each kind."""

    key: ClassVar[str]  # The hidden attribute of the module that holds the setting.
    portable = False  # Whether the module's pickles must load without this package.

    @classmethod
    @torch_private.never_compiled_alone
    def of(cls: type[_Setting], module: nn.Module) -> _Setting | None:
        """The module's setting of this kind."""
        if is_dynamo_compiling():  # Dynamo reads a `__dict__` by listing it, which omits settings.
            return getattr(module, cls.key, None)
        return module.__dict__.get(cls.key)

    @abc.abstractmethod
    def attributes(self, module: nn.Module) -> dict[str, Any]:
        """The attributes that this setting gives `module`. Each function becomes a Method."""

    @abc.abstractmethod
    def stored(self, module: nn.Module, reduced: Reduced) -> Reduced:
        """`reduced`, changed so that the loaded module has this setting."""

    def stored_portably(self, module: nn.Module, reduced: Reduced) -> Reduced:
        """As `stored`, as far as that can be done without naming this package."""
        return reduced

    def loaded(self, module: nn.Module) -> None:  # noqa: B027
        """Called once pickle has filled `module`."""


def settings_of(module: nn.Module) -> list[Setting]:
    hidden = getattr(vars(module), "hidden", {})
    # Sorting by key puts a conversion first. Its `stored` replaces `make`, and the others wrap it.
    return [hidden[name] for name in sorted(hidden) if isinstance(hidden[name], Setting)]


def change_setting(module: nn.Module, kind: type[Setting], setting: Setting | None) -> None:
    """Replaces the module's setting of this kind. None removes it."""
    if setting is not None or kind.of(module) is not None:
        others = [each for each in settings_of(module) if each.key != kind.key]
        _apply(module, others if setting is None else [*others, setting])


def copy_settings(module: nn.Module, duplicate: nn.Module) -> None:
    _apply(duplicate, settings_of(module))


def _apply(module: nn.Module, settings: list[Setting]) -> None:
    """Gives `module` exactly these settings. Attributes that the program has set on it stay."""
    attributes = vars(module)
    if not settings:
        if isinstance(attributes, Attributes):
            object.__setattr__(module, "__dict__", attributes.copy())
        return
    wanted: dict[str, Any] = dict(_COPYING)
    for setting in settings:
        wanted |= {setting.key: setting} | setting.attributes(module)
    if not isinstance(attributes, Attributes):
        object.__setattr__(module, "__dict__", attributes := Attributes(module))
    for name in filter(attributes.hides, attributes.hidden):
        del attributes[name]
    before, attributes.hidden = attributes.hidden, {}
    for name, value in wanted.items():
        if callable(value):  # Reuse the Method: a tool may have saved it, to restore it later.
            is_same = getattr(before.get(name), "func", None) is value
            value = before[name] if is_same else Method(value, attributes.owner, name)
        attributes.hidden[name] = value
        attributes.setdefault(name, value)


def has_foreign(module: nn.Module, name: str) -> bool:
    """Whether the program has given `module` a method `name` of its own."""
    if name not in vars(module):
        return False
    found = vars(module)[name]
    if type(found) is MethodType and found.__self__ is module:  # A tool may have rebound ours.
        function: Any = found.__func__
        return not hasattr(function, "__code__") or relayed(function) is function
    return not (type(found) is Method and found.name == name and found.__self__ is module)


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    settings = settings_of(module)
    usual: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    reduced, rest = Reduced(*usual[:3]), usual[3:]
    if any(setting.portable for setting in settings):
        IN_PORTABLE_PICKLES.update(module.modules())
    if module not in IN_PORTABLE_PICKLES:
        for setting in settings:
            reduced = setting.stored(module, reduced)
        return *reduced, *rest
    for setting in settings:
        reduced = setting.stored_portably(module, reduced)
    if protocol < 2 or reduced.make is not copyreg.__newobj__:  # type: ignore[attr-defined]
        return object.__new__, reduced.arguments[:1], reduced.state, *rest

    # For a function of this name, pickle writes its NEWOBJ opcode and no reference to us. But
    # copy.copy really calls it, so a shallow copy keeps the settings.
    def __newobj__(cls: type) -> nn.Module:
        duplicate = object.__new__(type(module))
        copy_settings(module, duplicate)
        return duplicate

    return __newobj__, reduced.arguments, reduced.state, *rest


def _set_state(module: nn.Module, state: Any) -> None:
    settings = settings_of(module)
    type(module).__setstate__(module, state)
    _apply(module, settings)  # The class may have replaced its whole `__dict__`.
    for setting in settings:
        setting.loaded(module)


def _deep_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    duplicate = getattr(type(module), "__deepcopy__", deep_copy)(module, memo)
    if duplicate is not module:
        copy_settings(module, duplicate)
    return duplicate


def _replicate(module: nn.Module) -> nn.Module:
    replica = getattr(type(module), torch_private.REPLICATE)(module)
    copy_settings(module, replica)
    return replica


_COPYING = {
    "__reduce_ex__": _reduce,
    "__setstate__": _set_state,
    "__deepcopy__": _deep_copy,
    torch_private.REPLICATE: _replicate,
}
