"""What follows stock's GroupNorm or InstanceNorm, where our kernels cannot or must not run.

Everything here is TorchScript.
"""

from torch import Tensor

from .._norm.epilogue import finish


def _spread(values: Tensor, like: Tensor) -> Tensor:
    return values.type_as(like).reshape([like.size(0), like.size(1)] + [1] * (like.dim() - 2))


def modulate_and_finish(
    z: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    slope: float | Tensor,
) -> Tensor:
    if scale is not None:
        z = z * _spread(scale, z)
    if shift is not None:
        z = z + _spread(shift, z)
    return finish(z, residual, activation, slope)
