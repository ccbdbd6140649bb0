"""Tells which operations run none of the program's own code. A norm may wait during those."""

from collections import OrderedDict
from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..._batch_norm.state import is_frozen
from ..._core import torch_private
from ..._core.torch_private import CALL, call_methods, constant_when_traced
from ..._statistics.freezing import call_frozen
from ..._statistics.guarding import call_guarded

_STOCK_CALL = call_methods(nn.Module)
SCALARS = (type(None), bool, int, float, str, type(...), torch.Size, torch.dtype, torch.device)
TENSORS = (Tensor, nn.Parameter)
_CONTAINERS: Any = (list, tuple, dict, OrderedDict, range, type({}.items()), type({}.values()))
_MODULE_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Module)
_SPECIAL = "__bool__", "__len__", "__iter__", "__getitem__"
LISTING_METHODS = _SPECIAL[1:]
_CONTAINER_METHODS = attrgetter(*LISTING_METHODS)
_STOCK_CONTAINERS = list(map(_CONTAINER_METHODS, _MODULE_CONTAINERS[:3]))


@constant_when_traced
def has_stock_call(cls: type[nn.Module]) -> bool:
    """Whether calling an instance runs torch's own `__call__`. torch.fx patches that to trace."""
    return call_methods(cls) == _STOCK_CALL


def only_runs_forward(module: nn.Module) -> bool:
    """Whether calling it runs no hook or override. Freezing and the guard do not count as such."""
    if torch_private.is_hooked(module) or not has_stock_call(type(module)):
        return False
    call = getattr(module, CALL)
    if not isinstance(call, partial):
        return CALL not in module.__dict__
    is_ours = call.func is call_frozen or call.func is call_guarded
    return is_ours and not (module.training and is_frozen(module))


@constant_when_traced
def is_plain_container(cls: type) -> bool:
    """Whether indexing, iterating and testing an instance only reads what it holds."""
    if cls in _CONTAINERS or cls in _MODULE_CONTAINERS:
        return True
    if issubclass(cls, _MODULE_CONTAINERS[:3]):
        return not hasattr(cls, "__bool__") and has_stock_listing(cls)
    return issubclass(cls, nn.Module) and not any(hasattr(cls, name) for name in _SPECIAL)


def has_stock_listing(cls: type) -> bool:
    """Whether a container of modules is measured, iterated and indexed by torch's own methods."""
    return _CONTAINER_METHODS(cls) in _STOCK_CONTAINERS


@constant_when_traced
def place_of_method(cls: type, name: str, after: type | None = None) -> int | None:
    """The index in `cls.__mro__` at which `name` is found, if that is a plain function."""
    bases = cls.__mro__
    if after is not None and after not in bases:
        return None
    for index in range(0 if after is None else bases.index(after) + 1, len(bases)):
        if name in (members := bases[index].__dict__):
            return index if type(members[name]) is FunctionType else None
    return None


@constant_when_traced
def is_plain_attribute(cls: type[Any], name: str) -> bool:
    """Whether reading it from an instance runs no property or `__getattr__` of the program's."""
    if cls is ModuleType or cls in TENSORS or cls in SCALARS or cls in _CONTAINERS:
        return True
    if cls.__getattribute__ not in (object.__getattribute__, SimpleNamespace.__getattribute__):
        return False
    if getattr(cls, "__getattr__", None) not in (None, nn.Module.__getattr__):
        return False
    for base in cls.__mro__:
        if name in base.__dict__:
            kind = type(base.__dict__[name])
            plain = FunctionType, BuiltinFunctionType, staticmethod
            return kind in plain or not hasattr(kind, "__get__")
    return True
