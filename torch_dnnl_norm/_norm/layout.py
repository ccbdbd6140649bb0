"""Gives an input the strides that stock would give its output. A later view() may rely on them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._core import torch_private
from .pointwise_layout import result_strides

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
Rule = Callable[[Tensor], torch.memory_format]


def arranged(x: Tensor, rule: Rule) -> Tensor:
    """`x` in the format that `rule` picks for it. Our output has its input's strides."""
    if is_compiling():
        layout = rule(x)
        if layout != torch.preserve_format:
            return x.contiguous(memory_format=layout)
        return x if x.is_contiguous() or is_channels_last(x) else x.clone()
    needed = needed_format(x.shape, x.stride(), rule)
    return x if needed is None else x.clone(memory_format=needed)


@functools.lru_cache(maxsize=4096)
def needed_format(
    shape: torch.Size, strides: tuple[int, ...], rule: Rule
) -> torch.memory_format | None:
    # Even the stride of an axis of length 1 counts: the next convolution picks its layout by it.
    with torch_private.without_dispatch_modes():
        x = torch.empty_strided(shape, strides, device="meta")
        layout = rule(x)
        return None if x.clone(memory_format=layout).stride() == strides else layout


@functools.lru_cache(maxsize=4096)
def is_settled(shape: torch.Size, strides: tuple[int, ...], rule: Rule) -> bool:
    """Whether stock's norm would keep these strides, and so would any activation after it."""
    is_kept = needed_format(shape, strides, rule) is None
    return is_kept and result_strides(shape, (shape, strides)) == strides


def is_channels_last(x: Tensor) -> bool:
    return x.dim() in CHANNELS_LAST and x.is_contiguous(memory_format=CHANNELS_LAST[x.dim()])


def suggested_format(x: Tensor) -> torch.memory_format:
    if x.dim() not in CHANNELS_LAST:
        return torch.contiguous_format
    return torch_private.suggest_memory_format(x)
