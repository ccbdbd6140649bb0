"""Turns a model's BatchNorm layers into our SyncBatchNorm."""

import copy

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .._batch_norm.modules import FusedBatchNorm
from .._core.checks import check_model
from .._core.torch_private import BatchNormBase
from .._overlay import copy_settings, has_foreign
from .exchange import ProcessGroup
from .stand_ins import AS_STOCK, is_timms, set_class, stand_in, stock_class, timm_class

_PLAIN_FORWARDS = (BatchNormBase.forward, nn.SyncBatchNorm.forward, FusedBatchNorm.forward)


def _synchronized_class(name: str, layer: nn.Module, ours: type) -> type:
    stock = stock_class(layer)
    if issubclass(stock, ours):
        return stock
    if isinstance(layer, LazyModuleMixin):
        problem = "it is lazy, so run the model once first"
    elif is_parametrized(layer) or has_foreign(layer, "forward"):
        problem = "its parametrization or replaced forward would be lost"
    elif stock.forward in _PLAIN_FORWARDS:
        return ours
    elif is_timms(stock, "BatchNormAct2d") or is_timms(stock, "SyncBatchNormAct"):
        return stand_in(timm_class("SyncBatchNormAct"), ours)
    else:
        problem = "it has a forward of its own, which would be lost"
    raise TypeError(f"cannot synchronize {name or 'the layer'} ({stock.__name__}): {problem}")


def synchronize(model: nn.Module, process_group: ProcessGroup, ours: type) -> nn.Module:
    """Changes the class of each layer, so that hooks, sharing and references to it all hold."""
    check_model(model)
    if isinstance(model, BatchNormBase):  # Stock too leaves a lone layer as it is.
        original, model = model, object.__new__(type(model))
        for name, value in vars(original).items():
            vars(model)[name] = copy.copy(value) if isinstance(value, dict | set) else value
        copy_settings(original, model)
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, BatchNormBase)]
    classes = [_synchronized_class(name, layer, ours) for name, layer in layers]
    for (_, layer), cls in zip(layers, classes, strict=True):
        if cls is ours and not issubclass(stock_class(layer), FusedBatchNorm):
            vars(layer).update(AS_STOCK)
        set_class(layer, cls)
        copy_settings(layer, layer)  # For what depends on its class.
        layer.process_group = process_group  # type: ignore[assignment]
    return model
