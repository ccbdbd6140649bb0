"""Which convolutions and matrix products are rebuilt, in eager and in compiled code."""

import math
from collections.abc import Sequence

import torch

from .._core.stock_operators import aten
from . import backend_flags, policy


def is_worth_rebuilding(
    product: aten.Overload,
    input: Sequence[int],
    weight: Sequence[int],
    output: Sequence[int],
    is_transposed: bool,
    device: torch.device,
) -> bool:
    """Whether it is cheap for tensors of these shapes, and would give the same bits again."""
    work = aten.multiply_adds(product, input, weight, output, is_transposed)
    is_cheap = policy.is_cheap_convolution(math.prod(input), math.prod(output), work)
    return is_cheap and backend_flags.is_repeatable(product, device)
