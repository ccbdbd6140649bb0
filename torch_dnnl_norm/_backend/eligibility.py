"""Says which stock calls our operators accept, and compute in the same way."""

import torch
import torch.nn.functional as F
from torch.fx import Node

from .._batch_norm import ops
from .._core import devices
from .._core.checks import FLOAT_DTYPES
from . import effects, nodes
from .nodes import BatchNormArguments, LrnArguments, is_number, target, tensor


def batch_norm(node: Node) -> BatchNormArguments | None:
    """The arguments, if `node` is a stock BatchNorm that our operator can replace."""
    if target(node) not in (F.batch_norm, torch.batch_norm):
        return None
    call = nodes.batch_norm_arguments(node)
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
