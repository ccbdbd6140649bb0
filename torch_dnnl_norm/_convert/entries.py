"""The methods through which other code enters a converted module's derived code."""

import functools
from types import FunctionType
from typing import Any

from torch import nn
from torch.fx import Proxy

from .._core import pool
from .fx import trace_leaf
from .running.callees import register_entry
from .running.short_cuts import start_run


def make_entry(cls: type, name: str) -> FunctionType:
    """Stands in for `cls`'s method `name`, whatever that is when it is called."""
    # Its globals will be the original's, so it reaches ours through a closure.
    dnnl_norm_closure = cls, name, start_run, _as_written, pool.scope

    def entry(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        cls, name, start_run, as_written, pooled = dnnl_norm_closure
        method = getattr(cls, name)
        if (run := start_run()) is None:
            return as_written(cls, method, self, args, kwargs)
        with pooled(self):
            try:
                call = run.prepare_known(method, (self, *args), kwargs, True)
                return method(self, *args, **kwargs) if call is None else run.real(call())
            finally:
                run.flush(None)

    # With the original's source and globals, TorchScript and torch.fx see the original. With a
    # code object of its own, each class gets its own allowance of recompilations from Dynamo.
    original = getattr(cls, name)
    code = entry.__code__.replace(co_name=name)
    disguised = FunctionType(code, original.__globals__, name, None, entry.__closure__)
    functools.update_wrapper(disguised, original)
    register_entry(disguised, cls, name)
    return disguised


def _as_written(
    cls: type, method: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    is_torchs = cls.__module__.startswith("torch.nn.") and not issubclass(cls, nn.Sequential)
    if is_torchs and len(args) == 1 and isinstance(args[0], Proxy):  # noqa: SIM102
        if (output := trace_leaf(cls, module, args[0])) is not None:
            return output
    return method(module, *args, **kwargs)
