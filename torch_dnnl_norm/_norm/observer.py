"""What a call knows of the saved-tensor hooks, and what it tells one of ours."""

import abc
from typing import Any, ClassVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import torch_private
from .ops import Transform

# Where the hooks live that only move, recompute or count: checkpointing, save_on_cpu, and ours.
_EXACT = ("torch.utils.checkpoint", "torch.autograd.graph", "torch_dnnl_norm.")


class Observer(abc.ABC):
    """A pack hook, which is told of the outputs that are made while it is the innermost one."""

    ever_made: ClassVar[bool] = False
    outer: Any = None  # The hooks that it hands tensors on to.

    def __init__(self) -> None:
        Observer.ever_made = True

    @abc.abstractmethod
    def offer(self, output: Tensor, input: Tensor, stats: Tensor, transform: Transform) -> None: ...


def current_observer() -> Observer | None:
    """The observer that a tensor saved now would go to. Autograd keeps its hooks per thread."""
    if is_dynamo_compiling() or not Observer.ever_made:
        return None
    hooks = torch_private.innermost_saved_hooks(False)
    return hooks[0] if hooks is not None and isinstance(hooks[0], Observer) else None


def are_hooks_exact() -> bool | None:
    """Whether a tensor saved now is known to come back with its values. None without hooks."""
    hooks = None if is_dynamo_compiling() else torch_private.innermost_saved_hooks(False)
    if hooks is None:
        return None
    while isinstance(hooks[0], Observer) and hooks[0].outer is not None:
        hooks = hooks[0].outer
    return str(getattr(hooks[0], "__module__", None)).startswith(_EXACT)
