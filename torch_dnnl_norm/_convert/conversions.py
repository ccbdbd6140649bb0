"""Gives a module its entries, takes them away, and stores them in pickles."""

import dataclasses
from types import FunctionType
from typing import Any

import torch
from torch import nn

from .._overlay import IN_PORTABLE_PICKLES, Reduced, change_setting
from .._sync import SyncBatchNorm
from .._sync.stand_ins import set_class, stand_in, stock_class
from .entries import entry_for
from .fx import hide_from_fx
from .running.callees import Derivation


@dataclasses.dataclass(frozen=True)
class Conversion(Derivation):
    portable: bool = False

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        cls = type(module)
        names = _methods(cls, {"forward", *self.entries})
        return {name: entry_for(getattr(cls, name), name) for name in names} | hide_from_fx(cls)

    def stored(self, module: nn.Module, reduced: Reduced) -> Reduced:
        stock = stock_class(module)
        if self.recompute:
            return Reduced(rebuild, (stock, self.entries, True), reduced.state)
        is_usual = self.entries == _methods(stock, ["forward"])
        return Reduced(rebuild, (stock,) if is_usual else (stock, self.entries), reduced.state)


def _methods(cls: type, names: Any) -> tuple[str, ...]:
    return tuple(name for name in names if type(getattr(cls, name, None)) is FunctionType)


def can_be_converted(stock: type) -> bool:
    """A class that pickles in a way of its own, as a GraphModule does, may manage its code too."""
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
