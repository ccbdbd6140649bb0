"""Moves an existing model onto our kernels, by changing the classes of its modules."""

from typing import TypeVar

from torch import nn

from .classes import check_model, converted_class, rebuild, stock_class
from .registry import adapter_for
from .reports import report

__all__ = ["convert", "rebuild", "report", "revert"]

_Model = TypeVar("_Model", bound=nn.Module)


def convert(model: _Model) -> _Model:
    """Runs `model`'s BatchNorm and LRN layers on our kernels, fused with what follows them.

    Changes the model in place and returns it. Its modules, parameters and buffers stay the same
    objects under the same names. :func:`report` says what was fused.
    """
    check_model(model)
    # Children first: a block's sites can depend on what is inside it.
    for module in reversed(list(model.modules())):
        adapter = adapter_for(type(module))
        if adapter is not None and adapter.applies_to(module):
            module.__class__ = converted_class(stock_class(type(module)), adapter)
    return model


def revert(model: _Model) -> _Model:
    """Undoes :func:`convert` in place, and returns the model. Layers built from ours stay."""
    check_model(model)
    for module in model.modules():
        if (stock := stock_class(type(module))) is not type(module):
            module.__class__ = stock
    return model
