"""Finds the adapter for a class. Classes are listed by name, so no library is imported."""

from . import sync, timm, torch_nn, torchvision, transformers
from .adapter import Adapter
from .classes import stock_class

ADAPTERS = {
    name: adapter
    for library in (torch_nn, sync, torchvision, timm, transformers)
    for name, adapter in library.ADAPTERS.items()
}


def listed_adapter(cls: type) -> Adapter | None:
    stock = stock_class(cls)
    return ADAPTERS.get(f"{stock.__module__}.{stock.__qualname__}")


def adapter_for(cls: type) -> Adapter | None:
    """The adapter for exactly `cls`, if its library has not changed it."""
    adapter = listed_adapter(cls)
    return None if adapter is None or adapter.mismatch(stock_class(cls)) else adapter
