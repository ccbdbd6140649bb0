"""The classes that take the place of other libraries' SyncBatchNorm, which DDP refuses on the CPU.

These are the only modules whose class changes.
"""

import copyreg
import functools
import operator
import sys
from typing import Any

from torch import nn
from torch.fx import Proxy

from .._core.activations import DEFAULT_SLOPE

# What makes a layer of ours behave as a stock one.
AS_STOCK = {
    **{"activation": None, "negative_slope": DEFAULT_SLOPE, "inplace": False, "_given_flags": 0},
    **{"_frozen": False, "_needs_residual": False, "_stock_layout": True},
}
_TIMM = "timm.layers.norm_act"
_STANDS_FOR: dict[type, type] = {}


def is_timms(cls: type, name: str) -> bool:
    return (cls.__module__, cls.__qualname__) == (_TIMM, name)


def timm_class(name: str) -> type:
    return getattr(sys.modules[_TIMM], name)


class _StandIn(type):
    """Pickle finds a class by its name, and a stand-in has its stock one's."""


copyreg.pickle(_StandIn, lambda cls: (operator.getitem, ((_STANDS_FOR[cls],), 0)))


@functools.cache
def _stand_in(stock: type, ours: Any) -> type:
    # Class attributes leave the instance as it was, for revert and for pickle.
    base: Any = type("AsStock", (ours,), AS_STOCK)
    if stock is not nn.SyncBatchNorm:
        # timm's tools keep the activation only of a layer that has one of timm's own classes.
        class WithActivation(base, timm_class("BatchNormAct2d")):  # type: ignore[misc]
            def forward(self, x: Any) -> Any:
                x = super().forward(x)
                if isinstance(x, Proxy):  # The graph will call this whole layer.
                    return x
                if hasattr(self, "drop"):
                    x = self.drop(x)
                return self.act(x) if hasattr(self, "act") else x

        base = WithActivation

    def reduce(layer: nn.Module, protocol: Any) -> Any:
        return rebuild_stand_in, (stock, ours), layer.__getstate__()

    cls = _StandIn(stock.__name__, (base,), {"__doc__": stock.__doc__, "__reduce_ex__": reduce})
    _STANDS_FOR[cls] = stock
    return cls


def stand_in(stock: type, ours: type) -> type:
    """A subclass of `ours` if `stock` is a SyncBatchNorm that we know, and otherwise `stock`."""
    is_known = stock is nn.SyncBatchNorm or is_timms(stock, "SyncBatchNormAct")
    return _stand_in(stock, ours) if is_known else stock


def rebuild_stand_in(stock: type, ours: type) -> nn.Module:
    """An empty layer for pickle to fill."""
    return object.__new__(stand_in(stock, ours))


def stock_class(module: nn.Module) -> Any:
    """The class that `module` was built with."""
    cls = _unwrapped(type(module))
    return _STANDS_FOR.get(cls, cls)


def set_class(module: nn.Module, cls: type) -> None:
    """Keeps the classes that other tools have wrapped around `module`'s own."""
    if _unwrapped(type(module)) is not cls:
        module.__class__ = _rewrapped(type(module), cls)


def _is_wrapper(cls: type) -> bool:
    """Whether a tool made `cls` on the fly around its last base, as FSDP2 and parametrize do."""
    inner = cls.__bases__[-1]
    return (
        cls not in _STANDS_FOR
        and issubclass(inner, nn.Module)
        and cls.__name__.endswith(inner.__name__)
        and cls.__qualname__ == cls.__name__
        and "forward" not in vars(cls)
        and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is not cls
        and "__deepcopy__" in dir(cls)
    )


def _unwrapped(cls: type) -> type:
    return _unwrapped(cls.__bases__[-1]) if _is_wrapper(cls) else cls


def _rewrapped(cls: type, inner: type) -> Any:
    if not _is_wrapper(cls):
        return inner
    *mixins, wrapped = cls.__bases__
    return type(cls.__name__, (*mixins, _rewrapped(wrapped, inner)), dict(vars(cls)))
