"""The same maths in standard operators, for wherever our kernels cannot or must not run.

Everything here is TorchScript, and has no control flow on tensors that torch.fx would refuse.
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


def lrn(
    input: Tensor, size: int, alpha: float, beta: float, k: float, within: bool, convention: str
) -> Tensor:
    before = size // 2 if convention == "torch" else (size - 1) // 2
    after = size // 2 if convention == "onnx" else (size - 1) // 2
    x = input if input.dtype == torch.float64 else input.float()
    total = x * x
    for axis in range(2 if within else 1, input.dim() if within else 2):
        total = _window_sum(total, axis, before, after) / size
    return (x * (k + alpha * total).pow(-beta)).type_as(input)
