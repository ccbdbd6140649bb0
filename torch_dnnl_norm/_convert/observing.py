"""Runs a model once, to learn how each of its norms really ran, and leaves it as it was."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.activations import Activation
from .._core.carriers import is_carrier
from .._core.devices import serves
from .._core.isolation import cloned, random_state_kept
from .analysis import Outcome
from .running.executors import Args, Executor
from .running.norms import Kind
from .running.pending import Norm
from .running.purity import TENSORS
from .running.starting import executed_by


class Observation(Executor):
    """Runs the model as usual, and notes what becomes of each norm."""

    def __init__(self) -> None:
        self.outcomes: dict[nn.Module | None, list[Outcome]] = defaultdict(list)
        self.declined: dict[nn.Module | None, str] = {}  # Why stock ran a layer.

    def start(
        self, kind: Kind, layer: nn.Module | None, x: Any, owns: bool, rest: Args
    ) -> Norm | None:
        if (norm := super().start(kind, layer, x, owns, rest)) is None:
            self.declined[layer] = _why_declined(x)
        return norm

    def finish(
        self, norm: Norm, activation: Activation | None, slope: float | Tensor, cause: object
    ) -> Any:
        self.outcomes[norm.layer].append(Outcome(activation, norm.residual is not None, cause))
        return super().finish(norm, activation, slope, cause)

    def note_lone(self, layer: Any, args: Args, kwargs: dict[str, Any]) -> None:
        residual = args[1] if len(args) > 1 else kwargs.get("residual")
        self.outcomes[layer].append(Outcome(layer.activation, residual is not None, None))


def _why_declined(x: object) -> str:
    if not isinstance(x, Tensor):
        return f"its input is a {type(x).__name__}, not a tensor"
    if type(x) not in TENSORS and not is_carrier(type(x)):
        return (
            f"its input is a {type(x).__name__}, a subclass of Tensor, so stock runs it: "
            "pass the model x.as_subclass(torch.Tensor)"
        )
    if not serves(x.device):
        return f"there are no kernels for {x.device}, so stock runs it"
    layout = "a nested" if x.is_nested else f"a {x.layout}".replace("torch.", "")
    return (
        f"the kernels do not take {layout} {x.dtype} input of {x.dim()} axes with this layer's "
        "parameters and statistics, so stock runs it: check their dtypes and shapes"
    )


def observe(
    model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], lone: Sequence[nn.Module]
) -> Observation:
    """`lone` are the layers of ours that no derived code runs. A hook watches those instead."""
    observation = Observation()
    with contextlib.ExitStack() as stack:
        for context in _state_set_aside(model), random_state_kept(model), torch.no_grad():
            stack.enter_context(context)
        if torch_private.DYNAMO in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in lone:
            hook = layer.register_forward_pre_hook(observation.note_lone, with_kwargs=True)
            stack.enter_context(hook)
        stack.enter_context(executed_by(observation))
        model(*cloned(inputs), **cloned(keywords))
    return observation


@contextlib.contextmanager
def _state_set_aside(model: nn.Module) -> Iterator[None]:
    """The modules work on copies of their buffers. A deep copy would fail on a sharded model."""
    before = {module: dict(vars(module)) for module in model.modules()}
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("expected a model without lazy layers: run it once first")
    try:
        for module in before:
            torch_private.replace_buffers(module, cloned)
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)
