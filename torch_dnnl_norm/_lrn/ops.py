"""Typed calls of LRN's operators. Their schemas, in csrc/ops, describe the arguments."""

import numbers
from typing import NamedTuple

from torch import Tensor

from .._core.checks import real
from .._core.enums import Algorithm
from .._core.library import ops

PUBLIC, FORWARD = ops.lrn, ops._lrn_forward.default
_CONVENTIONS = ("torch", "onnx", "onednn")


class Window(NamedTuple):
    """Every argument but the input, as the operators take them."""

    size: int
    alpha: float
    beta: float
    k: float
    algorithm: int
    convention: str


def checked_window(
    size: int, alpha: float, beta: float, k: float, algorithm: int, convention: str
) -> Window:
    if not isinstance(size, numbers.Integral):
        raise TypeError(f"expected size to be an int, but got {size!r}")
    if size < 1:
        raise ValueError(f"expected size to be at least 1, but got {size}")
    if algorithm not in (Algorithm.LRN_ACROSS_CHANNELS, Algorithm.LRN_WITHIN_CHANNEL):
        raise ValueError(
            "expected algorithm to be LRN_ACROSS_CHANNELS or LRN_WITHIN_CHANNEL, "
            f"but got {algorithm!r}"
        )
    if convention not in _CONVENTIONS:
        raise ValueError(f"expected convention to be one of {_CONVENTIONS}, but got {convention!r}")
    alpha, beta, k = real("alpha", alpha), real("beta", beta), real("k", k)
    return Window(int(size), alpha, beta, k, int(algorithm), convention)


def accepts(input: Tensor, size: int, alpha: float, beta: float, k: float) -> bool:
    """Whether these arguments of stock's function keep the base of the power positive."""
    return bool(isinstance(size, int) and size >= 1 and alpha >= 0 and k > 0)


def lrn(input: Tensor, window: Window) -> Tensor:
    """The public, differentiable operator."""
    return PUBLIC.default(input, *window)


def run(
    input: Tensor, window: Window, *, grad_output: Tensor | None, into: Tensor | None = None
) -> Tensor:
    """The input's gradient if there is a `grad_output`, and else the output."""
    if into is not None:
        ops._lrn_into.default(into, grad_output, input, *window)
        return into
    if grad_output is None:
        return FORWARD(input, *window)
    return ops._lrn_backward.default(grad_output, input, *window)
