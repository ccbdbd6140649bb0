"""One differentiable BatchNorm call, on the kernels or on the reference."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import checks
from .._core.routing import has_kernels, is_transformed, uses_kernels
from .._norm.epilogue import Epilogue, check_fit, checked_epilogue
from .._norm.hooks import are_hooks_exact
from .._norm.ops import Transform
from . import masked, ops, reference
from .arguments import State
from .state import run_counted

_NUMBERS = (float, int)


def accepts(input: Tensor, state: State) -> bool:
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
    transform = Transform(weight, bias, eps, epilogue, mask)
    if torch.compiler.is_compiling() or not (inplace or exact_hooks):
        return ops.batch_norm(input, state, transform)
    return ops.batch_norm_eager(input, state, transform, inplace=inplace, exact_hooks=exact_hooks)


def check_tensors(input: Tensor, state: State, epilogue: Epilogue) -> None:
    check_fit(epilogue, input)
    for name, value in state.vectors().items():
        checks.check_tensor(name, value, optional=True)
