"""A masked call's checks, and its form for where the kernels cannot or must not run."""

import torch
from torch import Tensor

from .._core import checks
from .._norm.epilogue import Epilogue
from . import reference
from .arguments import State
from .state import update_running


def on_reference(input: Tensor, mask: Tensor, state: State, epilogue: Epilogue) -> Tensor:
    _check_call(input, state, epilogue.residual)
    mean, var, weight, bias, training, momentum, eps, _ = state
    if mean is not None and var is not None and not training:
        return reference.masked_apply(input, mask, mean, var, weight, bias, eps, *epilogue)
    stats = reference.masked_moments(input, mask)
    output = reference.masked_apply(input, mask, stats[0], stats[1], weight, bias, eps, *epilogue)
    if mean is not None and var is not None and momentum is not None:
        update_running(mean, var, torch.stack(stats).detach(), mask.sum().double(), momentum)
    return output


def check_mask(mask: Tensor, input: Tensor) -> None:
    checks.check_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"expected mask to have dtype torch.bool, but got {mask.dtype}")
    if mask.device != input.device:
        raise RuntimeError(
            f"expected mask to be on the input's device {input.device}, but got {mask.device}"
        )
    if torch.jit.is_tracing():
        return
    if input.dim() < 2:
        raise RuntimeError(f"expected input to have a channel axis, but got shape {input.shape}")
    if mask.shape != (shape := input.shape[:1] + input.shape[2:]):
        raise RuntimeError(
            f"expected mask to have shape {list(shape)}, the input's less the channel axis, "
            f"but got {list(mask.shape)}"
        )


def _check_call(input: Tensor, state: State, residual: Tensor | None) -> None:
    """What the public operator refuses, and standard operators would let pass."""
    if state.training and state.eps <= 0:
        raise ValueError(f"expected eps to be positive during training, but got {state.eps}")
    if torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in state.statistics()
    ):
        raise RuntimeError("expected running_mean and running_var not to require grad")
    if (state.running_mean is None) != (state.running_var is None):
        raise ValueError("expected running_mean and running_var together, but one is None")
    if state.running_mean is None and not state.training:
        raise RuntimeError("expected running_mean in evaluation mode, but got None")
    for name, full in ("input", input), ("residual", residual):
        if full is not None and not full.is_floating_point():
            raise TypeError(f"expected {name} to have a floating-point dtype, but got {full.dtype}")
    for name, vector in state.vectors().items():
        if vector is not None and not torch.jit.is_tracing() and vector.numel() != input.size(1):
            raise RuntimeError(
                f"expected {name} to have a value for each of {input.size(1)} channels, "
                f"but got shape {list(vector.shape)}"
            )
