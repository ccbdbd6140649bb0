"""The pool for large CPU tensors. See NOTE [The pool] in csrc/ops/pool/allocator.h."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.compiler import is_dynamo_compiling

from .library import OPERATORS_PATH

# PyDLL keeps the interpreter's lock, which these calls are too short to be worth releasing.
_library = ctypes.PyDLL(OPERATORS_PATH)


def _function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *arguments)((f"dnnl_norm_pool_{name}", _library))


_enter = _function("enter", None, ctypes.c_void_p)
_holds = _function("holds", ctypes.c_bool, ctypes.c_void_p)
_release = _function("release", None)
is_serving = _function("is_serving", ctypes.c_bool)
is_in_call = _function("is_in_call", ctypes.c_bool)  # Of a converted model, and not just a block.
mapped_bytes = _function("mapped_bytes", ctypes.c_size_t)


class _Scope(functools.partial[None]):
    """A context manager whose two methods are C functions.

    Dynamo could trace methods in Python, and Ctrl-C could cut one short with the scope still open.
    """

    __slots__ = ()
    __enter__ = functools.partial.__call__
    __exit__ = staticmethod(_function("leave", None, *[ctypes.py_object] * 3))


_BLOCK = _Scope(_enter, None)
# By each owner's id, since a module may define equality in a way of its own.
_watched: dict[int, weakref.ref[nn.Module | UntypedStorage]] = {}


def scope(model: nn.Module | None = None) -> contextlib.AbstractContextManager[None]:
    """Serves this thread's large CPU tensors from the pool, and those of their backward pass.

    Give the module if this is a call of one, since a step ends when a module is called again.
    """
    if is_dynamo_compiling():
        return contextlib.nullcontext()
    return _BLOCK if model is None else _Scope(_enter, id(model))


def release_with(owner: nn.Module | UntypedStorage) -> None:
    """Returns the pool's idle memory when `owner` is freed."""
    key, watched, release = id(owner), _watched, _release  # Globals may be gone at exit.

    def on_free(_: object) -> None:
        del watched[key]
        release()

    if key not in watched:
        watched[key] = weakref.ref(owner, on_free)


# Our own layers take this as their `__del__`, which covers copies and unpickled layers too.
release_on_free = staticmethod(_release)


def holds(tensor: Tensor) -> bool:
    return _holds(tensor.untyped_storage().data_ptr())


def empty_cache() -> None:
    """Gives the unused memory of the pool for CPU tensors back to the system.

    Live tensors are untouched. The pool does this by itself when a model is freed, and for memory
    that recent steps have not needed.
    """
    _release()
