"""One differentiable BatchNorm call, on the kernels or on the reference."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import checks
from .._core.activations import check_activation
from .._core.routing import has_kernels, is_transformed, uses_kernels
from . import ops, reference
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


def normalize(input: Tensor, state: State, epilogue: Epilogue, inplace: bool = False) -> Tensor:
    """Normalizes `input`, and brings the running statistics and the counter up to date."""
    if not is_dynamo_compiling():
        mean, var, weight, bias, training, momentum, eps, counter = state
        residual, activation, slope = epilogue
        output = ops.try_ordinary_call(
            input, mean, var, weight, bias, training, momentum, eps, activation, slope, residual,
            inplace, counter,
        )  # fmt: skip
        if output is not None:
            return output
    if state.counter is None:
        return _normalize(input, state, epilogue, inplace)
    return run_counted(lambda batch: _normalize(input, batch, epilogue, inplace), input, state)


def _normalize(input: Tensor, state: State, epilogue: Epilogue, inplace: bool) -> Tensor:
    mean, var, weight, bias, training, momentum, eps, _ = state
    residual, activation, slope = epilogue
    if not (type(momentum) is type(eps) is type(slope) is float):
        momentum, eps = checks.real("momentum", momentum), checks.real("eps", eps)
        state = State(mean, var, weight, bias, training, momentum, eps)
        epilogue = Epilogue(residual, activation, checks.real("negative_slope", slope))
    if activation is not None:
        check_activation(activation)
    if not uses_kernels(input, mean, var, weight, bias, residual):
        check_tensors(input, state, residual)
        assert momentum is not None
        return reference.batch_norm(
            input, mean, var, weight, bias, training, momentum, eps, *epilogue
        )
    exact_hooks = bool(are_hooks_exact())
    observer = current_observer()
    if observer is None and (torch.compiler.is_compiling() or not (inplace or exact_hooks)):
        return ops.batch_norm(input, state, epilogue)
    output, stats = ops.batch_norm_eager(
        input, state, epilogue, inplace=inplace, exact_hooks=exact_hooks
    )
    if observer is not None:
        observer.offer(output, input, stats, ops.Transform(weight, bias, eps, epilogue))
    return output


def check_tensors(input: Tensor, state: State, residual: Tensor | None) -> None:
    checks.check_tensor("input", input)
    for name, value in zip(("running_mean", "running_var", "weight", "bias"), state, strict=False):
        checks.check_tensor(name, value, optional=True)
    checks.check_tensor("residual", residual, optional=True)
    if not (isinstance(residual, Tensor) and isinstance(input, Tensor)) or torch.jit.is_tracing():
        return
    # The reference would broadcast it, or fail only after updating the running statistics.
    if residual.shape != input.shape or residual.device != input.device:
        raise RuntimeError(
            f"expected residual to have the input's shape {list(input.shape)} on {input.device}, "
            f"but got {list(residual.shape)} on {residual.device}"
        )
