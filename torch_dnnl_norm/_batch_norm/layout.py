"""The strides that stock BatchNorm gives its output. A later view() may rely on them.

Stock has four implementations, each with a rule of its own.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._core import torch_private
from .arguments import State

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_Rule = Callable[[Tensor], torch.memory_format]


def in_stock_layout(x: Tensor, state: State, synchronized: bool = False) -> Tensor:
    """`x` with those strides. Our output has its input's."""
    rule = _rule_on_cuda(x, state, synchronized) if x.is_cuda else _cpu_format
    if is_compiling():
        layout = rule(x)
        if layout != torch.preserve_format:
            return x.contiguous(memory_format=layout)
        return x if x.is_contiguous() or _is_channels_last(x) else x.clone()
    needed = _needed_format(x.shape, x.stride(), rule)
    return x if needed is None else x.clone(memory_format=needed)


@functools.lru_cache(maxsize=4096)
def _needed_format(
    shape: torch.Size, strides: tuple[int, ...], rule: _Rule
) -> torch.memory_format | None:
    # Even the stride of an axis of length 1 counts: the next convolution picks its layout by it.
    with torch_private.without_dispatch_modes():
        x = torch.empty_strided(shape, strides, device="meta")
        layout = rule(x)
        return None if x.clone(memory_format=layout).stride() == strides else layout


def _rule_on_cuda(x: Tensor, state: State, synchronized: bool) -> _Rule:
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


def _is_channels_last(x: Tensor) -> bool:
    return x.dim() in _CHANNELS_LAST and x.is_contiguous(memory_format=_CHANNELS_LAST[x.dim()])


def _suggested_format(x: Tensor) -> torch.memory_format:
    if x.dim() not in _CHANNELS_LAST:
        return torch.contiguous_format
    return torch_private.suggest_memory_format(x)


def _cpu_format(x: Tensor) -> torch.memory_format:
    if x.is_contiguous():
        return torch.contiguous_format
    return _CHANNELS_LAST[x.dim()] if _is_channels_last(x) else _suggested_format(x)


def _cudnn_format(x: Tensor) -> torch.memory_format:
    return _suggested_format(x.contiguous(memory_format=_suggested_format(x)))


def _native_cuda_format(x: Tensor) -> torch.memory_format:
    return torch.preserve_format


def _synchronized_format(x: Tensor) -> torch.memory_format:
    is_kept = x.is_contiguous() or _is_channels_last(x)
    return torch.preserve_format if is_kept else torch.contiguous_format
