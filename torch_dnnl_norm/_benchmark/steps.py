"""One step of a model, and what it computes, costs and holds."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._core.isolation import cloned
from .allocations import HeldTensor, bytes_allocated, held_tensors

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def tensors_in(value: Any, seen: dict[int, Any] | None = None) -> Iterator[Tensor]:
    seen = {} if seen is None else seen  # Objects may point back to each other.
    items: Iterable[Any] = ()
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, list | tuple):
        items = value
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif not (callable(value) or isinstance(value, ModuleType)):  # A distribution, say.
        items = getattr(value, "__dict__", {}).values()
    if id(value) not in seen:
        seen[id(value)] = value
        for item in items:
            yield from tensors_in(item, seen)


@dataclasses.dataclass
class Step:
    """Forward and backward for a model in training, and else inference."""

    model: nn.Module
    inputs: Inputs
    block: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    def __post_init__(self) -> None:
        tensors = tensors_in([self.inputs, [*self.model.parameters(), *self.model.buffers()]])
        self.gpus = {tensor.device for tensor in tensors if tensor.is_cuda}

    def inspect(self) -> tuple[list[Tensor], list[HeldTensor]]:
        """The outputs, and the tensors that are held for backward and would otherwise be free."""
        inputs = cloned(self.inputs)
        copies: list[Tensor] = []

        def forward() -> list[Tensor]:
            outputs = self._forward(inputs)
            copies.extend(output.detach().clone() for output in outputs)
            torch.clear_autocast_cache()
            # A sum saves nothing, so only what autograd has saved outlives this function.
            return [output.sum() for output in outputs if output.requires_grad]

        return copies, held_tensors(forward, self._backward)

    def peak(self) -> int:
        """The parameters' gradients count as part of the model, so call this after `inspect`."""
        inputs = cloned(self.inputs)
        return bytes_allocated(lambda: self._forward(inputs), self._backward, self.gpus)[1]

    def time(self) -> float:
        inputs = cloned(self.inputs)
        self.model.zero_grad()
        began = self._now()
        self._backward(self._forward(inputs))
        return self._now() - began

    def _now(self) -> float:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()

    def _forward(self, inputs: Any) -> list[Tensor]:
        torch.clear_autocast_cache()  # A real step would enter autocast anew.
        with torch.set_grad_enabled(self.model.training), self.block():
            return list(tensors_in(self.model(*inputs[0], **inputs[1])))

    def _backward(self, outputs: list[Tensor]) -> None:
        if not self.model.training:
            return
        if not (roots := [output for output in outputs if output.requires_grad]):
            raise ValueError(
                "expected a model in training to return a tensor that requires grad: "
                "call eval() to time inference"
            )
        with torch.autocast(roots[0].device.type, enabled=False):
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
