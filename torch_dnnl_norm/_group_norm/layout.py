"""The dtype and the strides that stock GroupNorm and InstanceNorm give their outputs."""

import torch
from torch import Tensor

from .._norm.layout import arranged, suggested_format
from .arguments import Groups


def _planar(x: Tensor) -> torch.memory_format:
    return torch.contiguous_format


def in_stock_layout(x: Tensor, groups: Groups) -> Tensor:
    """Only GroupNorm on the CPU keeps channels-last."""
    return arranged(x, suggested_format if groups.num_groups is not None and x.is_cpu else _planar)


def as_autocast_would(x: Tensor, groups: Groups) -> tuple[Tensor, Groups]:
    """On CUDA, autocast runs GroupNorm in float32."""
    if groups.num_groups is None or not (x.is_cuda and torch.is_autocast_enabled("cuda")):
        return x, groups
    weight, bias = (None if each is None else _widened(each) for each in groups[3:5])
    return _widened(x), Groups(groups.num_groups, None, None, weight, bias, True, 0.0, groups.eps)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() == 2 else tensor
