"""The methods through which other code enters a converted module's derived code."""

import contextlib
import inspect
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import Proxy

from .._core import pool
from .._core.torch_private import has_old_style_hooks
from .._recompute import recompute
from .fx import trace_leaf
from .running.callees import Derivation, register_entry
from .running.purity import place_of_method
from .running.starting import only_as_written, start_run

# By the id of the original's code. Holding the code keeps its id unique.
_ENTRIES: dict[tuple[int, str], tuple[CodeType, FunctionType]] = {}


def entry_for(original: FunctionType, name: str) -> FunctionType:
    """Stands in for the method `name` of a module's class, whatever that is when it is called."""
    key = id(code := getattr(inspect.unwrap(original), "__code__", original.__code__)), name
    if key not in _ENTRIES:
        _ENTRIES[key] = code, _make_entry(name)
    return _ENTRIES[key][1]


def _make_entry(name: str) -> FunctionType:
    def entry(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        cls = type(self)
        if place_of_method(cls, name) is None:
            return _of_class(self, name)(*args, **kwargs)
        method, derivation = getattr(cls, name), Derivation.of(self)
        if has_old_style_hooks(self):
            with only_as_written():
                return method(self, *args, **kwargs)
        if args and isinstance(args[0], Proxy) and (leaf := trace_leaf(self, args[0])) is not None:
            return leaf
        recomputes = derivation is not None and derivation.recompute and torch.is_grad_enabled()
        with pool.scope(self), recompute() if recomputes else contextlib.nullcontext():
            if derivation is None or name not in derivation.entries or (run := start_run()) is None:
                return method(self, *args, **kwargs)
            try:
                call = run.prepare_known(method, (self, *args), kwargs, True)
                return method(self, *args, **kwargs) if call is None else run.result(call())
            finally:
                run.flush(None)

    # With a code object of its own, each method gets its own allowance of recompilations from
    # Dynamo, as the original has.
    code = entry.__code__.replace(co_name=name)
    own = FunctionType(code, entry.__globals__, name, None, entry.__closure__)
    register_entry(own, name)
    return own


def _of_class(module: nn.Module, name: str) -> Any:
    """The attribute that `module` would have without its entry, such as a mock."""
    found = inspect.getattr_static(type(module), name)
    return found.__get__(module, type(module)) if hasattr(type(found), "__get__") else found
