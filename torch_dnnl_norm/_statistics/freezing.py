"""Freezes a BatchNorm layer of any class, by keeping it in eval mode.

Every forward, compiler and exporter already knows what that mode means.
"""

import functools
from typing import Any

from torch import Tensor, nn

from .._batch_norm.state import FROZEN_PARAMETERS, is_frozen
from .._core import other_tools, torch_private
from .._overlay import Reduced, change_setting
from .replacements import StatisticsSetting

# The mode that the layer would be in, and whether that is just its parent's.
_MODE = "_frozen_mode"


class Freezing(StatisticsSetting):
    key = "_dnnl_norm_freezing"

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        return super().attributes(module) | {
            "train": _train,
            "reset_running_stats": _keep_statistics,
            "register_buffer": _register_buffer,
            torch_private.CALL: call_frozen,
        }

    def stored(self, module: nn.Module, reduced: Reduced) -> Reduced:
        return Reduced(rebuild_frozen, reduced[:2], reduced.state)

    def stored_portably(self, module: nn.Module, reduced: Reduced) -> Reduced:
        state = {name: value for name, value in reduced.state.items() if name != _MODE}
        return reduced._replace(state=state | _stock_stand_ins(module))

    def carry_over(self, layer: nn.Module, replacement: nn.Module) -> None:
        vars(replacement).update({name: vars(layer)[name] for name in (FROZEN_PARAMETERS, _MODE)})
        change_setting(replacement, Freezing, self)


def _train(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode)
    is_from_parent = other_tools.calling_tool(("train",), 2) is not None
    vars(layer).update({_MODE: (layer.training, is_from_parent), "training": False})
    return layer


def _keep_statistics(layer: nn.Module) -> None:
    """Weight averaging resets every BatchNorm, and expects to estimate its statistics anew."""


def _register_buffer(
    layer: nn.Module, name: str, tensor: Tensor | None, persistent: bool = True
) -> None:
    if not other_tools.is_resetting():
        type(layer).register_buffer(layer, name, tensor, persistent)


def keep_mode(layer: nn.Module) -> None:
    """Trainers also assign modes, without calling `train`."""
    if layer.training and is_frozen(layer):
        layer.training = False


def call_frozen(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    keep_mode(layer)
    return getattr(type(layer), torch_private.CALL)(layer, *args, **kwargs)


def _stock_stand_ins(layer: nn.Module) -> dict[str, Any]:
    """The nearest that stock functions come. They can pass the mode on, or return the layer."""
    stand_ins: dict[str, Any] = {"reset_running_stats": type(None)}
    if children := dict(layer.named_children()):
        return stand_ins | {"train": functools.partial(nn.Module.train, nn.ModuleDict(children))}
    # Stock's `train` sets the mode and then asks for the children, which sets it back.
    none = functools.partial(filter, functools.partial(setattr, layer, "training"), [False])
    return stand_ins | {"children": none}


def freeze_layer(layer: nn.Module, parameters: bool, parents_mode: bool | None) -> None:
    unfreeze_layer(layer, parents_mode)
    stopped = {name: p for name, p in _own_parameters(layer) if parameters and p.requires_grad}
    for parameter in stopped.values():
        parameter.requires_grad = False
    mode = layer.training, layer.training == parents_mode
    vars(layer).update({FROZEN_PARAMETERS: tuple(stopped), _MODE: mode, "training": False})
    change_setting(layer, Freezing, Freezing())


def unfreeze_layer(layer: nn.Module, parents_mode: bool | None) -> None:
    if not is_frozen(layer):
        return
    if _MODE not in vars(layer):  # It comes from a portable pickle.
        for name in ("train", "children", "reset_running_stats"):
            vars(layer).pop(name, None)
    stopped, (mode, follows) = (
        vars(layer).pop(FROZEN_PARAMETERS),
        vars(layer).pop(_MODE, (True, True)),
    )
    change_setting(layer, Freezing, None)
    layer.training = parents_mode if follows and parents_mode is not None else mode
    for name, parameter in _own_parameters(layer):
        if name in stopped:
            parameter.requires_grad = True


def _own_parameters(layer: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Not those of a child, such as timm's activation."""
    named = layer.named_parameters()
    return [(n, p) for n, p in named if "." not in n or n.startswith("parametrizations.")]


def rebuild_frozen(make: Any, arguments: tuple[Any, ...]) -> nn.Module:
    """An empty frozen layer for pickle to fill."""
    change_setting(layer := make(*arguments), Freezing, Freezing())
    return layer


class StayInEval:
    """What version 2 of the pickle format has for a frozen layer's `train`."""

    def __setstate__(self, own: dict[str, Any]) -> None:
        layer = own["layer"]

        def migrate(state: dict[str, Any]) -> None:
            del vars(layer)["__setstate__"], state["train"]
            if own["previous"] is not None:
                state["train"] = own["previous"]
            type(layer).__setstate__(layer, state | {_MODE: (own["mode"], False)})
            change_setting(layer, Freezing, Freezing())

        vars(layer)["__setstate__"] = migrate
