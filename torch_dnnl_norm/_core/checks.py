"""Argument checks for the paths that do not reach the operators, which make their own."""

import math
import numbers
from typing import Any

import torch

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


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


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"expected {name} to be True or False, but got {value!r}")


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected model to be an nn.Module, but got {type(model).__name__}")
