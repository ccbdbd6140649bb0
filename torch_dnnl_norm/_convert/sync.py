"""Adapters for stock SyncBatchNorm layers, and the conversion of other layers into ours."""

import copy
import sys
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from .._batch_norm.modules import FusedBatchNorm
from .._sync.layer import SyncBatchNorm
from .adapter import Adapter
from .classes import check_model, converted_class, stock_class
from .site import RUNNERS, OwnSite
from .torch_nn import _run_our_layer as run_sync_layer

# What makes a layer of ours behave as a stock one.
_AS_STOCK = {
    **{"activation": None, "negative_slope": 0.01, "inplace": False, "_given_flags": 0},
    **{"_frozen": False, "_needs_residual": False, "_stock_layout": True},
}
_PLAIN_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward, FusedBatchNorm.forward)
_TIMM = "timm.layers.norm_act"


# Class attributes leave the instance as it was, for revert and for pickle.
_Converted: Any = type("_Converted", (SyncBatchNorm,), _AS_STOCK)


def _norm_act_sites(layer: Any) -> tuple[OwnSite, ...]:
    return (OwnSite(layer, layer.act, (getattr(layer, "drop", None),)),)


class _ConvertedWithActivation(_Converted):
    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return super().forward(x)
        if not hasattr(self, "act"):
            x = super().forward(x)
            return self.drop(x) if hasattr(self, "drop") else x
        return _norm_act_sites(self)[0].run_with(run_sync_layer, x)


ADAPTERS = {
    "torch.nn.modules.batchnorm.SyncBatchNorm": Adapter(
        {"forward": _Converted.forward}, runner=run_sync_layer, is_norm=True, base=_Converted
    ),
    f"{_TIMM}.SyncBatchNormAct": Adapter(
        {"forward": _ConvertedWithActivation.forward},
        {"forward": "f25e4de9d3c6"},
        _norm_act_sites,
        is_norm=True,
        base=_ConvertedWithActivation,
    ),
}
RUNNERS[SyncBatchNorm] = run_sync_layer


def _synchronized_class(name: str, layer: Any) -> type:
    from .registry import adapter_for  # That lists this file's adapters.

    stock = stock_class(type(layer))
    if issubclass(stock, SyncBatchNorm):
        return stock
    if isinstance(layer, LazyModuleMixin):
        problem = "it is lazy, so run the model once first"
    elif is_parametrized(layer) or "forward" in vars(layer):
        problem = "its parametrization or replaced forward would be lost"
    elif stock.forward in _PLAIN_FORWARDS:
        return SyncBatchNorm
    else:
        problem = "it has a forward of its own, which would be lost"
        if stock.__module__ == _TIMM and adapter_for(stock) is not None:
            twin = sys.modules[_TIMM].SyncBatchNormAct
            if (adapter := adapter_for(twin)) is not None:
                return converted_class(twin, adapter)
    raise TypeError(f"cannot synchronize {name or 'the layer'} ({stock.__name__}): {problem}")


def synchronize(model: Any, group: Any) -> nn.Module:
    """Changes the class of each layer, so that hooks, sharing and references to it all hold."""
    check_model(model)
    if isinstance(model, _BatchNorm):  # Stock too leaves a lone layer as it is.
        state, model = vars(model), object.__new__(type(model))
        for name, value in state.items():
            vars(model)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    layers = [(n, m) for n, m in model.named_modules() if isinstance(m, _BatchNorm)]
    classes = [_synchronized_class(name, layer) for name, layer in layers]
    for (_, layer), cls in zip(layers, classes, strict=True):
        if cls is SyncBatchNorm and not issubclass(stock_class(type(layer)), FusedBatchNorm):
            vars(layer).update(_AS_STOCK)
        layer.__class__ = cls
        layer.process_group = group
    return model


SyncBatchNorm._synchronize = synchronize
