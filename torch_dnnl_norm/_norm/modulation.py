"""Which scale and shift a norm takes in, as in ``norm(x) * scale + shift``.

The converter and the compile backend both ask here. `x` is any tensor that is like the norm's
output, and the operand is known to be a plain tensor.
"""

import torch
from torch import Tensor

from .._core.checks import FLOAT_DTYPES


def is_for_each_channel(operand: Tensor, x: Tensor, *, or_each_cell: bool = False) -> bool:
    """Whether `operand` has the shape (C, 1, ...) or (1, C, 1, ...), or perhaps (N, C, 1, ...)."""
    shape = operand.shape
    if operand.dim() == x.dim():
        if not (shape[0] == 1 or (or_each_cell and shape[0] == x.shape[0])):
            return False
        shape = shape[1:]
    if len(shape) != x.dim() - 1 or operand.device != x.device:
        return False
    return shape == (x.shape[1],) + (1,) * (x.dim() - 2)


def is_scale(operand: Tensor, x: Tensor) -> bool:
    """Whether it has a value for each channel or cell, and keeps the dtype and layout of `x`."""
    if not is_for_each_channel(operand, x, or_each_cell=True) or operand.dtype not in FLOAT_DTYPES:
        return False
    is_in_order = operand.dim() < x.dim() or operand.stride(0) >= operand.stride(1)
    return is_in_order and torch.promote_types(x.dtype, operand.dtype) == x.dtype


def is_shift(operand: Tensor, x: Tensor, *, follows_scale: bool) -> bool:
    """By the same rule. But a term of full size that follows no scale is a residual."""
    if not is_scale(operand, x):
        return False
    return follows_scale or operand.dim() != x.dim() or operand.shape != x.shape
