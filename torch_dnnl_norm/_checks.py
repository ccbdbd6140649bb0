"""Argument checks for the paths that do not reach the operators, which make their own."""

import math
import numbers
from typing import Any

import torch

from ._enums import Algorithm

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_CONVENTIONS = ("torch", "onnx", "onednn")


def check_tensor(name: str, value: Any, *, optional: bool = False) -> None:
    if not (torch.overrides.is_tensor_like(value) or (optional and value is None)):
        raise TypeError(f"expected {name} to be a tensor, but got {type(value).__name__}")


def real(name: str, value: Any) -> float:
    """`value` as a finite float."""
    is_scalar_tensor = isinstance(value, torch.Tensor) and value.dim() == 0
    if not (isinstance(value, numbers.Real) or is_scalar_tensor):
        raise TypeError(f"expected {name} to be a number, but got {value!r}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"expected {name} to be finite, but got {value}")
    return float(value)


def lrn_arguments(
    size: Any, alpha: Any, beta: Any, k: Any, algorithm: Any, convention: Any
) -> tuple[int, float, float, float, int, str]:
    """The arguments as the operator takes them."""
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
    scalars = real("alpha", alpha), real("beta", beta), real("k", k)
    return int(size), *scalars, int(algorithm), convention
