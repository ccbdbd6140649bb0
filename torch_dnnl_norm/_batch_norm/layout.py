"""The strides that stock BatchNorm gives its output.

Stock has four implementations, each with a rule of its own.
"""

import torch
from torch import Tensor

from .._core import torch_private
from .._norm.layout import (
    CHANNELS_LAST,
    Rule,
    arranged,
    is_channels_last,
    is_settled,
    suggested_format,
)
from .arguments import State


def in_stock_layout(x: Tensor, state: State, synchronized: bool = False) -> Tensor:
    return arranged(x, _rule_on_cuda(x, state, synchronized) if x.is_cuda else _cpu_format)


def has_stock_layout(x: Tensor, state: State) -> bool:
    """Whether `x` has the strides of stock's output, with any activation, in eager mode."""
    rule = _rule_on_cuda(x, state, False) if x.is_cuda else _cpu_format
    return is_settled(x.shape, x.stride(), rule)


def _rule_on_cuda(x: Tensor, state: State, synchronized: bool) -> Rule:
    if synchronized:
        return _synchronized_format
    return _cudnn_format if _suits_cudnn(x, state) else _native_cuda_format


def _suits_cudnn(x: Tensor, state: State) -> bool:
    if state.weight is None or state.bias is None or x.dim() < 3 or x.dtype == torch.bfloat16:
        return False
    if x.dtype == torch.float16 and state.weight.dtype != torch.float32:
        return False
    largest_batch = 880_801 if state.training else 65_535
    return _has_cudnn() and x.shape[0] <= largest_batch and x.numel() < 2**31 - 1


@torch_private.constant_when_traced
def _has_cudnn() -> bool:
    return bool(torch.backends.cudnn.enabled and torch.backends.cudnn.is_available())


def _cpu_format(x: Tensor) -> torch.memory_format:
    if x.is_contiguous():
        return torch.contiguous_format
    return CHANNELS_LAST[x.dim()] if is_channels_last(x) else suggested_format(x)


def _cudnn_format(x: Tensor) -> torch.memory_format:
    return suggested_format(x.contiguous(memory_format=suggested_format(x)))


def _native_cuda_format(x: Tensor) -> torch.memory_format:
    return torch.preserve_format


def _synchronized_format(x: Tensor) -> torch.memory_format:
    is_kept = x.is_contiguous() or is_channels_last(x)
    return torch.preserve_format if is_kept else torch.contiguous_format
