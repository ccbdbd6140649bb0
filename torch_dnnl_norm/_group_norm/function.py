"""One differentiable GroupNorm or InstanceNorm call, on the kernels or on stock's."""

import numbers

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import carriers, checks
from .._core.routing import is_transformed, uses_kernels
from .._norm.epilogue import Epilogue, check_fit, checked_epilogue
from .._norm.hooks import are_hooks_exact
from . import ops
from .arguments import Groups, Modulation
from .layout import as_autocast_would, autocast_widens, widened
from .reference import modulate_and_finish

_NUMBERS = (float, int)


def accepts(input: Tensor, groups: Groups) -> bool:
    """Whether the kernels would take this call, and not raise. It runs and changes nothing."""
    if not is_dynamo_compiling() and (answer := ops.try_accepts(input, *groups)) is not None:
        return answer
    num_groups, mean, var, weight, bias, use_input_stats, momentum, eps = groups
    return (
        (uses_kernels(input, mean, var, weight, bias) and not input.is_nested)
        and (num_groups is None or _is_count(num_groups))
        and (type(use_input_stats) is bool and type(momentum) in _NUMBERS and type(eps) in _NUMBERS)
        and ops.accepts(input, *groups)
    )


def _is_count(value: int) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and 0 < value < 2**63


def normalize(
    input: Tensor, groups: Groups, epilogue: Epilogue, modulation: Modulation, inplace: bool = False
) -> Tensor:
    """Normalizes `input`, and brings any running statistics up to date."""
    if isinstance(input, Tensor) and autocast_widens(input, groups):
        input, groups = as_autocast_would(input, groups)
        residual, slopes = epilogue.tensors()
        epilogue = epilogue.with_tensors(residual, widened(slopes))
    if not is_dynamo_compiling():
        output = ops.try_ordinary_call(input, *groups, *epilogue, *modulation, inplace)
        if output is not None:
            return output
        if carriers.is_carrier(type(input)) and not is_transformed():
            return _beneath_carriers(input, groups, epilogue, modulation)
    epilogue = checked_epilogue(epilogue)
    vectors = groups.running_mean, groups.running_var, groups.weight, groups.bias
    tensors = *vectors, *epilogue.tensors(), *modulation
    if not (uses_kernels(input, *tensors) and _suits_the_operator(input, groups)):
        return _on_stock(input, groups, epilogue, modulation)
    exact_hooks = bool(are_hooks_exact())
    if torch.compiler.is_compiling() or not (inplace or exact_hooks):
        return ops.group_norm(input, groups, epilogue, modulation)
    return ops.group_norm_eager(
        input, groups, epilogue, modulation, inplace=inplace, exact_hooks=exact_hooks
    )


def normalize_unbatched(
    input: Tensor, groups: Groups, epilogue: Epilogue, modulation: Modulation, inplace: bool = False
) -> Tensor:
    """For one sample of InstanceNorm's, and other tensors that lack the batch axis too."""
    residual, scale, shift = (
        each.unsqueeze(0) if isinstance(each, Tensor) else each
        for each in (epilogue.residual, *modulation)
    )
    epilogue, modulation = epilogue.with_residual(residual), Modulation(scale, shift)
    return normalize(input.unsqueeze(0), groups, epilogue, modulation, inplace).squeeze(0)


def _beneath_carriers(
    input: Tensor, groups: Groups, epilogue: Epilogue, modulation: Modulation
) -> Tensor:
    given = input, epilogue.residual, *modulation
    x, residual, scale, shift = map(carriers.plain, given)
    output = normalize(x, groups, epilogue.with_residual(residual), Modulation(scale, shift))
    return carriers.carried(output, [input])


def _on_stock(input: Tensor, groups: Groups, epilogue: Epilogue, modulation: Modulation) -> Tensor:
    """So stock also raises its own errors for the arguments that it has."""
    check_fit(epilogue, input)
    for name, values in zip(("sample_scale", "sample_shift"), modulation, strict=True):
        _check_modulation(name, values, input)
    num_groups, mean, var, weight, bias, use_input_stats, momentum, eps = groups
    if num_groups is not None:
        z = F.group_norm(input, num_groups, weight, bias, eps)
    else:
        z = F.instance_norm(input, mean, var, weight, bias, use_input_stats, momentum, eps)
    return modulate_and_finish(z, modulation.scale, modulation.shift, *epilogue)


def _suits_the_operator(input: Tensor, groups: Groups) -> bool:
    """On an empty batch, stock's InstanceNorm raises or makes its running statistics NaN."""
    is_empty = groups.num_groups is None and not input.is_nested and input.numel() == 0
    return is_empty or accepts(input, groups)


def _check_modulation(name: str, values: Tensor | None, input: Tensor) -> None:
    checks.check_tensor(name, values, optional=True)
    if not (isinstance(values, Tensor) and isinstance(input, Tensor)) or torch.jit.is_tracing():
        return
    cells = input.shape[:2]
    if values.shape != (*cells, *[1] * (values.dim() - 2)) or values.device != input.device:
        raise RuntimeError(
            f"expected {name} to have shape {list(cells)}, or that with trailing axes of size 1, "
            f"on {input.device}, but got {list(values.shape)} on {values.device}"
        )
