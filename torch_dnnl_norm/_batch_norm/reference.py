"""BatchNorm in standard operators, for wherever our kernels cannot or must not run.

Everything here is TorchScript.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._norm.epilogue import finish


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None,
    activation: str | None,
    slope: float | Tensor,
) -> Tensor:
    z = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return finish(z, residual, activation, slope)


def only_where(values: Tensor, mask: Tensor | None) -> Tensor:
    """Zero at the positions that do not count, whatever they held."""
    return values if mask is None else torch.where(mask.unsqueeze(1), values, values.new_zeros([]))


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def spread(vector: Tensor, like: Tensor) -> Tensor:
    """A value per channel, to be broadcast."""
    return vector.to(like.dtype).reshape([-1] + [1] * (like.dim() - 2))


def masked_moments(input: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The means and the biased variances, which are 0 if no position counts."""
    x, count = only_where(widen(input), mask), mask.sum().clamp(min=1)
    axes = [0] + list(range(2, input.dim()))  # noqa: RUF005
    mean = x.sum(axes) / count
    return mean, only_where(x - spread(mean, x), mask).square().sum(axes) / count


def masked_apply(
    input: Tensor,
    mask: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    activation: str | None,
    slope: float | Tensor,
) -> Tensor:
    x = widen(input)
    z = only_where(x - spread(mean, x), mask) * torch.rsqrt(spread(var, x) + eps)
    if weight is not None:
        z = z * spread(weight, x)
    if bias is not None:
        z = z + spread(bias, x)
    if residual is not None:
        residual = only_where(residual, mask)
    return only_where(finish(z, residual, activation, slope), mask).to(input.dtype)
