"""Lets a saved-tensor hook learn how each output was made."""

import abc
from typing import ClassVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import torch_private
from .ops import Transform


class Observer(abc.ABC):
    """A pack hook, which is told of the outputs that are made while it is the innermost one."""

    ever_made: ClassVar[bool] = False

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
