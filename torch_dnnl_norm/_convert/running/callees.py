"""What is known of the functions that a program calls. Anything else is called as written."""

import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._batch_norm.modules import FusedBatchNorm
from ..._core.activations import SPELLINGS, Activation, Spelling
from ..._core.torch_private import BatchNormBase, constant_when_traced
from ..._sync import SyncBatchNorm
from ..deriving import METADATA
from .frozen import Frozen, probe

_Result = TypeVar("_Result")

# With the function that each calls.
CONVOLUTIONS: dict[type[nn.Module], str] = {
    nn.Linear: "linear",
    **{getattr(nn, f"Conv{rank}d"): f"conv{rank}d" for rank in (1, 2, 3)},
    **{getattr(nn, f"ConvTranspose{rank}d"): f"conv_transpose{rank}d" for rank in (1, 2, 3)},
}
# Each only reads its arguments, and returns a new tensor.
_MAKERS = (
    *(F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(F.max_pool1d, F.max_pool2d, F.max_pool3d, F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
    *(F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d, F.linear, F.pad),
    *(F.interpolate, torch.cat, torch.concat, torch.sigmoid, torch.tanh, torch.zeros_like),
)
# Each only reads its arguments.
_READERS = (
    *(len, isinstance, min, max, int, range, torch.jit.is_scripting, torch.is_grad_enabled),
    *("view", "reshape", "permute", "transpose", "contiguous", "expand_as", "mean", "sigmoid"),
)
# With the rank that each takes without a warning.
DROPOUTS = {F.dropout: None, F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}
_ROLES: dict[str, tuple[Any, ...]] = {
    "stock_layer": (BatchNormBase.forward,),
    "our_layer": (FusedBatchNorm.forward, SyncBatchNorm.forward),
    "batch_norm": (F.batch_norm,),
    "lrn": (F.local_response_norm,),
    "add": (torch.add, "add", "add_"),
    "dropout": tuple(DROPOUTS),
    "convolution": tuple(cls.forward for cls in CONVOLUTIONS),
    "maker": _MAKERS,
    "reader": _READERS,
    "metadata": METADATA,
    "getattr": (getattr, hasattr),
    "iterator": (enumerate, zip, reversed, nn.Module.children, nn.Module.named_children),
}
_GRAD_MODE_WRAPPER = torch.no_grad()(probe).__code__


class Callee(NamedTuple):
    role: str | None = None
    spellings: tuple[tuple[Activation, Spelling], ...] = ()
    frozen: Frozen | None = None
    method: tuple[type, str] | None = None  # What an entry stands in for.
    may_derive: bool = False


UNKNOWN_CALLEE = Callee()


def _is_stock(function: Any) -> bool:
    """Whether nobody had patched it before we were imported."""
    if type(function) is FunctionType:
        return function.__globals__["__name__"].split(".")[0] in ("torch", "torch_dnnl_norm")
    return isinstance(function, BuiltinFunctionType | str | type)


KNOWN = {each: Callee(role) for role, group in _ROLES.items() for each in group if _is_stock(each)}
for _name, _spelling in SPELLINGS:
    if _is_stock(_spelling.callee):
        _others = KNOWN.get(_spelling.callee, UNKNOWN_CALLEE).spellings
        KNOWN[_spelling.callee] = Callee("activation", (*_others, (_name, _spelling)))
_BUILTINS = tuple(each for each in KNOWN if type(each) is BuiltinFunctionType)
TENSOR_METHODS = tuple(name for name in KNOWN if isinstance(name, str))

# Other Python functions, by the id of their code. Holding the code keeps its id unique.
_BY_CODE: dict[int, tuple[CodeType, Callee]] = {}


def register_entry(entry: FunctionType, cls: type, name: str) -> None:
    """Has derived code call `cls`'s method `name` in place of `entry`."""
    _BY_CODE[id(entry.__code__)] = entry.__code__, Callee(method=(cls, name))


def _look_up(function: Any) -> Callee:
    if (callee := KNOWN.get(function)) is not None:
        return callee
    if type(function) is not FunctionType:
        return UNKNOWN_CALLEE
    code = function.__code__
    if id(code) not in _BY_CODE:
        frozen = probe(function)
        callee = (
            Callee("frozen", frozen=frozen)
            if frozen
            else Callee(may_derive=_is_model_code(function))
        )
        _BY_CODE[id(code)] = code, callee
    return _BY_CODE[id(code)][1]


def _is_model_code(function: FunctionType) -> bool:
    """Much of torch may not be entered: a checkpoint, for one, must rerun just what it ran."""
    module = str(function.__globals__.get("__name__"))
    if (
        module.startswith(("torch.nn.modules.", "torch.ao.nn."))
        or function.__code__ is _GRAD_MODE_WRAPPER
    ):
        return module != nn.Module.__module__
    if module.startswith("torch_dnnl_norm._convert."):
        return True
    package = module.split(".")[0]
    return package not in ("torch", "torch_dnnl_norm") and package not in sys.stdlib_module_names


def describe(function: Any) -> Callee:
    if type(function) not in (FunctionType, BuiltinFunctionType, str, type):
        return UNKNOWN_CALLEE
    if not is_dynamo_compiling():
        return _look_up(function)
    # A bound one, such as an autograd.Function's apply, is no constant to Dynamo.
    if type(function) is BuiltinFunctionType and not any(function is each for each in _BUILTINS):
        return UNKNOWN_CALLEE
    return constant(_look_up, function)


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
