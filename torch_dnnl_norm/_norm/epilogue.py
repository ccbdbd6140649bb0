"""What follows the normalization: its value, its checks, and its form in standard operators."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.activations import DEFAULT_SLOPE, Activation, activate, check_activation


class Epilogue(NamedTuple):
    """``activation(... + residual)``."""

    residual: Tensor | None = None
    activation: Activation | None = None
    slope: float | Tensor = DEFAULT_SLOPE  # A tensor for "prelu", and a number for any other.

    def tensors(self) -> tuple[Tensor | None, Tensor | None]:
        """The residual and the learned slopes: what can get a gradient."""
        return self.residual, self.slope if isinstance(self.slope, Tensor) else None

    def flat(self) -> tuple[Activation | None, float | Tensor, Tensor | None, Tensor | None]:
        """As the public operators take it: activation, negative_slope, residual and slopes."""
        residual, slopes = self.tensors()
        return self.activation, self.slope if slopes is None else 0.0, residual, slopes

    def with_residual(self, residual: Tensor | None) -> "Epilogue":
        return Epilogue(residual, self.activation, self.slope)

    def with_tensors(self, residual: Tensor | None, slopes: Tensor | None) -> "Epilogue":
        return Epilogue(residual, self.activation, self.slope if slopes is None else slopes)


NO_EPILOGUE = Epilogue()


def finish(
    z: Tensor, residual: Tensor | None, activation: str | None, slope: float | Tensor
) -> Tensor:
    """In TorchScript."""
    if residual is not None:
        z = z + residual.type_as(z)
    return activate(z, activation, slope)


def checked_epilogue(epilogue: Epilogue) -> Epilogue:
    """With a slope of the type that its activation takes."""
    residual, activation, slope = epilogue
    check_activation(activation)
    if activation == "prelu":
        checks.check_tensor("negative_slope", slope)
    elif type(slope) is not float:
        return Epilogue(residual, activation, checks.real("negative_slope", slope))
    return epilogue


def check_fit(epilogue: Epilogue, input: Tensor) -> None:
    """Standard operators would broadcast its tensors, or fail only after updating statistics."""
    residual, slopes = epilogue.tensors()
    checks.check_tensor("input", input)
    checks.check_tensor("residual", residual, optional=True)
    if not isinstance(input, Tensor) or torch.jit.is_tracing():
        return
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
