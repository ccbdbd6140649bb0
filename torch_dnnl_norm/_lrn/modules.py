"""The drop-in replacement for stock's LRN module."""

import torch
from torch import Tensor, nn

from .._core.enums import Algorithm
from .._core.pool import release_on_free
from . import reference
from .function import normalize
from .ops import checked_window


class LocalResponseNorm(nn.LocalResponseNorm):
    """:class:`torch.nn.LocalResponseNorm`, also within a channel and with any even window."""

    __del__ = release_on_free

    def __init__(
        self,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        algorithm: Algorithm = Algorithm.LRN_ACROSS_CHANNELS,
        convention: str = "torch",
    ) -> None:
        checked = checked_window(size, alpha, beta, k, algorithm, convention)
        super().__init__(checked.size, checked.alpha, checked.beta, checked.k)
        self._within = algorithm == Algorithm.LRN_WITHIN_CHANNEL
        self.convention = convention

    __jit_unused_properties__ = ["algorithm"]  # noqa: RUF012

    @property
    def algorithm(self) -> Algorithm:
        """Where the window lies."""
        return Algorithm.LRN_WITHIN_CHANNEL if self._within else Algorithm.LRN_ACROSS_CHANNELS

    @algorithm.setter
    def algorithm(self, value: Algorithm) -> None:
        self._within = Algorithm(value) == Algorithm.LRN_WITHIN_CHANNEL

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            window = self.size, self.alpha, self.beta, self.k, self.algorithm, self.convention
            return normalize(input, checked_window(*window))
        return reference.lrn(
            input, self.size, self.alpha, self.beta, self.k, self._within, self.convention
        )

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, algorithm={self.algorithm.name}, "
            f"convention={self.convention!r}"
        )
