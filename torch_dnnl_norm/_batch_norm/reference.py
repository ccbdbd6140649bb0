"""BatchNorm in standard operators, for wherever our kernels cannot or must not run.

Everything here is TorchScript.
"""

import torch.nn.functional as F
from torch import Tensor

from .._core.activations import activate


def finish(z: Tensor, residual: Tensor | None, activation: str | None, slope: float) -> Tensor:
    """The epilogue."""
    if residual is not None:
        z = z + residual.type_as(z)
    return activate(z, activation, slope)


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
    slope: float,
) -> Tensor:
    z = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return finish(z, residual, activation, slope)
