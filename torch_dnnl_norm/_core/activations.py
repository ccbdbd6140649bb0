"""The table of activations: their names, their stock forms, and how programs spell them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from .torch_private import constant_when_traced

Activation: TypeAlias = Literal[
    "relu", "leaky_relu", "relu6", "silu", "hardswish", "gelu", "gelu_tanh", "mish", "elu", "prelu"
]
DEFAULT_SLOPE = 0.01

StockForm: TypeAlias = Callable[[Tensor, float | Tensor], Tensor]


class Spelling(NamedTuple):
    """A stock function, or the name of a tensor method, that can compute an activation.

    One whose name ends in an underscore works in place.
    """

    callee: Callable[..., Tensor] | str
    defaults: Mapping[str, object] = {}  # The parameters after the input, in order.
    required: Mapping[str, object] = {}  # The values that some of them must have.

    @property
    def in_place(self) -> bool:
        return _ends_in_underscore(self.callee)


class Row(NamedTuple):
    stock_form: StockForm
    gated: bool  # One bit per element decides the gradient. Otherwise backward needs `z`.
    spellings: tuple[Spelling, ...]
    # For one that is not gated: stock's in-place form, if its backward needs only its result.
    from_result: Callable[[Tensor], Tensor] | None
    # Stock makes its result with `empty_like`, unlike most pointwise operators.
    keeps_strides: bool


class Recognized(NamedTuple):
    activation: Activation
    slope: Any  # Whatever the program passed.
    in_place: bool


ROWS: dict[Activation, Row] = {}


def _row(
    name: Activation,
    *spellings: Spelling,
    gated: bool,
    from_result: Callable[[Tensor], Tensor] | None = None,
    keeps_strides: bool = False,
) -> Callable[[StockForm], StockForm]:
    """Adds a row for the function below it, which must be TorchScript."""

    def add(stock_form: StockForm) -> StockForm:
        ROWS[name] = Row(stock_form, gated, spellings, from_result, keeps_strides)
        return stock_form

    return add


_INPLACE = {"inplace": False}
_LIMITS, _ZERO_TO_SIX = {"min_val": -1, "max_val": 1}, {"min_val": 0, "max_val": 6}


@_row(
    "relu",
    Spelling(F.relu, _INPLACE),
    *(Spelling(torch.relu), Spelling(torch.relu_), Spelling("relu"), Spelling("relu_")),
    gated=True,
)
def _relu(z: Tensor, slope: float | Tensor) -> Tensor:
    return F.relu(z)


@_row(
    "leaky_relu",
    Spelling(F.leaky_relu, {"negative_slope": DEFAULT_SLOPE} | _INPLACE),
    Spelling(F.leaky_relu_, {"negative_slope": DEFAULT_SLOPE}),
    gated=True,
)
def _leaky_relu(z: Tensor, slope: float | Tensor) -> Tensor:
    assert not isinstance(slope, Tensor)
    return F.leaky_relu(z, slope)


@_row(
    "relu6",
    Spelling(F.relu6, _INPLACE),
    Spelling(F.hardtanh, _LIMITS | _INPLACE, _ZERO_TO_SIX),
    Spelling(F.hardtanh_, _LIMITS, _ZERO_TO_SIX),
    gated=True,
    keeps_strides=True,
)
def _relu6(z: Tensor, slope: float | Tensor) -> Tensor:
    return F.relu6(z)


@_row("silu", Spelling(F.silu, _INPLACE), gated=False)
def _silu(z: Tensor, slope: float | Tensor) -> Tensor:
    return F.silu(z)


@_row("hardswish", Spelling(F.hardswish, _INPLACE), gated=False)
def _hardswish(z: Tensor, slope: float | Tensor) -> Tensor:
    return F.hardswish(z)


_EXACT = {"approximate": "none"}


@_row("gelu", Spelling(F.gelu, _EXACT, _EXACT), gated=False)
def _gelu(z: Tensor, slope: float | Tensor) -> Tensor:
    return F.gelu(z)


@_row("gelu_tanh", Spelling(F.gelu, _EXACT, {"approximate": "tanh"}), gated=False)
def _gelu_tanh(z: Tensor, slope: float | Tensor) -> Tensor:
    return F.gelu(z, approximate="tanh")


@_row("mish", Spelling(F.mish, _INPLACE), gated=False)
def _mish(z: Tensor, slope: float | Tensor) -> Tensor:
    return F.mish(z)


_ALPHA = {"alpha": 1.0}


@_row(
    "elu",
    Spelling(F.elu, _ALPHA | _INPLACE, _ALPHA),
    Spelling(F.elu_, _ALPHA, _ALPHA),
    gated=False,
    from_result=F.elu_,
)
def _elu(z: Tensor, slope: float | Tensor) -> Tensor:
    return F.elu(z)


_WEIGHT = {"weight": None}


@_row(
    "prelu", Spelling(F.prelu, _WEIGHT), Spelling("prelu", _WEIGHT), gated=False, keeps_strides=True
)
def _prelu(z: Tensor, slope: float | Tensor) -> Tensor:
    assert not isinstance(slope, float)
    return F.prelu(z, slope.flatten().type_as(z)).type_as(z)  # Autocast may have narrowed it.


ACTIVATIONS = (None, *get_args(Activation))
GATED = tuple(name for name, row in ROWS.items() if row.gated)
FROM_RESULT = {name: row.from_result for name, row in ROWS.items() if row.from_result}
KEEP_STRIDES = tuple(name for name, row in ROWS.items() if row.keeps_strides)
SPELLINGS = tuple((name, spelling) for name, row in ROWS.items() for spelling in row.spellings)


def check_activation(activation: str | None, *, in_module: bool = False) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"expected activation to be one of {ACTIVATIONS}, but got {activation!r}")
    if in_module and activation == "prelu":
        raise ValueError(
            "a module cannot have activation='prelu', since the slope would change its state dict: "
            "follow it with nn.PReLU, and call dn.convert on the model"
        )


@constant_when_traced
def _ends_in_underscore(callee: Callable[..., Tensor] | str) -> bool:
    return (callee if isinstance(callee, str) else callee.__name__).endswith("_")


def match(
    activation: Activation, spelling: Spelling, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Recognized | None:
    """What `spelling` computes from these arguments, which follow the input, if `activation`."""
    given = spelling.defaults
    if args or kwargs:
        given = {**given, **dict(zip(given, args, strict=False)), **kwargs}
        if len(given) != len(spelling.defaults) or len(args) + len(kwargs) > len(given):
            return None
    for name, value in spelling.required.items():
        if type(given[name]) not in (int, float, str) or given[name] != value:
            return None
    if type(inplace := given.get("inplace", False)) is not bool:
        return None
    in_place = inplace or _ends_in_underscore(spelling.callee)
    slope = given.get("negative_slope", given.get("weight", DEFAULT_SLOPE))
    return Recognized(activation, slope, in_place)


def recognize(callee: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Recognized | None:
    """The activation that a function, or the method of that name, computes from its input."""
    found = (match(name, each, args, kwargs) for name, each in SPELLINGS if each.callee == callee)
    return next(filter(None, found), None)


def _none(z: Tensor, activation: str | None, slope: float | Tensor) -> Tensor:
    if activation is not None:
        raise ValueError(f"unknown activation {activation}")
    return z


def _trying_first(
    row_name: str, stock_form: StockForm, rest: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    # TorchScript can follow a chain of functions, but cannot look one up in a table.
    def activate(
        z: Tensor, activation: str | None, slope: float | Tensor, name: str = row_name
    ) -> Tensor:
        if activation is not None and activation == name:
            return stock_form(z, slope)
        return rest(z, activation, slope)

    return activate


activate: Callable[[Tensor, str | None, float | Tensor], Tensor] = _none
for _name, _entry in ROWS.items():
    activate = _trying_first(_name, _entry.stock_form, activate)
