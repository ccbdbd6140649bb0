"""Gives a module its entries, takes them away, and stores them in pickles."""

import dataclasses
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from .._core import pool
from .._core.other_tools import is_lightnings_base
from .._core.torch_private import CHILDREN
from .._overlay import IN_PORTABLE_PICKLES, Reduced, change_setting
from .._sync import SyncBatchNorm
from .._sync.stand_ins import set_class, stand_in, stock_class
from .deriving import SUSPENDS
from .entries import entry_for
from .fx import hide_from_fx, is_leaf
from .running.derivation import Derivation


@dataclasses.dataclass(frozen=True)
class Conversion(Derivation):
    """The setting that `convert` gives a module."""

    portable: bool = False

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        if not self.is_part:
            pool.release_with(module)  # Copies and unpickled modules come through here too.
        cls = type(module)
        names = {*self.entries, *(_public_methods(cls) if self.recompute else ())}
        owner = _class_with(cls, "forward")
        if owner is not nn.Module and not is_lightnings_base(owner):  # Or else it has no forward.
            names.add("forward")
        entries = {name: entry_for(getattr(cls, name), name) for name in _methods(cls, names)}
        return entries | hide_from_fx(cls) if self.entries else entries

    def loaded(self, module: nn.Module) -> None:
        if self.recompute:
            cover_parts(module, self.portable)

    def stored(self, module: nn.Module, reduced: Reduced) -> Reduced:
        if self.is_part and is_leaf(type(module)) and not list(module.children()):
            # Its parent covers it again on loading. A torch.fx graph, which holds this very layer,
            # then loads without this package.
            return reduced
        stock = stock_class(module)
        if self.recompute:
            return Reduced(rebuild, (stock, self.entries, True), reduced.state)
        is_usual = self.entries == _methods(stock, ["forward"])
        return Reduced(rebuild, (stock,) if is_usual else (stock, self.entries), reduced.state)


def _methods(cls: type, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if type(getattr(cls, name, None)) is FunctionType)


def _class_with(cls: type, name: str) -> type:
    return next(base for base in cls.__mro__ if name in vars(base))


def _public_methods(cls: type) -> Iterator[str]:
    """The plain ones that `cls` adds to torch's, such as `encode`."""
    names = {name for base in cls.__mro__ for name in vars(base) if not name.startswith("_")}
    for name in names:
        owner = _class_with(cls, name)
        is_torchs = hasattr(nn.Module, name) or owner.__module__.partition(".")[0] == "torch"
        if is_torchs or is_lightnings_base(owner):
            continue
        if (
            type(method := vars(owner)[name]) is FunctionType
            and not method.__code__.co_flags & SUSPENDS
        ):
            yield name


def cover_parts(model: nn.Module, portable: bool) -> None:
    """Has `recompute` cover a direct call of any module within `model`."""
    # In a pickle with a cycle, a module may not have its attributes yet.
    for child in vars(model).get(CHILDREN, {}).values():
        if child is not None and Conversion.of(child) is None:
            if can_be_converted(stock_class(child)):
                set_conversion(child, Conversion((), True, portable, is_part=True))
            cover_parts(child, portable)


def can_be_converted(stock: type) -> bool:
    """A class that pickles in a way of its own, as a GraphModule does, may manage its code too."""
    if issubclass(stock, getattr(torch.jit, "ScriptModule", ())):
        return False
    return stock.__reduce_ex__ is object.__reduce_ex__ and stock.__reduce__ is object.__reduce__


def set_conversion(module: nn.Module, conversion: Conversion | None) -> None:
    IN_PORTABLE_PICKLES.discard(module)
    stock = stock_class(module)
    set_class(module, stock if conversion is None else stand_in(stock, SyncBatchNorm))
    change_setting(module, Conversion, conversion)


def rebuild(
    stock: type, entries: tuple[str, ...] | None = None, recompute: bool = False
) -> nn.Module:
    """An empty converted module for pickle to fill.

    Saved models name this function, so it must go on taking these arguments.
    """
    if not (isinstance(stock, type) and issubclass(stock, nn.Module)):
        raise TypeError(f"expected a subclass of nn.Module, but got {stock!r}")
    module = object.__new__(stock)
    entries = _methods(stock, ["forward"] if entries is None else entries)
    set_conversion(module, Conversion(entries, bool(recompute)))
    # torch.load(weights_only=True) fills only allowed classes. A stand-in is as safe as its stock.
    if type(module) is not stock and stock in torch.serialization.get_safe_globals():
        torch.serialization.add_safe_globals([(type(module), f"{__name__}.{id(type(module))}")])
    return module
