"""Settings for the running statistics of a model's BatchNorm layers, converted or not."""

from typing import TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from .._batch_norm.freezing import freeze_layer, unfreeze_layer
from .._core.torch_private import BatchNormBase
from .classes import check_model, set_guarded

_Model = TypeVar("_Model", bound=nn.Module)


def freeze(model: _Model, parameters: bool = True) -> _Model:
    """Has every BatchNorm in `model` use its running statistics and never update them.

    The layers stay in eval mode whatever ``train()`` is told. Changes the model in place and
    returns it.

    Args:
        parameters: If True, each layer's weight and bias also stop requiring gradients.
    """
    _check_flag("parameters", parameters)
    layers = _layers(model)
    for name, layer in layers.items():
        if layer.running_mean is None or layer.running_var is None:
            raise ValueError(
                f"cannot freeze {name}: it has no running statistics, so it needs "
                "track_running_stats=True"
            )
    for layer in layers.values():
        freeze_layer(layer, parameters)
    return model


def unfreeze(model: _Model) -> _Model:
    """Restores what :func:`freeze` changed, in place, and returns the model."""
    for layer in _layers(model).values():
        unfreeze_layer(layer, model.training or layer is model)
    return model


def guard_statistics(model: _Model, enabled: bool = True) -> _Model:
    """Keeps checkpointing's reruns and overflowed batches out of the running statistics.

    A batch that activation checkpointing reruns is counted once. A channel whose batch statistics
    are not finite keeps its running statistics, though its output is still NaN. Changes the model
    in place and returns it.
    """
    _check_flag("enabled", enabled)
    layers = _layers(model)
    for name, layer in layers.items():
        if enabled and isinstance(layer, LazyModuleMixin):
            raise ValueError(f"cannot guard {name}: it is lazy, so run the model once first")
    for layer in layers.values():
        set_guarded(layer, enabled)
    return model


def _layers(model: nn.Module) -> dict[str, BatchNormBase]:
    check_model(model)
    named = model.named_modules()
    return {name or "the layer": each for name, each in named if isinstance(each, BatchNormBase)}


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"expected {name} to be True or False, but got {value!r}")
