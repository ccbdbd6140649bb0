"""Exact, smaller forms of three things that backward reads: masks, signs and max pooling's indices.

Each function is one operator, so eager code and compiled graphs share it. The CPU's loops are in
csrc/ops/compact. Other devices run the stock operators below, none of which waits for the device.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.library import ops

PACK_BITS, UNPACK_BITS = ops._pack_bits.default, ops._unpack_bits.default
PACK_POOL_INDICES = ops._pack_pool_indices.default
UNPACK_POOL_INDICES = ops._unpack_pool_indices.default
BIT_DTYPES = torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64


def pack_bits(tensor: Tensor) -> Tensor:
    """A bit for each element of a dense tensor, in memory order. It is set unless that is zero."""
    return PACK_BITS(tensor, False)


def pack_positive(tensor: Tensor) -> Tensor:
    """Like `pack_bits`, but set where ReLU passes the gradient on: above zero, and at NaN."""
    return PACK_BITS(tensor, True)


def unpack_bits(
    bits: Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    value: float | Tensor = 1,
) -> Tensor:
    """A dense tensor that holds `value` where the bit is set, and zero elsewhere."""
    if isinstance(value, Tensor) and not value.is_cpu:  # Reading it would wait for the device.
        return torch.where(UNPACK_BITS(bits, sizes, strides, torch.bool, True), value.to(dtype), 0)
    number = value.item() if isinstance(value, Tensor) else value
    return UNPACK_BITS(bits, sizes, strides, dtype, number)


class PoolWindow(NamedTuple):
    """The geometry of a max pooling, with one value in each list for each pooled axis."""

    input_sizes: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


def pool_window(
    input: Tensor,
    axes: int,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
) -> PoolWindow | None:
    """Reads the arguments of ATen's max poolings. None if the indices cannot be packed exactly."""
    lists = kernel, stride or kernel, padding, dilation
    kernel, *rest = (list(each) * (axes // len(each)) for each in lists)
    # Some places are reserved for indices that stock gives to windows full of minus infinity.
    reserved = math.prod(kernel[1:]) if axes == 3 else 1
    if math.prod(kernel) + reserved > 256 or input.device.type not in ("cpu", "cuda"):
        return None
    return PoolWindow(list(input.shape[-axes:]), kernel, *rest)


def pack_pool_indices(indices: Tensor, window: PoolWindow) -> Tensor:
    """The place of each maximum within its window, as a byte."""
    return PACK_POOL_INDICES(indices, *window)


def unpack_pool_indices(places: Tensor, window: PoolWindow) -> Tensor:
    return UNPACK_POOL_INDICES(places, *window)


def _bit_weights(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def pack_bits_with_stock(tensor: Tensor, only_positive: bool) -> Tensor:
    flat = tensor.as_strided((tensor.numel(),), (1,))
    flags = (flat <= 0).logical_not_() if only_positive else flat != 0
    rows = F.pad(flags.view(torch.uint8), (0, -len(flags) % 8)).view(-1, 8)
    return rows.mul_(_bit_weights(tensor.device)).sum(1, dtype=torch.uint8)


def unpack_bits_with_stock(
    bits: Tensor, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, value: float
) -> Tensor:
    flags = (bits[:, None] & _bit_weights(bits.device)).bool().as_strided(sizes, strides)
    return bits.new_empty_strided(sizes, strides, dtype=dtype).zero_().masked_fill_(flags, value)


def _corners_and_offsets(pooled: Tensor, window: PoolWindow) -> tuple[Tensor, Tensor, int]:
    """An index is its window's corner plus its place's offset. The last is the largest offset."""
    corners = offsets = pooled.new_zeros((), dtype=torch.int64)
    largest = 0
    counts = pooled.shape[-len(window.kernel) :]
    for count, size, kernel, stride, padding, dilation in zip(counts, *window, strict=True):
        starts = torch.arange(count, device=pooled.device) * stride - padding
        corners = corners[..., None] * size + starts
        offsets = offsets[..., None] * size + torch.arange(kernel, device=pooled.device) * dilation
        largest = largest * size + (kernel - 1) * dilation
    return corners, offsets.flatten(), largest


def pack_pool_indices_with_stock(indices: Tensor, *window: Sequence[int]) -> Tensor:
    """CUDA may give index 0 to a window full of minus infinity. That takes one more place."""
    corners, offsets, largest = _corners_and_offsets(indices, PoolWindow(*window))
    places = torch.arange(len(offsets), dtype=torch.uint8, device=indices.device)
    by_offset = places.new_full((largest + 2,), len(places)).scatter_(0, offsets, places)
    found = by_offset[(indices - corners).clamp_(-1, largest + 1)]
    return torch.empty_like(indices, dtype=torch.uint8).copy_(found)


def unpack_pool_indices_with_stock(places: Tensor, *window: Sequence[int]) -> Tensor:
    corners, offsets, _ = _corners_and_offsets(places, PoolWindow(*window))
    indices = torch.empty_like(places, dtype=torch.int64)
    torch.add(F.pad(offsets, (0, 1))[places.int()], corners, out=indices)
    return indices.masked_fill_(places == len(offsets), 0)


_LIBRARY = torch.library.Library("dnnl_norm", "IMPL")
for _operator, _with_stock, _without_data in (
    (
        PACK_BITS,
        pack_bits_with_stock,
        lambda tensor, _: tensor.new_empty((tensor.numel() + 7) // 8, dtype=torch.uint8),
    ),
    (
        UNPACK_BITS,
        unpack_bits_with_stock,
        lambda bits, sizes, strides, dtype, _: bits.new_empty_strided(sizes, strides, dtype=dtype),
    ),
    (
        PACK_POOL_INDICES,
        pack_pool_indices_with_stock,
        lambda indices, *_: torch.empty_like(indices, dtype=torch.uint8),
    ),
    (
        UNPACK_POOL_INDICES,
        unpack_pool_indices_with_stock,
        lambda places, *_: torch.empty_like(places, dtype=torch.int64),
    ),
):
    _LIBRARY.impl(_operator, _with_stock, "CompositeExplicitAutograd")
    _LIBRARY.impl(_operator, _without_data, "Meta")
