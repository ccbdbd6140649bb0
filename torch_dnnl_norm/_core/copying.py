"""Deep copies of modules that cannot go the way of their pickles."""

import copy
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

_Module = TypeVar("_Module", bound=nn.Module)


def deep_copy(module: _Module, memo: dict[int, Any]) -> _Module:
    memo[id(module)] = duplicate = object.__new__(type(module))
    # A parametrized class refuses to give its state, so as to stop pickling.
    state = nn.Module.__getstate__(module) if is_parametrized(module) else module.__getstate__()
    duplicate.__setstate__(copy.deepcopy(state, memo))
    return duplicate
