"""LRN in standard operators, for wherever our kernels cannot or must not run.

Everything here is TorchScript, and torch.fx can trace it given the number of window axes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def _window_sum(values: Tensor, axis: int, before: int, after: int) -> Tensor:
    padded = F.pad(values.transpose(axis, -1), [before, after])
    total = padded[..., before + after :]
    for start in range(before + after):
        total = total + padded[..., start : start - before - after]
    return total.transpose(axis, -1)


def window_sums(values: Tensor, first: int, end: int, size: int, convention: str) -> Tensor:
    """The sums over a window that extends along the axes from `first` up to `end`."""
    before = size // 2 if convention == "torch" else (size - 1) // 2
    after = size // 2 if convention == "onnx" else (size - 1) // 2
    for axis in range(first, end):
        values = _window_sum(values, axis, before, after)
    return values


def scale(
    x: Tensor, sums: Tensor, axes: int, size: int, alpha: float, beta: float, k: float
) -> Tensor:
    # The reshape tells the TorchScript-based ONNX exporter the shape, which padding hides.
    return x * (k + alpha / size**axes * sums.reshape(x.shape)).pow(-beta)


def lrn(
    input: Tensor, size: int, alpha: float, beta: float, k: float, within: bool, convention: str
) -> Tensor:
    first, end = (2, input.dim()) if within else (1, 2)
    x = input if input.dtype == torch.float64 else input.float()
    sums = window_sums(x * x, first, end, size, convention)
    return scale(x, sums, end - first, size, alpha, beta, k).type_as(input)
