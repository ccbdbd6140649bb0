"""Decides whether a call runs on our kernels or on the reference."""

from typing import Any

import torch

from . import torch_private
from .devices import serves

_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))


@torch_private.constant_when_traced
def is_exporting() -> bool:
    # Asked outside Dynamo's trace, in which some releases of torch always answer yes.
    return torch.compiler.is_exporting()


def is_transformed() -> bool:
    """Whether an exporter, a function transform or forward-mode AD needs standard operators."""
    return bool(
        torch_private.in_forward_mode_ad()
        or torch_private.are_transforms_active()
        or torch_private.tracing_state()
        or is_exporting()
    )


def has_kernels(input: Any, *others: Any) -> bool:
    """False for subclasses, proxies, sparse tensors and devices that the kernels do not serve."""
    if input is None or type(input) not in _PLAIN:
        return False
    for other in others:
        if type(other) not in _PLAIN:
            return False
    return input.layout is torch.strided and serves(input.device)


def uses_kernels(input: Any, *others: Any) -> bool:
    return has_kernels(input, *others) and not is_transformed()
