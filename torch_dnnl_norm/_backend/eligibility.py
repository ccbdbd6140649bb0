"""Says which stock calls our operators accept, and compute in the same way."""

import math

import torch
import torch.nn.functional as F
from torch.fx import Node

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
    if not (isinstance(call.training, bool) and is_number(call.momentum)):
        return None
    # torch.batch_norm has none of the limits that our operator shares with F.batch_norm.
    if not is_number(call.eps, lambda eps: eps > 0 if call.training else eps >= 0):
        return None
    if call.training and input.size(0) * math.prod(input.shape[2:]) == 1:
        return None
    return call if _accepts_vectors(call, input) else None


def _accepts_vectors(call: BatchNormArguments, input: torch.Tensor) -> bool:
    statistics = [each for each in (call.running_mean, call.running_var) if each is not None]
    parameters = [each for each in (call.weight, call.bias) if each is not None]
    dtypes = input.dtype, torch.promote_types(input.dtype, torch.float32)
    for node in (*statistics, *parameters):
        vector = tensor(node)
        if vector is None or vector.dtype not in dtypes or vector.device != input.device:
            return False
        if vector.dim() != 1 or vector.size(0) != input.size(1):
            return False
        if node in statistics and (vector.requires_grad or vector.stride(0) == 0):
            return False
    if not (call.training and statistics):
        return len(statistics) == (0 if call.training else 2)
    updated = effects.memories(statistics)
    return len(updated) == 2 and updated.isdisjoint(effects.memories([call.input, *parameters]))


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
