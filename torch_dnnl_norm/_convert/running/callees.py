"""What is known of the functions that a program calls. Anything else is called as written."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    SimpleNamespace,
)
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core import torch_private
from ..._core.activations import SPELLINGS, Activation, Spelling
from ..._core.additions import ADDS
from ..._core.stock_operators.calls import CASTS, METADATA, Effect, never_writing
from ..._core.torch_private import CONVOLVE, InstanceNormBase, constant_when_traced
from ..._overlay import relayed
from .norms import KINDS, Kind

_Result = TypeVar("_Result")


# A function, or the name of a tensor method.
Function = Callable[..., Any] | str
Spellings = tuple[tuple[Activation, Spelling], ...]
Role = Literal[
    "entry",  # It stands in for a method of a converted module.
    "layer",  # A stock layer's forward that only hands its attributes to a function of F's.
    "norm",
    "activation",
    "add",
    "identity",
    "dropout",
    "cast",
    "convolution",  # The forward of a convolution or a linear layer.
    "maker",  # It only reads its arguments, and returns a new tensor.
    "reader",  # It only reads its arguments, and may return a view of one.
    "metadata",  # It reads what a norm's output shares with its input, such as the shape.
    "getattr",
    "iterator",
]


class Callee(NamedTuple):
    """What is known of a function. Its role names the rule for a call of it."""

    role: Role | None = None
    may_derive: bool = False  # It has no role, and is a model's code that derived code may enter.
    kind: Kind | None = None  # Of a norm.
    spellings: Spellings = ()  # Of an activation.
    rank: int | None = None  # Of the inputs that a dropout takes without a warning. None for any.
    name: str = ""  # Of an entry's method, or of the function of F's that a layer calls.
    attributes: tuple[str, ...] = ()  # Those that a layer hands to that function.


class Reliance(NamedTuple):
    """A function of torch's that a known function looks up by name, and that can be patched."""

    namespace: Mapping[str, Any]
    name: str
    stock: object  # None if it had been patched before we were imported.


UNKNOWN_CALLEE = Callee()

CONVOLUTIONS: tuple[type[nn.Module], ...] = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_MAKERS = [each for each in never_writing(Effect.MAKES) if not isinstance(each, str)]
_READERS = (
    *(len, isinstance, min, max, int, range, torch.jit.is_scripting, torch.is_grad_enabled),
    *never_writing(Effect.MAKES),
    *never_writing(Effect.READS),
)
_DROPOUTS = {F.dropout: None, F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}
# What Python calls for each operator that a norm may take in.
OPERATOR_METHODS = {
    "Add": ("__add__", "__radd__", "__iadd__"),
    "Sub": ("__sub__", "__rsub__"),
    "Mult": ("__mul__", "__rmul__"),
    "Div": ("__truediv__", "__rtruediv__"),
}


def _is_stock(function: object) -> bool:
    """Whether nobody had patched it before we were imported."""
    if type(function) is FunctionType:
        return function.__globals__["__name__"].split(".")[0] in ("torch", "torch_dnnl_norm")
    return isinstance(function, BuiltinFunctionType | MethodDescriptorType | str | type)


def _functions() -> Iterator[tuple[Any, Callee]]:
    """A function that comes twice has the later role."""
    roles: dict[Role, Iterable[object]] = {
        "reader": _READERS,
        "maker": _MAKERS,
        "add": ADDS,
        "convolution": [cls.forward for cls in CONVOLUTIONS],
        "identity": (nn.Identity.forward,),
        "cast": CASTS,
        "metadata": METADATA,
        "getattr": (getattr, hasattr),
        "iterator": (enumerate, zip, reversed, nn.Module.children, nn.Module.named_children),
    }
    yield from ((each, Callee(role)) for role, callees in roles.items() for each in callees)
    yield from ((function, Callee("norm", kind=kind)) for function, kind in KINDS.items())
    yield from ((function, Callee("dropout", rank=rank)) for function, rank in _DROPOUTS.items())
    for callee in dict.fromkeys(spelling.callee for _, spelling in SPELLINGS):
        spellings = tuple((name, each) for name, each in SPELLINGS if each.callee == callee)
        yield callee, Callee("activation", spellings=spellings)


def _layers() -> Iterator[tuple[Any, Callee]]:
    """The activations and dropouts whose forward needs no deriving, since it is one known call."""
    for cls in vars(nn).values():
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            continue
        # For ``F.relu(input, inplace=self.inplace)``, the names are F, relu and inplace.
        names = cls.forward.__code__.co_names if _is_stock(cls.forward) else ()
        if len(names) < 2 or names[0] != "F":
            continue
        _, function, *attributes = names
        known = KNOWN.get(vars(F).get(function), UNKNOWN_CALLEE)
        takes_them = any(attributes == list(each.defaults) for _, each in known.spellings)
        if takes_them or (known.role == "dropout" and attributes == ["p", "training", "inplace"]):
            yield cls.forward, Callee("layer", name=function, attributes=tuple(attributes))


KNOWN = {function: callee for function, callee in _functions() if _is_stock(function)}
KNOWN |= dict(_layers())
_BUILTINS = tuple(each for each in KNOWN if type(each) is BuiltinFunctionType)
TENSOR_METHODS = frozenset(name for name in KNOWN if isinstance(name, str))


def _places(function: object) -> Iterator[tuple[Mapping[str, Any], str]]:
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
    if function is InstanceNormBase.forward:  # It reaches these through its own methods.
        yield from ((vars(F), "instance_norm"), *_places(F.instance_norm))
    for cls in CONVOLUTIONS:
        if function is cls.forward and CONVOLVE in vars(cls):
            yield from ((vars(cls), CONVOLVE), (vars(F), cls.__name__.lower().replace("vt", "v_t")))


def _as_shipped(space: Mapping[str, Any], name: str) -> Reliance:
    return Reliance(space, name, space.get(name) if _is_stock(space.get(name)) else None)


_RELIANCES = {
    function: tuple({(id(s), n): _as_shipped(s, n) for s, n in _places(function)}.values())
    for function in (*KNOWN, *OPERATOR_METHODS)
}


def reliances(function: object) -> tuple[Reliance, ...]:
    """What must be unpatched for the rule of the known `function` to hold."""
    return _RELIANCES[function]


@constant_when_traced
def patch_within(function: object) -> str | None:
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
    _BY_CODE[id(entry.__code__)] = entry.__code__, Callee("entry", name=name)


def describe(function: object) -> Callee:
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
    _, callee = found
    return callee


def _is_model_code(function: FunctionType) -> bool:
    """Whether derived code may enter it. Of torch's own code, that is only the layers'.

    The rest may rely on running as written. A checkpoint, for one, must rerun just what it ran.
    """
    module = str(function.__globals__.get("__name__"))
    if any(function.__code__ is each for each in _MODE_WRAPPERS):
        return True
    if module.startswith(("torch.nn.modules.", "torch.ao.nn.")):
        return module != nn.Module.__module__
    if module == "torch_dnnl_norm._sync.stand_ins":
        return True
    package = module.split(".")[0]
    return package not in ("torch", "torch_dnnl_norm") and package not in sys.stdlib_module_names


def describe_while_traced(function: object) -> Callee:
    if type(function) not in (FunctionType, BuiltinFunctionType, str, type):
        return UNKNOWN_CALLEE
    # Dynamo cannot take a bound built-in, such as an autograd.Function's apply, for a constant.
    if type(function) is BuiltinFunctionType and not any(function is each for each in _BUILTINS):
        return UNKNOWN_CALLEE
    return constant(describe, function)


_constants = SimpleNamespace()


def constant(compute: Callable[[Any], _Result], argument: Any) -> _Result:
    """`compute(argument)`, of which Dynamo sees only the result."""
    return getattr(_constants, _publish(compute, argument))


@constant_when_traced
def _publish(compute: Callable[[Any], object], argument: object) -> str:
    # The result goes in an attribute. Dynamo would guard on all of a dictionary, and so would
    # compile again whenever that grew.
    name = f"of_{id(compute)}_{argument if isinstance(argument, str) else id(argument)}"
    if not hasattr(_constants, name):
        vars(_constants).update({name: compute(argument), f"{name}_argument": argument})
    return name
