"""BatchNorm and LRN as differentiable functions."""

import torch as _torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling as _is_dynamo_compiling

from . import _checks, _fx, _reference
from ._enums import Algorithm
from ._enums import check_activation as _check_activation
from ._library import HAS_CUDA as _HAS_CUDA
from ._library import ops as _ops
from ._library import try_batch_norm as _try_batch_norm
from ._recompute import current as _recompute_block
from ._routing import uses_kernels as _uses_kernels

__all__ = ["batch_norm", "local_response_norm"]

_batch_norm = _ops.batch_norm.default
_batch_norm_eager = _ops._batch_norm_eager.default
_lrn = _ops.lrn.default


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """Returns ``activation(normalize(input) * weight + bias + residual)``.

    The positional arguments are those of :func:`torch.nn.functional.batch_norm`.

    Args:
        activation: None, "relu", "leaky_relu", "relu6", "silu" or "hardswish".
        negative_slope: The slope of "leaky_relu" below zero.
        residual: A tensor of the input's shape, in any layout, added before the activation.
        inplace: Permits overwriting a dense input that backward will not need. Use the return
            value either way.
    """
    if not _is_dynamo_compiling():
        output = _try_batch_norm(
            _HAS_CUDA, input, running_mean, running_var, weight, bias, training, momentum, eps,
            activation, negative_slope, residual, inplace,
        )  # fmt: skip
        if output is not None:
            return output
    if not (type(momentum) is type(eps) is type(negative_slope) is float):
        momentum, eps = _checks.real("momentum", momentum), _checks.real("eps", eps)
        negative_slope = _checks.real("negative_slope", negative_slope)
    if activation is not None:
        _check_activation(activation)
    arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
    fusion = activation, negative_slope, residual
    if not _uses_kernels(input, running_mean, running_var, weight, bias, residual):
        _check_reference_tensors(*arguments[:5], residual)
        return _reference.batch_norm(*arguments, *fusion)
    if (block := _recompute_block()) is not None:
        output, stats = _batch_norm_eager(*arguments, *fusion, inplace)
        block.offer(output, stats, input, residual, weight, bias, eps, activation, negative_slope)
        return output
    if inplace and not _torch.compiler.is_compiling():
        return _batch_norm_eager(*arguments, *fusion, True)[0]
    return _batch_norm(*arguments + fusion)


def local_response_norm(
    input: Tensor,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    algorithm: Algorithm = Algorithm.LRN_ACROSS_CHANNELS,
    convention: str = "torch",
) -> Tensor:
    """Returns ``x * (k + alpha / S * sum(x ** 2)) ** -beta``, for an input of rank 3 or more.

    Args:
        algorithm: Across channels, the sum runs over `size` neighbouring channels, and S is
            `size`. Within a channel, it runs over a window of side `size` on each spatial axis,
            and S is ``size ** spatial_rank``.
        convention: Where an even window lies. "torch" reaches one further back, "onnx" one further
            ahead, and "onednn" neither.
    """
    size, alpha, beta, k, kind, convention = _checks.lrn_arguments(
        size, alpha, beta, k, algorithm, convention
    )
    if _uses_kernels(input):
        return _lrn(input, size, alpha, beta, k, kind, convention)
    _checks.check_tensor("input", input)
    if isinstance(input, Tensor):
        if input.dim() < 3:
            raise ValueError(f"expected input to have at least 3 dimensions, got {input.shape}")
        if input.dtype not in _checks.FLOAT_DTYPES:
            raise NotImplementedError(f"expected a floating-point input, but got {input.dtype}")
    within = kind == Algorithm.LRN_WITHIN_CHANNEL
    reference = _fx.lrn if isinstance(input, _torch.fx.Proxy) else _reference.lrn
    return reference(input, size, alpha, beta, k, within, convention)


def _check_reference_tensors(input: Tensor, *optional: Tensor | None) -> None:
    _checks.check_tensor("input", input)
    names = "running_mean", "running_var", "weight", "bias", "residual"
    for name, value in zip(names, optional, strict=True):
        _checks.check_tensor(name, value, optional=True)
    residual = optional[-1]
    if not (isinstance(residual, Tensor) and isinstance(input, Tensor)) or _torch.jit.is_tracing():
        return
    # The reference would broadcast it, or fail only after updating the running statistics.
    if residual.shape != input.shape or residual.device != input.device:
        raise RuntimeError(
            f"expected residual to have the input's shape {list(input.shape)} on {input.device}, "
            f"but got {list(residual.shape)} on {residual.device}"
        )
