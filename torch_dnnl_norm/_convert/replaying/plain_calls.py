"""Records the calls that run none of the program's code: torch's operations and a few built-ins."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core import torch_private
from ..running.callees import Callee
from ..running.executors import Args, Kwargs
from ..running.purity import TENSORS
from .check import MISSING
from .operations import GROWING, Operations, raising_is_unrecordable
from .symbols import MethodOfVariable, Unrecordable, Variable, is_data, is_literal

LISTINGS = (nn.ModuleDict.items, nn.ModuleDict.keys, nn.ModuleDict.values)
_ITERATORS = (enumerate, zip, reversed)
_MODES = (torch.is_grad_enabled, torch.jit.is_scripting, torch.jit.is_tracing)
_ARITHMETIC = (len, min, max, abs, round, int, float, range, math.ceil, math.floor, math.sqrt)


def is_among(function: object, functions: Sequence[object]) -> bool:
    return any(function is each for each in functions)


def is_usage_log(function: object) -> bool:
    """torchvision calls this in its functions, as in EfficientNet's stochastic depth."""
    name = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return name == ("torchvision.utils", "_log_api_usage_once")


def call_plainly(
    operations: Operations, function: Any, known: Callee, args: Args, kwargs: Kwargs
) -> Any:
    if type(function) is MethodOfVariable and function.receiver.is_list:
        receiver = function.receiver.name
        for item in _added_to_list(operations, function.name, args, kwargs):
            _write(operations, f"{receiver}.append", known, [item], {})
        return None
    if type(owner := getattr(function, "__self__", None)) is list:  # Only the recording has it.
        return owner.extend(_added_to_list(operations, function.__name__, args, kwargs))
    if type(function) is MethodOfVariable:
        return _write(operations, f"{function.receiver.name}.{function.name}", known, args, kwargs)
    if _is_torch_operation(function) and not is_literal([*args, *kwargs.values()]):
        return _write(operations, operations.symbols.source(function), known, args, kwargs)
    if not kwargs and (result := _look(operations, function, args)) is not MISSING:
        return result
    raise Unrecordable(f"it calls {getattr(function, '__qualname__', 'an object')}")


def _added_to_list(operations: Operations, name: str, args: Args, kwargs: Kwargs) -> Iterable[Any]:
    if (
        name not in GROWING
        or len(args) != 1
        or kwargs
        or (name == "append" and type(args[0]) is list)
    ):
        raise Unrecordable("it changes a list in an unusual way")
    return args if name == "append" else operations.items(args[0])


def _write(
    operations: Operations, callee: str, known: Callee, args: Args, kwargs: Kwargs
) -> Variable:
    if not is_data([*args, *kwargs.values()]):
        raise Unrecordable("it hands torch something other than tensors and numbers")
    call = f"{callee}({operations.symbols.arguments(args, kwargs)})"
    return operations.script.assign(call, is_tensor=known.role == "activation")


def _is_torch_operation(function: object) -> bool:
    """Whether it is a function of `torch` or `F`, which only computes with what it is given."""
    if type(function) is FunctionType:
        module = function.__globals__.get("__name__")
        return module in (
            F.__name__,
            torch.functional.__name__,
            torch_private.DISPATCHED_ON_A_FLAG,
        ) or (function is torch_private.traceable_assert)
    if type(function) is not BuiltinFunctionType:
        return False
    return any(vars(space).get(function.__name__) is function for space in (torch, F))


def _look(operations: Operations, function: Any, args: Args) -> Any:
    """The result of a function that only looks at its arguments, or else MISSING."""
    check, first = operations.check, args[0] if args else None
    if is_among(function, _MODES) and not args:
        return check.result_of(function)
    if is_among(function, _ITERATORS):
        lists = [each if type(each) is int else operations.items(each) for each in args]
        with raising_is_unrecordable():
            return function(*lists)
    if is_among(function, LISTINGS) and len(args) == 1 and isinstance(first, nn.ModuleDict):
        check.note_children(first)
        return list(function(first))
    if is_among(function, (getattr, hasattr)) and isinstance(first, nn.Module):
        return _look_up(operations, function, *args)
    if is_among(function, (isinstance, issubclass)) and len(args) == 2 and _are_classes(args[1:]):
        return _test_class(operations, function, first, args[1])
    if function is len and len(args) == 1 and isinstance(first, list | tuple | nn.Module):
        return len(list(operations.items(first)))
    if is_among(function, _ARITHMETIC):
        return operations.apply(function, *args)
    if function is list and len(args) == 1 and type(first) is Variable:
        return replace(operations.apply(list, first), is_list=True)
    if is_among(function, (list, tuple)) and len(args) == 1:
        return function(operations.items(first))
    return None if is_usage_log(function) else MISSING


def _look_up(operations: Operations, function: Any, module: nn.Module, *rest: Any) -> Any:
    if not (rest and type(rest[0]) is str and len(rest) <= (1 if function is hasattr else 2)):
        return MISSING
    found = operations.check.attribute(module, rest[0])
    if function is hasattr:
        return found is not MISSING
    return rest[1] if found is MISSING and len(rest) == 2 else found


def _are_classes(items: Sequence[object]) -> bool:
    """Whether they are classes, or tuples of classes, that run no code of the program's."""
    return all(
        _are_classes(each) if type(each) is tuple else type(each) is type or each is Tensor
        for each in items
    )


def _test_class(operations: Operations, function: Any, subject: object, classes: Any) -> Any:
    with raising_is_unrecordable():
        if type(subject) is not Variable:
            return function(subject, classes)
        answers = {issubclass(cls, classes) for cls in TENSORS}
    is_known = function is isinstance and subject.is_tensor and len(answers) == 1
    if is_known:
        return answers.pop()
    source = operations.symbols.source
    return operations.script.assign(f"{source(function)}({subject.name}, {source(classes)})")
