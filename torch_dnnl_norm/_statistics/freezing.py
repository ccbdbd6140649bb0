"""Freezes a BatchNorm layer of any class, by keeping it in eval mode.

Every forward, compiler and exporter already knows what that mode means.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._batch_norm.state import FROZEN_PARAMETERS, is_frozen
from .._core import other_tools, torch_private
from .._core.interpreter_tricks import is_called_by
from .._overlay import Reduced, change_setting
from .replacements import StatisticsSetting

# A frozen layer has a pair under this name, for `unfreeze`: the mode that it would be in if it were
# not frozen, and whether it got that mode from its parent. Pickles hold the pair.
_MODE = "_frozen_mode"
_PASSES_MODE_TO_CHILDREN = nn.Module.train.__code__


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
        return Reduced(rebuild_frozen, (reduced.make, reduced.arguments), reduced.state)

    def stored_portably(self, module: nn.Module, reduced: Reduced) -> Reduced:
        state = {name: value for name, value in reduced.state.items() if name != _MODE}
        return reduced._replace(state=state | _stock_stand_ins(module))

    def carry_over(self, layer: nn.Module, replacement: nn.Module) -> None:
        vars(replacement).update({name: vars(layer)[name] for name in (FROZEN_PARAMETERS, _MODE)})
        change_setting(replacement, Freezing, self)


def _train(layer: nn.Module, mode: bool = True) -> nn.Module:
    type(layer).train(layer, mode)
    is_from_parent = is_called_by(_PASSES_MODE_TO_CHILDREN)
    vars(layer).update({_MODE: (layer.training, is_from_parent), "training": False})
    return layer


def _keep_statistics(layer: nn.Module) -> None:
    """Takes the place of `reset_running_stats`, which weight averaging calls on every BatchNorm."""


def _register_buffer(
    layer: nn.Module, name: str, tensor: Tensor | None, persistent: bool = True
) -> None:
    if not other_tools.is_resetting():
        type(layer).register_buffer(layer, name, tensor, persistent)


def keep_mode(layer: nn.Module) -> None:
    """Puts a frozen layer back in eval mode, since trainers also assign `training` directly."""
    if layer.training and is_frozen(layer):
        layer.training = False


def call_frozen(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    keep_mode(layer)
    return getattr(type(layer), torch_private.CALL)(layer, *args, **kwargs)


def _stock_stand_ins(layer: nn.Module) -> dict[str, Any]:
    """Attributes that keep a layer frozen and use only stock functions, for a portable pickle."""
    stand_ins: dict[str, Any] = {"reset_running_stats": type(None)}
    if children := dict(layer.named_children()):
        return stand_ins | {"train": functools.partial(nn.Module.train, nn.ModuleDict(children))}
    # Stock's `train` sets the mode and then iterates over `children()`. This iterator yields
    # nothing, and sets `training` back to False as it runs.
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
    """The layer's parameters, without those of a child such as the activation in timm's norms."""
    named = layer.named_parameters()
    return [(n, p) for n, p in named if "." not in n or n.startswith("parametrizations.")]


def rebuild_frozen(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """An empty frozen layer for pickle to fill."""
    change_setting(layer := make(*arguments), Freezing, Freezing())
    return layer


class StayInEval:
    """Loads a frozen layer from a pickle of version 2, where this was the layer's `train`."""

    def __setstate__(self, own: dict[str, Any]) -> None:
        layer = own["layer"]

        def migrate(state: dict[str, Any]) -> None:
            del vars(layer)["__setstate__"], state["train"]
            if own["previous"] is not None:
                state["train"] = own["previous"]
            type(layer).__setstate__(layer, state | {_MODE: (own["mode"], False)})
            change_setting(layer, Freezing, Freezing())

        vars(layer)["__setstate__"] = migrate
