"""What describes a BatchNorm call, beside its input and its Epilogue."""

from typing import NamedTuple

from torch import Tensor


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

    def statistics(self) -> tuple[Tensor | None, Tensor | None]:
        return self.running_mean, self.running_var

    def vectors(self) -> dict[str, Tensor | None]:
        """Each tensor with a value for each channel, by its name."""
        mean, var = self.statistics()
        return {"running_mean": mean, "running_var": var, "weight": self.weight, "bias": self.bias}
