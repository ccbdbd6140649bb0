"""One differentiable LRN call, on the kernels or on the reference."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from .._core import checks
from .._core.enums import Algorithm
from .._core.routing import uses_kernels
from . import ops, reference
from .ops import Window


def normalize(input: Tensor, window: Window) -> Tensor:
    if uses_kernels(input):
        return ops.lrn(input, window)
    checks.check_tensor("input", input)
    if isinstance(input, Tensor):
        if input.dim() < 3:
            raise ValueError(f"expected input to have at least 3 dimensions, got {input.shape}")
        if input.dtype not in checks.FLOAT_DTYPES:
            raise NotImplementedError(f"expected a floating-point input, but got {input.dtype}")
    size, alpha, beta, k, algorithm, convention = window
    run = _trace if isinstance(input, Proxy) else reference.lrn
    return run(input, size, alpha, beta, k, algorithm == Algorithm.LRN_WITHIN_CHANNEL, convention)


def _trace(
    input: Any, size: int, alpha: float, beta: float, k: float, within: bool, convention: str
) -> Any:
    """The reference for torch.fx, which knows neither the input's dtype nor its rank."""
    x = input * input.new_ones(1, dtype=torch.float32)  # At least single precision.
    if within:  # Spatial axes of length 1 add nothing to a window. More than three raise.
        squares = (x * x).reshape((x.shape + (1, 1))[:5])  # noqa: RUF005
        sums, axes = reference.window_sums(squares, 2, 5, size, convention), x.dim() - 2
    else:
        sums, axes = reference.window_sums(x * x, 1, 2, size, convention), 1
    return reference.scale(x, sums, axes, size, alpha, beta, k).type_as(input)
