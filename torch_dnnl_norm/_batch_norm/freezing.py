"""Freezes a BatchNorm layer of any class, by keeping it in eval mode.

Every forward, compiler and exporter already knows what that mode means, so the layer keeps its
class and gains no hook. Only its `train` is replaced.
"""

import copy
import functools
import types
from typing import Any

from torch import nn

from .._core.copying import IN_PORTABLE_PICKLES

_STOPPED = "_frozen_parameters"  # The names of those that required gradients before.


class StayInEval:
    """A frozen layer's `train`. Pickles name this class, so it must not move."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.mode, self.previous = layer, layer.training, vars(layer).get("train")

    def __call__(self, mode: bool = True) -> nn.Module:
        layer = self.layer
        self.previous(mode) if self.previous else type(layer).train(layer, mode)
        self.mode, layer.training = layer.training, False
        return layer

    def __deepcopy__(self, memo: dict[int, Any]) -> "StayInEval":
        memo[id(self)] = duplicate = object.__new__(StayInEval)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> Any:
        layer = self.layer
        if layer not in IN_PORTABLE_PICKLES:
            return super().__reduce_ex__(protocol)
        # The nearest that stock functions come. They can return the layer, or pass the mode on.
        if children := dict(layer.named_children()):
            return functools.partial, (nn.Module.train, nn.ModuleDict(children))
        return functools.partial, (getattr, types.SimpleNamespace(layer=layer), "layer")


def is_frozen(layer: nn.Module) -> bool:
    return _STOPPED in vars(layer)


def freeze_layer(layer: nn.Module, parameters: bool) -> None:
    unfreeze_layer(layer, layer.training)
    stopped = {name: p for name, p in _own_parameters(layer) if parameters and p.requires_grad}
    for parameter in stopped.values():
        parameter.requires_grad = False
    vars(layer).update({"train": StayInEval(layer), _STOPPED: tuple(stopped), "training": False})


def unfreeze_layer(layer: nn.Module, mode: bool) -> None:
    """`mode` is for a layer from a portable pickle, which has not kept track of its own."""
    if not is_frozen(layer):
        return
    stopped, train = vars(layer).pop(_STOPPED), vars(layer).pop("train", None)
    if isinstance(train, StayInEval):
        mode = train.mode
        if train.previous is not None:
            vars(layer)["train"] = train.previous
    layer.training = mode
    for name, parameter in _own_parameters(layer):
        if name in stopped:
            parameter.requires_grad = True


def adopt_freezing(duplicate: nn.Module) -> None:
    """For a shallow copy of a layer, whose `train` would go on serving the original."""
    if isinstance(train := vars(duplicate).get("train"), StayInEval):
        vars(duplicate)["train"] = own = object.__new__(StayInEval)
        vars(own).update(vars(train), layer=duplicate)


def _own_parameters(layer: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Not those of a child, such as timm's activation."""
    named = layer.named_parameters()
    return [(n, p) for n, p in named if "." not in n or n.startswith("parametrizations.")]
