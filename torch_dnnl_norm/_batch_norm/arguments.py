"""The two values that describe a BatchNorm call, beside its input."""

from typing import NamedTuple

from torch import Tensor

from .._core.activations import DEFAULT_SLOPE, Activation


class State(NamedTuple):
    """What a layer brings to one call. The first seven are ``F.batch_norm``'s arguments."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    training: bool  # Whether the batch's own statistics normalize it.
    momentum: float | None  # None for a cumulative average, which needs the counter.
    eps: float
    counter: Tensor | None = None  # Advanced by one, if the input is accepted.


class Epilogue(NamedTuple):
    """What follows the normalization: ``activation(... + residual)``."""

    residual: Tensor | None = None
    activation: Activation | None = None
    slope: float | Tensor = DEFAULT_SLOPE  # A tensor for "prelu", and a number for any other.

    def tensors(self) -> tuple[Tensor | None, Tensor | None]:
        """The residual and the learned slopes: what can get a gradient."""
        return self.residual, self.slope if isinstance(self.slope, Tensor) else None

    def with_tensors(self, residual: Tensor | None, slopes: Tensor | None) -> "Epilogue":
        return Epilogue(residual, self.activation, self.slope if slopes is None else slopes)


NO_EPILOGUE = Epilogue()
