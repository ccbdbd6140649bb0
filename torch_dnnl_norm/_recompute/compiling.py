"""Tells ``torch.compile`` which graphs are to rebuild in backward. joint_graph.py then does it.

NOTE [A recompute block and torch.compile]

1. A block around a compiled call sets a flag of its thread, with `requested`. Dynamo guards every
   training graph on that flag, so a function has one graph for calls within a block, and one for
   calls outside.
2. A block inside compiled code is traced, and calls `request_for_this_graph`. It covers the whole
   graph. After a graph break within the block, Dynamo runs the function that has the ``with``
   statement eagerly, and rule 1 covers the functions that it calls.
3. While the backend compiles a graph that either rule covers, AOTAutograd runs our pass before its
   partitioner. Dynamo's graph is the same with and without a block, so a tag keeps the two apart in
   the compile caches.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator

import torch
from torch.fx import GraphModule

from .._core import torch_private
from .._core.imports import when_imported
from .joint_graph import rebuild_in_backward


class _OfThread(threading.local):
    convolutions: bool | None = None  # The option of the outermost block. None outside any.


_thread = _OfThread()
# The same option for the blocks that Dynamo has traced, by the tracing context of their graph.
_traced: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def requested(convolutions: bool) -> Iterator[None]:
    """Within this, the compiled code that this thread calls rebuilds."""
    outer = _thread.convolutions
    try:
        _thread.convolutions = convolutions if outer is None else outer
        yield
    finally:
        _thread.convolutions = outer


@torch_private.constant_when_traced
def request_for_this_graph(convolutions: bool) -> None:
    """For code that Dynamo traces. It runs once, at that time, and adds nothing to the graph."""
    _traced.setdefault(torch_private.tracing_context(), convolutions)


def request_of_thread() -> bool | None:
    """The `convolutions` of the block that a compiled call would now be in, if any."""
    if _thread.convolutions is None:
        return None
    # A checkpoint runs the call again after the block has ended, and must find the same graph.
    hooks = torch_private.innermost_saved_hooks(True)
    is_checkpointed = hooks is not None and torch_private.checkpoint_of(hooks[0]) is not None
    return None if is_checkpointed else _thread.convolutions


@contextlib.contextmanager
def _with_our_pass_if_requested() -> Iterator[None]:
    convolutions = request_of_thread()
    if convolutions is None and _traced:
        convolutions = _traced.get(torch_private.tracing_context())
    if convolutions is None:
        yield
        return
    users_pass = torch_private.aot_config.joint_custom_pass

    def joint_pass(module: GraphModule, inputs: object) -> GraphModule:
        module = module if users_pass is None else users_pass(module, inputs)
        rebuild_in_backward(module, convolutions)
        return module

    tag = f"{torch.compiler.config.cache_key_tag}+recompute({convolutions=})"
    with (
        torch_private.aot_config.patch(joint_custom_pass=joint_pass),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
    ):
        yield


when_imported(
    torch_private.OUTPUT_GRAPH,
    lambda module: torch_private.around_each_backend_call(
        module, _with_our_pass_if_requested, request_of_thread
    ),
)
