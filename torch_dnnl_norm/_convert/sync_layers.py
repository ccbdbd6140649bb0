"""The classes that take the place of other libraries' SyncBatchNorm."""

import functools
import sys
from typing import Any

from torch import nn
from torch.fx import Proxy

from .._core.activations import DEFAULT_SLOPE
from .._sync import SyncBatchNorm

# What makes a layer of ours behave as a stock one.
AS_STOCK = {
    **{"activation": None, "negative_slope": DEFAULT_SLOPE, "inplace": False, "_given_flags": 0},
    **{"_frozen": False, "_needs_residual": False, "_stock_layout": True},
}
_TIMM = "timm.layers.norm_act"

# Class attributes leave the instance as it was, for revert and for pickle.
_AsStock: Any = type("_AsStock", (SyncBatchNorm,), AS_STOCK)


def is_timms(cls: type, name: str) -> bool:
    return (cls.__module__, cls.__qualname__) == (_TIMM, name)


def timm_class(name: str) -> type:
    return getattr(sys.modules[_TIMM], name)


@functools.cache
def synchronized_base(stock: type) -> type | None:
    """What a converted `stock` layer derives from, if it is a SyncBatchNorm that we know."""
    if stock is nn.SyncBatchNorm:
        return _AsStock
    if not is_timms(stock, "SyncBatchNormAct"):
        return None

    # timm's tools keep the activation only of a layer that has one of timm's own classes.
    class WithActivation(_AsStock, timm_class("BatchNormAct2d")):  # type: ignore[misc]
        def forward(self, x: Any) -> Any:
            x = super().forward(x)
            if isinstance(x, Proxy):  # The graph will call this whole layer.
                return x
            if hasattr(self, "drop"):
                x = self.drop(x)
            return self.act(x) if hasattr(self, "act") else x

    return WithActivation
