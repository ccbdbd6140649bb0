"""Copies and pickles of modules that need more than the usual way."""

import copy
import weakref
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

_Module = TypeVar("_Module", bound=nn.Module)

# Modules whose pickles must not name this package. A portable module lists its own as it is saved.
IN_PORTABLE_PICKLES: weakref.WeakSet[Any] = weakref.WeakSet()


def deep_copy(module: _Module, memo: dict[int, Any]) -> _Module:
    memo[id(module)] = duplicate = object.__new__(type(module))
    # A parametrized class refuses to give its state, so as to stop pickling.
    state = nn.Module.__getstate__(module) if is_parametrized(module) else module.__getstate__()
    duplicate.__setstate__(copy.deepcopy(state, memo))
    return duplicate
