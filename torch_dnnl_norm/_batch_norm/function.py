"""One differentiable BatchNorm call, on the kernels or on the reference."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import checks
from .._core.activations import check_activation
from .._core.routing import uses_kernels
from . import ops, reference
from .arguments import Epilogue, State
from .observer import current_observer
from .state import run_counted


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
    if (observer := current_observer()) is not None:
        output, stats = ops.batch_norm_eager(input, state, epilogue, inplace=inplace)
        observer.offer(output, input, stats, ops.Transform(weight, bias, eps, epilogue))
        return output
    if inplace and not torch.compiler.is_compiling():
        return ops.batch_norm_eager(input, state, epilogue, inplace=True)[0]
    return ops.batch_norm(input, state, epilogue)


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
