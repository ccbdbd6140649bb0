"""The pool for large CPU tensors. csrc/ops/pool has the allocator."""

import contextlib
import ctypes
import functools
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .library import OPERATORS_PATH

# These calls are too short to be worth releasing the interpreter's lock for.
_library = ctypes.PyDLL(OPERATORS_PATH)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((f"dnnl_norm_pool_{name}", _library))


_enter = _function("enter", None, ctypes.c_void_p)
_holds = _function("holds", ctypes.c_bool, ctypes.c_void_p)
_release = _function("release", None)
mapped_bytes = _function("mapped_bytes", ctypes.c_size_t)


class _Scope(functools.partial[None]):
    """Neither method has a Python frame, which Dynamo could trace or Ctrl-C could cut short."""

    __slots__ = ()
    __enter__ = functools.partial.__call__
    __exit__ = staticmethod(_function("leave", None, *[ctypes.py_object] * 3))


def scope(model: nn.Module | None = None) -> contextlib.AbstractContextManager[None]:
    """Serves this thread's large CPU tensors from the pool, and those of their backward pass.

    Give the module if this is a call of one: the pool counts steps by who comes again.
    """
    if is_dynamo_compiling():
        return contextlib.nullcontext()
    return _Scope(_enter, None if model is None else id(model))


def holds(tensor: Tensor) -> bool:
    return _holds(tensor.untyped_storage().data_ptr())


def empty_cache() -> None:
    """Gives the unused memory of the pool for CPU tensors back to the system.

    Live tensors are untouched. The pool does this by itself for what recent steps have not needed.
    """
    _release()
