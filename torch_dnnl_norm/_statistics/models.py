"""The public functions, which check every layer of a model before they change any."""

from typing import TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from .._core.checks import check_flag, check_model
from .._core.torch_private import BatchNormBase
from .._overlay import change_setting
from .freezing import freeze_layer, unfreeze_layer
from .guarding import Guard

_Model = TypeVar("_Model", bound=nn.Module)


def freeze(model: _Model, parameters: bool = True) -> _Model:
    """Has every BatchNorm in `model` use its running statistics and never update them.

    The layers stay in eval mode whatever ``train()`` is told. Changes the model in place and
    returns it.

    Args:
        parameters: If True, each layer's weight and bias also stop requiring gradients.
    """
    check_flag("parameters", parameters)
    layers = _layers(model)
    for name, layer in layers.items():
        if layer.running_mean is None or layer.running_var is None:
            raise ValueError(
                f"cannot freeze {name}: it has no running statistics, so it needs "
                "track_running_stats=True"
            )
    modes = _parents_modes(model)
    for layer in layers.values():
        freeze_layer(layer, parameters, modes.get(layer))
    return model


def unfreeze(model: _Model) -> _Model:
    """Restores what :func:`freeze` changed, in place, and returns the model."""
    layers, modes = _layers(model), _parents_modes(model)
    for layer in layers.values():
        unfreeze_layer(layer, modes.get(layer))
    return model


def guard_statistics(model: _Model, enabled: bool = True) -> _Model:
    """Keeps checkpointing's reruns and overflowed batches out of the running statistics.

    A batch that activation checkpointing reruns is counted once. A channel whose batch statistics
    are not finite keeps its running statistics, though its output is still NaN. Changes the model
    in place and returns it.
    """
    check_flag("enabled", enabled)
    layers = _layers(model)
    for name, layer in layers.items():
        if enabled and isinstance(layer, LazyModuleMixin):
            raise ValueError(f"cannot guard {name}: it is lazy, so run the model once first")
    for layer in layers.values():
        change_setting(layer, Guard, Guard() if enabled else None)
    return model


def _layers(model: nn.Module) -> dict[str, BatchNormBase]:
    check_model(model)
    named = model.named_modules()
    return {name or "the layer": each for name, each in named if isinstance(each, BatchNormBase)}


def _parents_modes(model: nn.Module) -> dict[nn.Module, bool]:
    return {child: parent.training for parent in model.modules() for child in parent.children()}
