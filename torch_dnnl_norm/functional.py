"""The norms as differentiable functions."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling as _is_dynamo_compiling

from ._batch_norm import function as _batch_norm
from ._batch_norm.arguments import State as _State
from ._batch_norm.ops import try_ordinary_call as _try_ordinary_call
from ._core.activations import Activation
from ._core.enums import Algorithm
from ._group_norm import arguments as _groups
from ._group_norm import function as _group_norm
from ._lrn import function as _lrn
from ._lrn.ops import checked_window as _checked_window
from ._norm.epilogue import Epilogue as _Epilogue

__all__ = ["batch_norm", "group_norm", "instance_norm", "local_response_norm"]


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
    activation: Activation | None = None,
    negative_slope: float | Tensor = 0.01,
    residual: Tensor | None = None,
    inplace: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    """Returns ``activation(normalize(input) * weight + bias + residual)``.

    The positional arguments are those of :func:`torch.nn.functional.batch_norm`.

    Args:
        activation: None, or the name of an activation, such as "relu".
        negative_slope: The slope of "leaky_relu" below zero. For "prelu" it is a tensor of one
            value, or of one for each channel, which gets a gradient.
        residual: A tensor of the input's shape, in any layout, added before the activation.
        inplace: Permits overwriting a dense input that backward will not need. Use the return
            value either way.
        mask: A bool tensor with the input's shape less the channel axis. Only the positions where
            it is True count. Elsewhere the output and the input's gradient are 0.
    """
    # First, since packing the arguments would slow a small call.
    if not _is_dynamo_compiling():
        output = _try_ordinary_call(
            input, running_mean, running_var, weight, bias, training, momentum, eps, activation,
            negative_slope, residual, inplace, mask, None,
        )  # fmt: skip
        if output is not None:
            return output
    state = _State(running_mean, running_var, weight, bias, training, momentum, eps)
    epilogue = _Epilogue(residual, activation, negative_slope)
    return _batch_norm.normalize(input, state, epilogue, inplace, mask)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation | None = None,
    negative_slope: float | Tensor = 0.01,
    residual: Tensor | None = None,
    sample_scale: Tensor | None = None,
    sample_shift: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """Returns ``activation(z * sample_scale + sample_shift + residual)``.

    `z` is :func:`torch.nn.functional.group_norm` of the positional arguments. The other keywords
    are those of :func:`batch_norm`.

    Args:
        sample_scale, sample_shift: Of the shape (N, C), or that with trailing axes of size 1. They
            get gradients.
    """
    if num_groups is None:
        raise TypeError("expected num_groups to be an integer, but got None")
    groups = _groups.groups_of_call(num_groups, weight, bias, eps)
    epilogue = _Epilogue(residual, activation, negative_slope)
    modulation = _groups.Modulation(sample_scale, sample_shift)
    return _group_norm.normalize(input, groups, epilogue, modulation, inplace)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation | None = None,
    negative_slope: float | Tensor = 0.01,
    residual: Tensor | None = None,
    sample_scale: Tensor | None = None,
    sample_shift: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """:func:`torch.nn.functional.instance_norm`, with the keywords of :func:`group_norm`.

    An empty batch leaves the running statistics as they are.
    """
    groups = _groups.Groups(
        None, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )
    epilogue = _Epilogue(residual, activation, negative_slope)
    modulation = _groups.Modulation(sample_scale, sample_shift)
    return _group_norm.normalize(input, groups, epilogue, modulation, inplace)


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
    return _lrn.normalize(input, _checked_window(size, alpha, beta, k, algorithm, convention))
