"""The same maths in standard operators, for wherever our kernels cannot or must not run.

Everything here is TorchScript.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def activate(z: Tensor, activation: str | None, negative_slope: float) -> Tensor:
    if activation is None:
        return z
    if activation == "relu":
        return F.relu(z)
    if activation == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    if activation == "relu6":
        return F.relu6(z)
    if activation == "silu":
        return F.silu(z)
    if activation == "hardswish":
        return F.hardswish(z)
    raise ValueError(f"unknown activation {activation}")


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    negative_slope: float,
    residual: Tensor | None,
) -> Tensor:
    z = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if residual is not None:
        z = z + residual.type_as(z)
    return activate(z, activation, negative_slope)


def _window_sum(values: Tensor, axis: int, before: int, after: int) -> Tensor:
    padded = F.pad(values.transpose(axis, -1), [before, after])
    total = padded[..., before + after :]
    for start in range(before + after):
        total = total + padded[..., start : start - before - after]
    return total.transpose(axis, -1)


def window_sums(values: Tensor, first: int, end: int, size: int, convention: str) -> Tensor:
    """The sums over an LRN window that extends along the axes from `first` up to `end`."""
    before = size // 2 if convention == "torch" else (size - 1) // 2
    after = size // 2 if convention == "onnx" else (size - 1) // 2
    for axis in range(first, end):
        values = _window_sum(values, axis, before, after)
    return values


def lrn(
    input: Tensor, size: int, alpha: float, beta: float, k: float, within: bool, convention: str
) -> Tensor:
    first, end = (2, input.dim()) if within else (1, 2)
    x = input if input.dtype == torch.float64 else input.float()
    # The reshape tells the TorchScript-based ONNX exporter the shape, which padding hides.
    total = window_sums(x * x, first, end, size, convention).reshape(x.shape)
    return (x * (k + alpha / size ** (end - first) * total).pow(-beta)).type_as(input)
