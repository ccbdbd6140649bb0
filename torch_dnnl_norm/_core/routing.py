"""Decides whether a call runs on our kernels or on the reference."""

import warnings
from typing import Any

import torch

from . import torch_private
from .library import HAS_CUDA, REBUILD_COMMAND

_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))
_warned_about_cuda = False


@torch_private.constant_when_traced
def _warn_about_cuda() -> None:
    global _warned_about_cuda
    if not _warned_about_cuda:
        _warned_about_cuda = True
        warnings.warn(
            "torch_dnnl_norm was built without CUDA kernels, so CUDA tensors run on stock PyTorch. "
            f"To get them, put an nvcc that matches torch on the PATH and run:\n"
            f"    DNNL_NORM_CUDA=1 {REBUILD_COMMAND}",
            stacklevel=6,
        )


@torch_private.constant_when_traced
def _is_exporting() -> bool:
    # Asked outside Dynamo's trace, in which some releases of torch always answer yes.
    return torch.compiler.is_exporting()


def is_transformed() -> bool:
    """Whether an exporter, a function transform or forward-mode AD needs standard operators."""
    return bool(
        torch_private.in_forward_mode_ad()
        or torch_private.are_transforms_active()
        or torch_private.tracing_state()
        or _is_exporting()
    )


def has_kernels(input: Any, *others: Any) -> bool:
    """False for subclasses, proxies, sparse tensors and other devices."""
    if input is None or type(input) not in _PLAIN:
        return False
    for other in others:
        if type(other) not in _PLAIN:
            return False
    return has_kernels_for_device(input) and input.layout is torch.strided


def has_kernels_for_device(input: torch.Tensor) -> bool:
    if input.is_cpu:
        return True
    if input.is_cuda and not HAS_CUDA:
        _warn_about_cuda()
    return input.is_cuda and HAS_CUDA


def uses_kernels(input: Any, *others: Any) -> bool:
    return has_kernels(input, *others) and not is_transformed()
