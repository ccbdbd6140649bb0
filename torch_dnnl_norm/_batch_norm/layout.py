"""The strides that stock BatchNorm gives its output. A later view() may rely on them."""

import functools

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._core import torch_private

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def in_stock_layout(x: Tensor) -> Tensor:
    """`x` with those strides. Our output has its input's."""
    if is_compiling():
        return x.contiguous(memory_format=_stock_format(x))
    layout = _needed_format(x.shape, x.stride())
    return x if layout is None else x.clone(memory_format=layout)


def _stock_format(x: Tensor) -> torch.memory_format:
    if x.is_contiguous() or x.dim() not in _CHANNELS_LAST:
        return torch.contiguous_format
    if x.is_contiguous(memory_format=_CHANNELS_LAST[x.dim()]):
        return _CHANNELS_LAST[x.dim()]
    return torch_private.suggest_memory_format(x)


@functools.lru_cache(maxsize=4096)
def _needed_format(shape: torch.Size, strides: tuple[int, ...]) -> torch.memory_format | None:
    # Even the stride of an axis of length 1 counts: the next convolution picks its layout by it.
    with torch_private.without_dispatch_modes():
        layout = _stock_format(torch.empty_strided(shape, strides, device="meta"))
        wanted = torch.empty(shape, device="meta", memory_format=layout).stride()
    return None if wanted == strides else layout
