"""The methods that a converted module has in place of its class's. See NOTE [The converter].

An entry opens the pool's scope and any recompute block, and starts a Run.
"""

import inspect
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._core import pool
from .._core.torch_private import has_old_style_hooks
from .._recompute import is_active, recompute, request_for_this_graph
from .fx import trace_leaf
from .running.callees import register_entry
from .running.derivation import Derivation
from .running.purity import place_of_method
from .running.starting import only_as_written, start_run

# By the id of the original's code. Holding the code keeps its id unique.
_ENTRIES: dict[tuple[int, str], tuple[CodeType, FunctionType]] = {}
_NO_BLOCK = nullcontext()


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
        if derivation is None:  # It is a copy that a tool has made, with our method bound to it.
            return method(self, *args, **kwargs)
        block: AbstractContextManager[None] = _NO_BLOCK
        if derivation.recompute and torch.is_grad_enabled() and not is_active():
            if derivation.is_part and is_dynamo_compiling():
                request_for_this_graph(True)  # Dynamo traces this more quickly than a block.
            else:
                block = recompute()
        if derivation.is_part and block is _NO_BLOCK:
            return method(self, *args, **kwargs)
        if has_old_style_hooks(self):
            with block, only_as_written():
                return method(self, *args, **kwargs)
        is_derived = name in derivation.entries
        if is_derived and args and isinstance(args[0], Proxy):  # noqa: SIM102
            if (leaf := trace_leaf(self, args[0])) is not None:
                return leaf
        with pool.scope(self), block:
            # A forward that runs as written can be replayed too, with the blocks that it calls.
            may_run = is_derived or (name == "forward" and not derivation.is_part)
            if not may_run or (run := start_run(only_to_replay=not is_derived)) is None:
                return method(self, *args, **kwargs)
            run.recomputes = derivation.recompute
            try:
                if not kwargs:
                    call = run.executor.replay(run, derivation.replays, method, (self, *args), True)
                    if call is not None:
                        return call()
                call = (
                    run.prepare_known(method, (self, *args), kwargs, True) if is_derived else None
                )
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
