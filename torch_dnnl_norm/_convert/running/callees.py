"""What is known of the functions that a program calls. Anything else is called as written."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core import torch_private
from ..._core.activations import SPELLINGS
from ..._core.additions import ADDS
from ..._core.torch_private import CONVOLVE, InstanceNormBase, constant_when_traced
from ..._overlay import Setting, relayed
from ..deriving import METADATA
from .norms import KINDS

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Derivation(Setting):
    """What running code needs to know of a converted module."""

    key = "_dnnl_norm_conversion"

    entries: tuple[str, ...]  # The methods that run in their derived form.
    recompute: bool = False


class Callee(NamedTuple):
    role: str | None = None
    # For a norm its Kind, for an activation its spellings, for a layer what its forward calls, for
    # dropout the rank that it takes without a warning, and for an entry its name.
    detail: Any = None
    may_derive: bool = False


UNKNOWN_CALLEE = Callee()

CONVOLUTIONS: tuple[type[nn.Module], ...] = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# Each only reads its arguments, and returns a new tensor.
_MAKERS = (
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.max_pool1d, F.max_pool2d, F.max_pool3d, F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
    *(F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d, F.linear, F.pad),
    *(F.interpolate, torch.cat, torch.concat, torch.sigmoid, torch.tanh, torch.zeros_like),
    *(torch.sqrt, torch.rsqrt),
)
# Each only reads its arguments.
_READERS = (
    *(len, isinstance, min, max, int, range, torch.jit.is_scripting, torch.is_grad_enabled),
    *("view", "reshape", "permute", "transpose", "contiguous", "expand_as", "mean", "sigmoid"),
    *("sqrt", "rsqrt", "unsqueeze", "detach"),
)
_CASTS = ("to", "type", "type_as")  # Readers too.
_DROPOUTS = {F.dropout: None, F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}
# What Python calls for each operator that a norm may take in.
OPERATOR_METHODS = {
    "Add": ("__add__", "__radd__", "__iadd__"),
    "Sub": ("__sub__", "__rsub__"),
    "Mult": ("__mul__", "__rmul__"),
    "Div": ("__truediv__", "__rtruediv__"),
}


def _is_stock(function: Any) -> bool:
    """Whether nobody had patched it before we were imported."""
    if type(function) is FunctionType:
        return function.__globals__["__name__"].split(".")[0] in ("torch", "torch_dnnl_norm")
    return isinstance(function, BuiltinFunctionType | MethodDescriptorType | str | type)


def _functions() -> Iterator[tuple[Any, Callee]]:
    roles = {
        "add": ADDS,
        "convolution": [cls.forward for cls in CONVOLUTIONS],
        "identity": (nn.Identity.forward,),
        "maker": _MAKERS,
        "reader": _READERS,
        "cast": _CASTS,
        "metadata": METADATA,
        "getattr": (getattr, hasattr),
        "iterator": (enumerate, zip, reversed, nn.Module.children, nn.Module.named_children),
    }
    yield from ((each, Callee(role)) for role, group in roles.items() for each in group)
    yield from ((function, Callee("norm", kind)) for function, kind in KINDS.items())
    yield from ((function, Callee("dropout", rank)) for function, rank in _DROPOUTS.items())
    for callee in dict.fromkeys(spelling.callee for _, spelling in SPELLINGS):
        spellings = tuple(each for each in SPELLINGS if each[1].callee == callee)
        yield callee, Callee("activation", spellings)


def _layers() -> Iterator[tuple[Any, Callee]]:
    """Those whose forward only hands its attributes to a function. That saves deriving it."""
    for cls in vars(nn).values():
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            continue
        names = cls.forward.__code__.co_names if _is_stock(cls.forward) else ()
        known = KNOWN.get(vars(F).get(names[1])) if names[:1] == ("F",) else None
        if known is None or known.role not in ("activation", "dropout"):
            continue
        is_dropout = known.role == "dropout"
        parameters = ("p", "training", "inplace") if is_dropout else known.detail[0][1].defaults
        if names[2:] == tuple(parameters):
            yield cls.forward, Callee("layer", (names[1], names[2:]))


KNOWN = {function: callee for function, callee in _functions() if _is_stock(function)}
KNOWN |= dict(_layers())
_BUILTINS = tuple(each for each in KNOWN if type(each) is BuiltinFunctionType)
TENSOR_METHODS = frozenset(name for name in KNOWN if isinstance(name, str))


def _places(function: Any) -> Iterator[tuple[Any, str]]:
    """Where a call of `function` looks up the functions that do its work."""
    if isinstance(function, str):
        yield from ((vars(Tensor), name) for name in OPERATOR_METHODS.get(function, [function]))
    if type(function) is not FunctionType:
        return
    names = function.__code__.co_names
    for space in vars(F), vars(torch), vars(torch_private.nn_builtins):
        for name in names:
            if inspect.isroutine(found := space.get(name)) and "torch_function" not in name:
                yield space, name
                if space is vars(F) and "F" in names:
                    yield from _places(found)
    if function is InstanceNormBase.forward:  # By way of its own methods.
        yield from ((vars(F), "instance_norm"), *_places(F.instance_norm))
    for cls in CONVOLUTIONS:
        if function is cls.forward and CONVOLVE in vars(cls):
            yield from ((vars(cls), CONVOLVE), (vars(F), cls.__name__.lower().replace("vt", "v_t")))


def _as_shipped(space: Any, name: str) -> tuple[Any, str, Any]:
    return space, name, space.get(name) if _is_stock(space.get(name)) else None


_RELIANCES = {
    function: tuple({(id(s), n): _as_shipped(s, n) for s, n in _places(function)}.values())
    for function in (*KNOWN, *OPERATOR_METHODS)
}


def reliances(function: Any) -> tuple[tuple[Any, str, Any], ...]:
    """Namespaces, and a name in each, with what that should be."""
    return _RELIANCES[function]


@constant_when_traced
def patch_within(function: Any) -> str | None:
    """The name of a function of torch's that the known `function` calls, if that was replaced."""
    for space, name, stock in _RELIANCES.get(function, ()):
        if space.get(name) is not stock:
            return name
    return None


# Other Python functions, by the id of their code. Holding the code keeps its id unique.
_BY_CODE: dict[int, tuple[CodeType, Callee]] = {}
# Decorators of torch's that only set a mode around the call.
_MODE_WRAPPERS = tuple(
    mode(lambda: None).__code__ for mode in (torch.no_grad(), torch.autocast("cpu", enabled=False))
)


def register_entry(entry: FunctionType, name: str) -> None:
    """Has derived code call the class's method `name` in place of `entry`."""
    _BY_CODE[id(entry.__code__)] = entry.__code__, Callee("entry", name)


def describe(function: Any) -> Callee:
    if type(function) not in (FunctionType, BuiltinFunctionType, str, type):
        return UNKNOWN_CALLEE
    if (callee := KNOWN.get(function)) is not None:
        return callee
    if type(function) is not FunctionType:
        return UNKNOWN_CALLEE
    if (found := _BY_CODE.get(id(code := function.__code__))) is None:
        inner = relayed(function)
        callee = (
            Callee(may_derive=_is_model_code(function)) if inner is function else describe(inner)
        )
        found = _BY_CODE[id(code)] = code, callee
    return found[1]


def _is_model_code(function: FunctionType) -> bool:
    """Much of torch may not be entered: a checkpoint, for one, must rerun just what it ran."""
    module = str(function.__globals__.get("__name__"))
    if any(function.__code__ is each for each in _MODE_WRAPPERS):
        return True
    if module.startswith(("torch.nn.modules.", "torch.ao.nn.")):
        return module != nn.Module.__module__
    if module == "torch_dnnl_norm._sync.stand_ins":
        return True
    package = module.split(".")[0]
    return package not in ("torch", "torch_dnnl_norm") and package not in sys.stdlib_module_names


def describe_while_traced(function: Any) -> Callee:
    if type(function) not in (FunctionType, BuiltinFunctionType, str, type):
        return UNKNOWN_CALLEE
    # A bound one, such as an autograd.Function's apply, is no constant to Dynamo.
    if type(function) is BuiltinFunctionType and not any(function is each for each in _BUILTINS):
        return UNKNOWN_CALLEE
    return constant(describe, function)


_constants = SimpleNamespace()


def constant(compute: Callable[[Any], _Result], argument: Any) -> _Result:
    """`compute(argument)`, of which Dynamo sees only the result."""
    return getattr(_constants, _publish(compute, argument))


@constant_when_traced
def _publish(compute: Callable[[Any], object], argument: object) -> str:
    # Dynamo guards on a whole dictionary, but on just the attributes that it reads.
    name = f"of_{id(compute)}_{argument if isinstance(argument, str) else id(argument)}"
    if not hasattr(_constants, name):
        vars(_constants).update({name: compute(argument), f"{name}_argument": argument})
    return name
