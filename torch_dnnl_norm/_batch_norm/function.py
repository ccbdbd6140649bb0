"""One differentiable BatchNorm call, on the kernels or on the reference."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import checks
from .._core.activations import check_activation
from .._core.routing import has_kernels, is_transformed, uses_kernels
from . import masked, ops, reference
from .arguments import Epilogue, State
from .observer import are_hooks_exact, current_observer
from .state import run_counted

_NUMBERS = (float, int)


def accepts(input: Any, state: State) -> bool:
    """Whether the kernels would take this call, and not raise. It runs and changes nothing."""
    mean, var, weight, bias, training, momentum, eps, _ = state
    if not is_dynamo_compiling():
        answer = ops.try_accepts(input, mean, var, weight, bias, training, momentum, eps)
        if answer is not None:
            return answer
    momentum = 0.0 if momentum is None else momentum
    return (
        (has_kernels(input, mean, var, weight, bias) and not input.is_nested)
        and (type(training) is bool and type(momentum) in _NUMBERS and type(eps) in _NUMBERS)
        and not is_transformed()
        and ops.accepts(input, mean, var, weight, bias, training, momentum, eps)
    )


def normalize(
    input: Tensor,
    state: State,
    epilogue: Epilogue,
    inplace: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    """Normalizes `input`, and brings the running statistics and the counter up to date.

    With a `mask`, only the positions where it is True count, and the others become 0.
    """
    if not is_dynamo_compiling():
        mean, var, weight, bias, training, momentum, eps, counter = state
        residual, activation, slope = epilogue
        output = ops.try_ordinary_call(
            input, mean, var, weight, bias, training, momentum, eps, activation, slope, residual,
            inplace, mask, counter,
        )  # fmt: skip
        if output is not None:
            return output
    if state.counter is None:
        return _normalize(input, state, epilogue, inplace, mask)
    return run_counted(
        lambda batch: _normalize(input, batch, epilogue, inplace, mask), input, state, mask
    )


def _normalize(
    input: Tensor, state: State, epilogue: Epilogue, inplace: bool, mask: Tensor | None
) -> Tensor:
    mean, var, weight, bias, training, momentum, eps, _ = state
    if not (type(momentum) is type(eps) is float):
        momentum, eps = checks.real("momentum", momentum), checks.real("eps", eps)
        state = State(mean, var, weight, bias, training, momentum, eps)
    epilogue = checked_epilogue(epilogue)
    if mask is not None:
        check_tensors(input, state, epilogue)
        masked.check_mask(mask, input)
    if not uses_kernels(input, mean, var, weight, bias, mask, *epilogue.tensors()):
        check_tensors(input, state, epilogue)
        if mask is not None:
            return masked.on_reference(input, mask, state, epilogue)
        assert momentum is not None
        return reference.batch_norm(
            input, mean, var, weight, bias, training, momentum, eps, *epilogue
        )
    exact_hooks = bool(are_hooks_exact())
    observer = current_observer()
    transform = ops.Transform(weight, bias, eps, epilogue, mask)
    if observer is None and (torch.compiler.is_compiling() or not (inplace or exact_hooks)):
        return ops.batch_norm(input, state, transform)
    inplace = inplace and observer is None  # It may rebuild something from the input.
    output, stats = ops.batch_norm_eager(
        input, state, transform, inplace=inplace, exact_hooks=exact_hooks
    )
    if observer is not None:
        observer.offer(output, input, stats, transform)
    return output


def checked_epilogue(epilogue: Epilogue) -> Epilogue:
    """With a slope of the type that its activation takes."""
    residual, activation, slope = epilogue
    check_activation(activation)
    if activation == "prelu":
        checks.check_tensor("negative_slope", slope)
    elif type(slope) is not float:
        return Epilogue(residual, activation, checks.real("negative_slope", slope))
    return epilogue


def check_tensors(input: Tensor, state: State, epilogue: Epilogue) -> None:
    residual, slopes = epilogue.tensors()
    checks.check_tensor("input", input)
    for name, value in zip(("running_mean", "running_var", "weight", "bias"), state, strict=False):
        checks.check_tensor(name, value, optional=True)
    checks.check_tensor("residual", residual, optional=True)
    if not isinstance(input, Tensor) or torch.jit.is_tracing():
        return
    # The reference would broadcast these, or fail only after updating the running statistics.
    if isinstance(residual, Tensor) and (
        residual.shape != input.shape or residual.device != input.device
    ):
        raise RuntimeError(
            f"expected residual to have the input's shape {list(input.shape)} on {input.device}, "
            f"but got {list(residual.shape)} on {residual.device}"
        )
    if slopes is None or input.dim() < 2:
        return
    if slopes.device != input.device or (slopes.numel() != 1 and slopes.numel() != input.size(1)):
        raise RuntimeError(
            f"expected negative_slope to have one value, or one for each of {input.size(1)} "
            f"channels, on {input.device}, but got shape {list(slopes.shape)} on {slopes.device}"
        )
