"""Builds the subclass that a converted module takes on, and pickles its instances."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

from .adapter import Adapter
from .site import RUNNERS

_STOCK: dict[type, type] = {}
_ADAPTERS: dict[type, Adapter] = {}


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected model to be an nn.Module, but got {type(model).__name__}")


def stock_class(cls: type) -> Any:
    """The class that `cls` was converted from, or else `cls`."""
    return _STOCK.get(cls, cls)


def adapter_in_use(module: Any) -> Adapter | None:
    """The adapter that converted `module`, if one did."""
    return _ADAPTERS.get(type(module))


def converted_class(stock: type, adapter: Adapter) -> Any:
    return _subclass(stock, adapter, tuple(getattr(stock, name) for name in adapter.methods))


@functools.cache
def _subclass(stock: type, adapter: Adapter, originals: tuple[Any, ...]) -> type:
    namespace: dict[str, Any] = {
        name: _method(stock, name, original, replacement)
        for (name, replacement), original in zip(adapter.methods.items(), originals, strict=True)
        if adapter.base is None
    }
    # TorchScript finds a class's source by these. torch.fx must not take ours for torch.nn's, as it
    # would keep them in its result.
    namespace["__module__"] = (
        __name__ if stock.__module__.startswith("torch.") else stock.__module__
    )
    if hasattr(stock, "__firstlineno__"):
        namespace["__firstlineno__"] = stock.__firstlineno__
    namespace.update(__qualname__=stock.__qualname__, __doc__=stock.__doc__, __reduce_ex__=_reduce)
    cls = type(stock.__name__, (adapter.base or stock,), namespace)
    _STOCK[cls], _ADAPTERS[cls] = stock, adapter
    if adapter.runner is not None:
        RUNNERS[cls] = adapter.runner
    return cls


def _method(stock: type, name: str, original: Any, replacement: Callable[..., Any]) -> Any:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = getattr(stock, name)
        if current is original and len(args) == 1 and not kwargs:
            output = replacement(self, args[0])
            if output is not NotImplemented:
                return output
        return current(self, *args, **kwargs)

    # With the original's source and globals, TorchScript compiles the stock method. With a code
    # object of its own, each class gets its own allowance of recompilations from Dynamo.
    code = method.__code__.replace(co_name=name)
    disguised = FunctionType(code, original.__globals__, name, None, method.__closure__)
    return functools.update_wrapper(disguised, original)


def _reduce(module: Any, protocol: int) -> Any:
    if type(module) not in _STOCK:
        return object.__reduce_ex__(module, protocol)
    return rebuild, (_STOCK[type(module)],), module.__getstate__()


def rebuild(stock: type) -> nn.Module:
    """An empty module for pickle to fill: converted, or stock if no adapter fits any longer.

    Saved models name this function. Its name, module and arguments must never change.
    """
    from .registry import adapter_for  # The adapters import this file.

    adapter = adapter_for(stock)
    return object.__new__(stock if adapter is None else converted_class(stock, adapter))


rebuild.__module__ = "torch_dnnl_norm._convert"
