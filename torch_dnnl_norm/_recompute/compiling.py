"""Gets a block's wish from Dynamo to AOTAutograd, whose partitioner decides what is saved.

A marker in Dynamo's graph keeps it apart in the compile caches. While AOTAutograd traces the
marker, it puts a pass before that one graph's partitioner.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from .._batch_norm.ops import PUBLIC
from .._core import torch_private
from .._core.routing import is_transformed
from .._group_norm.ops import GROUP_NORM, INSTANCE_NORM
from .joint_graph import rebuild_in_backward
from .operators import CHEAP, CONVOLUTIONS


class _Pass:
    def __init__(self, convolutions: bool) -> None:
        self.config, self.tracing = torch_private.aot_config, torch_private.tracing_context()
        self.convolutions, self.previous = convolutions, self.config.joint_custom_pass
        if isinstance(self.previous, _Pass):
            self.previous = self.previous.previous

    def __call__(self, module: GraphModule, inputs: Any) -> GraphModule:
        self.config.joint_custom_pass = self.previous
        module = module if self.previous is None else self.previous(module, inputs)
        # A graph without a backward leaves its pass behind.
        if torch_private.tracing_context() is self.tracing:
            rebuild_in_backward(module, self.convolutions)
        return module


def _mark(convolutions: bool) -> None:
    if torch.is_grad_enabled() and torch_private.proxy_mode() is not None:
        torch_private.aot_config.joint_custom_pass = _Pass(convolutions)


_LIBRARY = torch.library.Library("dnnl_norm_recompute", "FRAGMENT")
_LIBRARY.define("mark(bool convolutions) -> ()")
_LIBRARY.impl("mark", _mark, "CompositeImplicitAutograd")
MARKER = torch.ops.dnnl_norm_recompute.mark.default
# A graph has something to rebuild only if it calls one of these.
_MARKED = (
    *(PUBLIC.default, GROUP_NORM.default, INSTANCE_NORM.default),
    *(F.batch_norm, F.group_norm, F.instance_norm),
    *(function for function, cheap in CHEAP.items() if cheap in CONVOLUTIONS),
)


class Marking(TorchFunctionMode):
    """Dynamo guards on the modes, so it compiles anew within a block."""

    def __init__(self, convolutions: bool) -> None:
        super().__init__()
        self.convolutions = convolutions

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling() and function in _MARKED and torch.is_grad_enabled():
            MARKER(self.convolutions)
        return function(*args, **(kwargs or {}))


def marking(convolutions: bool) -> contextlib.AbstractContextManager[Any]:
    """The block, for where Dynamo traces it."""
    is_marked = any(isinstance(mode, Marking) for mode in torch_private.function_modes())
    # Dynamo refuses to enter a mode within a checkpoint, where nothing is kept anyway.
    if is_marked or is_transformed() or torch_private.traces_a_subgraph():
        return contextlib.nullcontext()
    return Marking(convolutions)
