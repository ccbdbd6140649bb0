"""Copies a model that deepcopy would refuse, or would leave tied to its original."""

import copy
import gc
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

Memo = dict[int, Any]


def copy_model(model: nn.Module) -> nn.Module:
    memo = _stand_ins(model)
    duplicate = copy.deepcopy(model, memo)
    for module in duplicate.modules():
        attributes = vars(module)
        for table in attributes, *(each for each in attributes.values() if isinstance(each, dict)):
            for name, value in list(table.items()):
                if isinstance(value, FunctionType):
                    table[name] = _redirected(value, memo)
    return duplicate


def _stand_ins(model: nn.Module) -> Memo:
    """Tensors from an earlier forward are detached, and locks, files and the like are shared."""
    memo: Memo = {}
    seen = {id(model)}
    pending: list[Any] = [model]
    while pending:
        for each in gc.get_referents(pending.pop()):
            if id(each) in seen or isinstance(each, type | FunctionType):
                continue
            seen.add(id(each))
            if isinstance(each, Tensor):
                if not each.is_leaf:
                    memo[id(each)] = each.detach().clone()
            elif _refuses_copies(each):
                memo[id(each)] = each
            else:
                pending.append(each)
    return memo


def _refuses_copies(value: Any) -> bool:
    if isinstance(value, nn.Module | dict | list | tuple) or hasattr(type(value), "__deepcopy__"):
        return False
    try:
        value.__reduce_ex__(4)
    except Exception:  # Each library has an error of its own for this.
        return True
    return False


def _redirected(value: Any, memo: Memo) -> Any:
    """A hook or a patched forward that closes over parts of the model gets the copy's instead."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in memo:
        return MethodType(value.__func__, memo[id(value.__self__)])
    if not isinstance(value, FunctionType):
        return value
    memo[id(value)] = value  # It may close over itself.
    cells = tuple(_redirected_cell(cell, memo) for cell in value.__closure__ or ())
    defaults = tuple(_redirected(each, memo) for each in value.__defaults__ or ())
    before = *(value.__closure__ or ()), *(value.__defaults__ or ())
    if any(new is not old for new, old in zip((*cells, *defaults), before, strict=True)):
        function = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
        function.__kwdefaults__ = value.__kwdefaults__
        vars(function).update({name: _redirected(v, memo) for name, v in vars(value).items()})
        memo[id(value)] = function
    return memo[id(value)]


def _redirected_cell(cell: CellType, memo: Memo) -> CellType:
    if cell == CellType():  # It is empty.
        return cell
    contents = _redirected(cell.cell_contents, memo)
    return cell if contents is cell.cell_contents else CellType(contents)
