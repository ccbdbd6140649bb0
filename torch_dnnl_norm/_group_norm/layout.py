"""The dtype and the strides that stock GroupNorm and InstanceNorm give their outputs."""

from typing import TypeVar

import torch
from torch import Tensor

from .._norm.layout import Rule, arranged, is_settled, suggested_format
from .arguments import Groups

_Value = TypeVar("_Value")


def _planar(x: Tensor) -> torch.memory_format:
    return torch.contiguous_format


def in_stock_layout(x: Tensor, groups: Groups) -> Tensor:
    return arranged(x, _rule(x, groups))


def has_stock_layout(x: Tensor, groups: Groups) -> bool:
    """Whether `x` has the strides of stock's output, with any activation, in eager mode."""
    return is_settled(x.shape, x.stride(), _rule(x, groups))


def _rule(x: Tensor, groups: Groups) -> Rule:
    """Only GroupNorm on the CPU keeps channels-last."""
    return suggested_format if groups.num_groups is not None and x.is_cpu else _planar


def autocast_widens(x: Tensor, groups: Groups) -> bool:
    """On CUDA, autocast runs GroupNorm in float32."""
    return x.is_cuda and groups.num_groups is not None and torch.is_autocast_enabled("cuda")


def as_autocast_would(x: Tensor, groups: Groups) -> tuple[Tensor, Groups]:
    if not autocast_widens(x, groups):
        return x, groups
    return widened(x), groups._replace(weight=widened(groups.weight), bias=widened(groups.bias))


def widened(value: _Value) -> _Value:
    """In float32, if `value` is a tensor in half precision."""
    is_narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_narrow else value  # type: ignore[attr-defined]
