"""Decides whether a call from outside derived code starts a Run, and with which executor."""

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._core import torch_private
from ..._core.routing import is_transformed
from ..replaying import ReplayingExecutor
from .executors import Executor, TracedExecutor
from .purity import has_stock_call
from .reruns import checkpoint_executor
from .run import Run

_TRACED = TracedExecutor()
_DEBUGGERS = ("bdb", "pdb", "ipdb", "pudb", "IPython", "pydevd", "_pydevd_bundle", "debugpy")


class _OfThread(threading.local):
    executor: Executor | None = ReplayingExecutor()  # None while everything runs as written.


_thread = _OfThread()


@contextlib.contextmanager
def executed_by(executor: Executor | None) -> Iterator[None]:
    before, _thread.executor = _thread.executor, executor
    try:
        yield
    finally:
        _thread.executor = before


def only_as_written() -> contextlib.AbstractContextManager[None]:
    return executed_by(None)


def start_run(only_to_replay: bool = False) -> Run | None:
    """None if a tracer, a transform, a mode or a debugger expects the program's own calls."""
    if is_transformed() or not has_stock_call(nn.Module):
        return None
    if is_dynamo_compiling():
        return None if only_to_replay else Run(_TRACED)
    executor = _thread.executor
    may_start = executor is not None and watcher() is None
    hooks = torch_private.innermost_saved_hooks(False)
    if hooks is not None and (within := checkpoint_executor(hooks)) is not None:
        return Run(within) if not only_to_replay and within.may_start(may_start) else None
    return Run(executor) if executor is not None and may_start else None


def watcher() -> str | None:
    """The name of a function mode or a debugger that is active."""
    if torch.overrides.has_torch_function_unary(None):
        for mode in torch_private.function_modes():
            if not isinstance(mode, torch_private.DefaultDeviceMode):
                return type(mode).__name__
    if (tracer := sys.gettrace()) is not None:  # Coverage has one too.
        owner = type(getattr(tracer, "__self__", tracer))
        if any(cls.__module__.split(".")[0] in _DEBUGGERS for cls in owner.__mro__):
            return "a debugger"
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
        return "a debugger"
    return None
