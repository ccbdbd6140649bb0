"""Says which stock calls our operators accept, and compute in the same way."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch.fx import Node

from .._batch_norm import ops
from .._core import devices
from .._core.checks import FLOAT_DTYPES
from .._group_norm import ops as group_ops
from .._group_norm.arguments import groups_of_call
from . import effects, nodes
from .nodes import (
    BatchNormArguments,
    GroupNormArguments,
    InstanceNormArguments,
    LrnArguments,
    is_number,
    target,
    tensor,
)


def batch_norm(node: Node) -> BatchNormArguments | None:
    """The arguments, if `node` is a stock BatchNorm that our operator can replace."""
    if target(node) not in (F.batch_norm, torch.batch_norm):
        return None
    call = nodes.norm_arguments(node, BatchNormArguments)
    input, output = tensor(call.input), tensor(node)
    if input is None or output is None or not _has_kernels(input) or output.dtype != input.dtype:
        return None
    if not (isinstance(call.training, bool) and is_number(call.momentum) and is_number(call.eps)):
        return None
    if any(each is not None and tensor(each) is None for each in call[1:5]):
        return None
    if not ops.accepts(input, *map(nodes.example, call[1:])):
        return None
    updated = effects.memories(call[1:3] if call.training else [])
    return call if updated.isdisjoint(effects.memories([call.input, *call[3:5]])) else None


def group_norm(node: Node) -> GroupNormArguments | InstanceNormArguments | None:
    """The same for a stock GroupNorm or InstanceNorm."""
    call: GroupNormArguments | InstanceNormArguments
    groups: tuple[Any, ...]
    if target(node) in nodes.STOCK_GROUP_NORMS:
        call = nodes.norm_arguments(node, GroupNormArguments)
        groups = groups_of_call(*cast(Any, call[1:]))
    elif target(node) in (F.instance_norm, torch.instance_norm):
        call = nodes.norm_arguments(node, InstanceNormArguments)
        groups = None, *call[1:]
    else:
        return None
    count, *vectors, use_input_stats, momentum, eps = groups
    input, output = tensor(call.input), tensor(node)
    if input is None or output is None or not _has_kernels(input):
        return None
    if not (isinstance(use_input_stats, bool) and is_number(momentum) and is_number(eps)):
        return None
    if any(each is not None and tensor(each) is None for each in vectors):
        return None
    if not (count is None or is_number(count)):
        return None
    if not group_ops.accepts(input.to(output.dtype), *map(nodes.example, groups)):
        return None
    updated = effects.written(node)
    return call if updated.isdisjoint(effects.memories([call.input, *vectors[2:]])) else None


def lrn(node: Node) -> LrnArguments | None:
    """The arguments, if `node` is a stock LRN that our operator can replace."""
    if target(node) is not F.local_response_norm:
        return None
    call = LrnArguments(*node.args, **node.kwargs)
    input, output = tensor(call.input), tensor(node)
    accepted = (
        (input is not None and output is not None and _has_kernels(input))
        and (isinstance(call.size, int) and call.size >= 1)
        # The base of the power is then positive.
        and (is_number(call.alpha, lambda alpha: alpha >= 0) and is_number(call.k, lambda k: k > 0))
        and is_number(call.beta)
    )
    return call if accepted else None


def _has_kernels(input: torch.Tensor) -> bool:
    # Stock may return an empty input itself.
    return input.dtype in FLOAT_DTYPES and input.numel() > 0 and devices.serves(input.device)
