"""Builds the subclass that a converted module takes on, and swaps it in and out."""

import copyreg
import functools
import operator
import sys
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._batch_norm.guarding import Guarded, guarded_class, is_guarded_class
from .._core.copying import IN_PORTABLE_PICKLES, deep_copy
from .entries import make_entry
from .running.run import Converted
from .sync_layers import synchronized_base


class Conversion(NamedTuple):
    stock: type
    entries: tuple[str, ...]  # The methods that run in their derived form.
    portable: bool


_CONVERSIONS: dict[type, Conversion] = {}


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected model to be an nn.Module, but got {type(model).__name__}")


def conversion_of(module: nn.Module) -> Conversion | None:
    return _CONVERSIONS.get(_unwrapped(type(module)))


def stock_class(module: nn.Module) -> Any:
    """The class that `module` was built with."""
    conversion = conversion_of(module)
    return _unwrapped(type(module)) if conversion is None else conversion.stock


def can_be_converted(stock: type) -> bool:
    """A class that pickles in a way of its own, as a GraphModule does, may manage its code too."""
    return stock.__reduce_ex__ is object.__reduce_ex__ and stock.__reduce__ is object.__reduce__


def set_class(module: nn.Module, cls: type) -> None:
    """Keeps the classes that other tools have wrapped around `module`'s own."""
    IN_PORTABLE_PICKLES.discard(module)
    if _unwrapped(type(module)) is not cls:
        inner = guarded_class(cls) if isinstance(module, Guarded) else cls
        module.__class__ = _rewrapped(type(module), inner)


def set_guarded(layer: nn.Module, guarded: bool) -> None:
    """The guard lies within other tools' classes, which expect to be the outermost."""
    if isinstance(layer, Guarded) != guarded:
        cls = _unwrapped(type(layer))
        layer.__class__ = _rewrapped(type(layer), guarded_class(cls) if guarded else cls)


def _is_wrapper(cls: type) -> bool:
    """Whether a tool made `cls` on the fly around its last base, as FSDP2 and parametrize do."""
    inner = cls.__bases__[-1]
    return (
        cls not in _CONVERSIONS
        and issubclass(inner, nn.Module)
        and cls.__name__.endswith(inner.__name__)
        and cls.__qualname__ == cls.__name__
        and "forward" not in vars(cls)
        and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is not cls
        and "__deepcopy__" in dir(cls)
    )


def _unwrapped(cls: type) -> type:
    return _unwrapped(cls.__bases__[-1]) if is_guarded_class(cls) or _is_wrapper(cls) else cls


def _rewrapped(cls: type, inner: type) -> Any:
    if is_guarded_class(cls) or not _is_wrapper(cls):
        return inner
    *mixins, wrapped = cls.__bases__
    return type(cls.__name__, (*mixins, _rewrapped(wrapped, inner)), dict(vars(cls)))


class _Base(Converted):
    def __init_subclass__(cls, *, converting: bool = False, **options: Any) -> None:
        if not converting:  # A library that registers its subclasses should not meet ours.
            super().__init_subclass__(**options)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if (conversion := _CONVERSIONS.get(type(self))) is None:
            return object.__reduce_ex__(self, protocol)
        stock, entries, portable = conversion
        if portable:
            IN_PORTABLE_PICKLES.update(self.modules())
            return object.__new__, (stock,), self.__getstate__()
        usual = entries == _usual_entries(stock)
        return rebuild, (stock,) if usual else (stock, entries), self.__getstate__()


def _shallow_copy(module: nn.Module) -> nn.Module:
    duplicate = object.__new__(type(module))
    duplicate.__setstate__(module.__getstate__())
    return duplicate


@functools.cache
def _metaclass(stock_metaclass: type) -> Any:
    """Pickle finds a class by its name, and a converted class has its stock one's."""
    metaclass = type("ConvertedType", (stock_metaclass,), {})
    copyreg.pickle(metaclass, _reduce_class)
    return metaclass


def _reduce_class(cls: Any) -> Any:
    if cls not in _CONVERSIONS:
        return cls.__qualname__
    return operator.getitem, ((_CONVERSIONS[cls].stock,), 0)


@functools.cache
def converted_class(conversion: Conversion) -> type:
    stock, entries, portable = conversion
    base = synchronized_base(stock) or stock
    namespace: dict[str, Any] = {name: make_entry(base, name) for name in entries}
    # TorchScript finds a class's source by these. torch.fx must not take ours for torch.nn's, as it
    # would keep them in its result.
    is_torchs = stock.__module__.startswith("torch.nn.")
    namespace["__module__"] = __name__ if is_torchs else stock.__module__
    namespace.update(__qualname__=stock.__qualname__, __doc__=stock.__doc__)
    if hasattr(stock, "__firstlineno__"):
        namespace["__firstlineno__"] = stock.__firstlineno__
    if portable:  # Copies would otherwise go the way of pickles.
        copiers = {"__deepcopy__": deep_copy, "__copy__": _shallow_copy}
        namespace |= {name: copier for name, copier in copiers.items() if not hasattr(base, name)}
    cls = _metaclass(type(base))(stock.__name__, (_Base, base), namespace, converting=True)
    _CONVERSIONS[cls] = conversion
    return cls


def _usual_entries(stock: type) -> tuple[str, ...]:
    return ("forward",) if isinstance(getattr(stock, "forward", None), FunctionType) else ()


def rebuild(stock: type, entries: tuple[str, ...] | None = None) -> nn.Module:
    """An empty converted module for pickle to fill.

    Saved models name this function. Its name, module and arguments must never change.
    """
    if not (isinstance(stock, type) and issubclass(stock, nn.Module)):
        raise TypeError(f"expected a subclass of nn.Module, but got {stock!r}")
    names = _usual_entries(stock) if entries is None else entries
    methods = tuple(n for n in names if isinstance(getattr(stock, n, None), FunctionType))
    cls = converted_class(Conversion(stock, methods, False))
    # torch.load(weights_only=True) fills only allowed classes. Ours is as safe as its stock one.
    if stock in torch.serialization.get_safe_globals():
        torch.serialization.add_safe_globals([(cls, f"{__name__}.{id(cls)}")])
    return object.__new__(cls)


rebuild.__module__ = "torch_dnnl_norm._convert"
