"""Finds the adapter for a class. Classes are listed by name, so no library is imported."""

from . import timm, torch_nn, torchvision, transformers
from .adapter import Adapter
from .classes import stock_class

ADAPTERS = torch_nn.ADAPTERS | torchvision.ADAPTERS | timm.ADAPTERS | transformers.ADAPTERS


def listed_adapter(cls: type) -> Adapter | None:
    stock = stock_class(cls)
    return ADAPTERS.get(f"{stock.__module__}.{stock.__qualname__}")


def adapter_for(cls: type) -> Adapter | None:
    """The adapter for exactly `cls`, if its library has not changed it."""
    adapter = listed_adapter(cls)
    return None if adapter is None or adapter.mismatch(stock_class(cls)) else adapter
