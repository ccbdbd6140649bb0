"""Runs a model once, to learn how each of its norms really ran, and leaves it as it was."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._batch_norm.modules import FusedBatchNorm
from .._core import torch_private
from .._core.activations import Activation
from .._core.isolation import cloned, random_state_kept
from .analysis import Outcome
from .running.waiting import Waiting


def observe(
    model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], lone: list[FusedBatchNorm]
) -> dict[nn.Module, list[Outcome]]:
    """`lone` are layers of ours that derived code does not run. A hook on them changes nothing."""
    outcomes: dict[Any, list[Outcome]] = defaultdict(list)

    def listen(layer: Any, activation: Activation | None, adds: bool, cause: object) -> None:
        outcomes[layer].append(Outcome(activation, adds, cause))

    def listen_to_lone(layer: FusedBatchNorm, args: Any, kwargs: dict[str, Any]) -> None:
        residual = args[1] if len(args) > 1 else kwargs.get("residual")
        listen(layer, layer.activation, residual is not None, None)

    with contextlib.ExitStack() as stack:
        for context in _state_set_aside(model), random_state_kept(model), torch.no_grad():
            stack.enter_context(context)
        if torch_private.DYNAMO in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in lone:
            stack.enter_context(layer.register_forward_pre_hook(listen_to_lone, with_kwargs=True))
        stack.callback(setattr, Waiting, "listener", Waiting.listener)
        Waiting.listener = listen
        model(*cloned(inputs), **cloned(keywords))
    return outcomes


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
