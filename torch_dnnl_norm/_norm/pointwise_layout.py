"""The strides that stock's pointwise operators give their results.

A fused add or activation must give the same. Even the stride of an axis of length 1 counts: a
convolution or an upsampling picks its layout by it, and a later view() may rely on that.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

Strides: TypeAlias = tuple[int, ...]
Geometry: TypeAlias = tuple[Sequence[int], Strides]  # A tensor's shape and strides.


def like_result_of(x: Tensor, other: Tensor | None = None, comes_first: bool = False) -> Tensor:
    """`x` or a copy, whose norm has the strides of a pointwise function of ``norm(x)`` and `other`.

    If `other` is the function's first argument, it `comes_first`.
    """
    if is_compiling():  # A compiler keeps only the order of the longer axes.
        return like(x, other) if other is not None and comes_first and other.shape == x.shape else x
    others = () if other is None else ((other.shape, other.stride()),)
    needed = _needed_strides(x.shape, x.stride(), others, comes_first)
    return x if needed is None else x.new_empty_strided(x.shape, needed).copy_(x)


def like(x: Tensor, other: Tensor) -> Tensor:
    """`x`, or a copy that is laid out as `other`, which has the same shape."""
    return x if other.stride() == x.stride() else torch.empty_like(other).copy_(x)


@functools.lru_cache(maxsize=4096)
def _needed_strides(
    shape: Sequence[int], strides: Strides, others: tuple[Geometry, ...], comes_first: bool
) -> Strides | None:
    if not _is_dense((shape, strides)):  # Then the norm packs it, as in csrc/ops/layout.cpp.
        axes = list(reversed(range(len(shape))))
        is_channels_last = strides[1] == 1 and shape[1] > 1
        strides = _packed(shape, [1, *axes[:-2], 0] if is_channels_last else axes)
    own = shape, strides
    needed = result_strides(shape, *((*others, own) if comes_first else (own, *others)))
    return None if needed == strides or 0 in shape else needed


def result_strides(shape: Sequence[int], *operands: Geometry) -> Strides:
    """By the rules of ATen's TensorIterator. An order of axes lists the innermost first."""
    planar = list(reversed(range(len(shape))))
    if all(sizes == shape for sizes, _ in operands):
        for order in [planar, [1, 3, 2, 0]] if len(shape) == 4 else [planar]:
            if all(_is_packed(each, order) for each in operands):
                return _packed(shape, order)
        if _is_dense(operands[0]) and len({strides for _, strides in operands}) == 1:
            return operands[0][1]
    broadcast = [_broadcast(each, shape) for each in operands]
    order = planar
    for place in range(1, len(order)):
        # The axis moves inward until some operand has it outside the next.
        for earlier in reversed(range(place)):
            comparison = _compare(order[earlier], order[place], shape, broadcast)
            if comparison < 0:
                break
            if comparison > 0:
                order[earlier], order[place] = order[place], order[earlier]
                place = earlier
    return _packed(shape, order)


def _compare(first: int, second: int, shape: Sequence[int], operands: Sequence[Strides]) -> int:
    """Positive if the axis `first` belongs outside `second`, and 0 if no operand tells."""
    for strides in operands:
        if strides[first] and strides[second]:
            if strides[first] != strides[second]:
                return strides[first] - strides[second]
            if shape[first] > shape[second]:
                return 1
    return 0


def _broadcast(operand: Geometry, shape: Sequence[int]) -> Strides:
    sizes, strides = operand
    missing = len(shape) - len(sizes)
    aligned = zip(sizes, strides, shape[missing:], strict=True)
    return (0,) * missing + tuple(stride if size == full else 0 for size, stride, full in aligned)


def _packed(shape: Sequence[int], order: Sequence[int]) -> Strides:
    inner_axes = (order[: order.index(axis)] for axis in range(len(shape)))
    return tuple(math.prod(shape[each] for each in inner) for inner in inner_axes)


def _is_packed(operand: Geometry, order: Sequence[int]) -> bool:
    shape, strides = operand
    aligned = zip(shape, strides, _packed(shape, order), strict=True)
    return all(size == 1 or stride == packed for size, stride, packed in aligned)


def _is_dense(operand: Geometry) -> bool:
    _, strides = operand
    return _is_packed(operand, sorted(range(len(strides)), key=strides.__getitem__))
