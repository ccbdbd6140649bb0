"""Drop-in replacements for the stock BatchNorm and LRN modules."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import _StopRecomputationError

from . import _checks, _fx, _reference, functional
from ._enums import RELU_FLAGS, Algorithm, Flags, check_activation, checked_flags


def in_stock_layout(x: Tensor) -> Tensor:
    """`x`, arranged as stock BatchNorm arranges its output: a later view() may rely on that."""
    if x.is_contiguous():
        return x
    if x.dim() in (4, 5):
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        if x.is_contiguous(memory_format=layout):
            return x
        if x.stride(0) >= x.stride(2) >= x.stride(-2) >= x.stride(-1) > x.stride(1) > 0:
            return x.contiguous(memory_format=layout)
    return x.contiguous()


def run_layer(
    layer: Any,
    input: Tensor,
    residual: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    inplace: bool = False,
    frozen: bool = False,
    batch_norm: Any = functional.batch_norm,
) -> Tensor:
    """What a stock BatchNorm `layer` does with `input`, on our kernels and with fusion.

    Unlike stock, it counts the batch only once the input has been accepted.
    """
    if isinstance(input, Proxy):
        return _fx.batch_norm(layer, input, residual, activation, negative_slope, frozen)
    layer._check_input_dim(input)
    mean, var, momentum = layer.running_mean, layer.running_var, layer.momentum
    counter = None
    training = layer.training and not frozen
    if not training:
        training = mean is None and var is None
    elif layer.track_running_stats:
        counter = layer.num_batches_tracked
    else:
        mean = var = None

    running = None
    if momentum is None:
        momentum = 0.0
        if counter is not None and mean is not None and input.numel() != 0:
            # The factor stays a tensor: reading it would break a graph and wait for a GPU.
            running, momentum = (mean, var), 1.0
            mean, var = torch.zeros_like(mean), torch.zeros_like(var)

    try:
        output = batch_norm(
            input, mean, var, layer.weight, layer.bias, training, momentum, layer.eps,
            activation=activation, negative_slope=negative_slope, residual=residual,
            inplace=inplace,
        )  # fmt: skip
    except _StopRecomputationError:  # A checkpoint's rerun ends here, after the kernel has run.
        _count_batch(counter, running, (mean, var))
        raise
    _count_batch(counter, running, (mean, var))
    return output


def _count_batch(counter: Tensor | None, averages: Any, batch: tuple[Any, Any]) -> None:
    if counter is not None:
        counter.add_(1)
        if averages is not None:
            for average, value in zip(averages, batch, strict=True):
                average.add_((value - average) / counter)


class FusedBatchNorm(_BatchNorm):
    """What our BatchNorm modules share."""

    __constants__ = [*_BatchNorm.__constants__, "_frozen", "_needs_residual"]  # noqa: RUF012
    __jit_unused_properties__ = ["epsilon", "flags"]  # noqa: RUF012

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        epsilon: float | None = None,
        flags: Flags | int = Flags.NONE,
        activation: str | None = None,
        negative_slope: float = 0.01,
        inplace: bool = False,
    ) -> None:
        flags = checked_flags(flags)
        check_activation(activation)
        if flags & Flags.USE_SCALE and not affine:
            raise ValueError("flags has USE_SCALE, which needs affine=True, but got affine=False")
        if flags & Flags.USE_SHIFT and not (affine and bias):
            raise ValueError(
                f"flags has USE_SHIFT, which needs affine=True and bias=True, "
                f"but got {affine=} and {bias=}"
            )
        if flags & Flags.USE_GLOBAL_STATS and not track_running_stats:
            raise ValueError("flags has USE_GLOBAL_STATS, which needs track_running_stats=True")
        if flags & RELU_FLAGS and activation not in (None, "relu"):
            raise ValueError(f"flags has a fused ReLU, but got activation={activation!r}")
        eps = eps if epsilon is None else epsilon
        _BatchNorm.__init__(
            self, num_features, eps, momentum, affine, track_running_stats, device, dtype
        )
        if not bias:
            self.register_parameter("bias", None)
        self.activation = "relu" if flags & RELU_FLAGS else activation
        self.negative_slope = _checks.real("negative_slope", negative_slope)
        self.inplace = inplace
        self._frozen = bool(flags & Flags.USE_GLOBAL_STATS)
        self._needs_residual = bool(flags & Flags.FUSE_NORM_ADD_RELU)
        self._given_flags = int(flags)

    @property
    def epsilon(self) -> float:
        """oneDNN's name for `eps`."""
        return self.eps

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.eps = value

    @property
    def flags(self) -> Flags:
        """The flags that were given, with those that the other arguments imply."""
        flags = Flags(self._given_flags) & (Flags.USE_GLOBAL_STATS | RELU_FLAGS)
        if self.weight is not None:
            flags |= Flags.USE_SCALE
        if self.bias is not None:
            flags |= Flags.USE_SHIFT
        if self.activation != "relu":
            return flags & ~RELU_FLAGS
        return flags if self._needs_residual else flags | Flags.FUSE_NORM_RELU

    def reset_parameters(self) -> None:
        # Older releases of torch assume that an affine layer has a bias.
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns ``activation(normalize(input) * weight + bias + residual)``."""
        self._check_has_residual(residual)
        if not torch.jit.is_scripting():
            return run_layer(
                self, input, residual, self.activation, self.negative_slope, self.inplace,
                self._frozen,
            )  # fmt: skip
        return self._scripted_forward(input, residual)

    def _check_has_residual(self, residual: Tensor | None) -> None:
        if self._needs_residual and residual is None:
            raise ValueError("flags has FUSE_NORM_ADD_RELU, which needs a residual, but got None")

    def _scripted_forward(self, input: Tensor, residual: Tensor | None) -> Tensor:
        self._check_input_dim(input)
        momentum = 0.0 if self.momentum is None else self.momentum
        training = self.training and not self._frozen
        if training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1.0 / float(self.num_batches_tracked)
        return _reference.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias,
            training or self.running_mean is None, momentum, self.eps, self.activation,
            self.negative_slope, residual,
        )  # fmt: skip

    def extra_repr(self) -> str:
        parts = [super().extra_repr()]
        if self.activation is not None:
            parts.append(f"activation={self.activation!r}")
        if self.activation == "leaky_relu":
            parts.append(f"negative_slope={self.negative_slope}")
        for flag in (Flags.USE_GLOBAL_STATS, Flags.FUSE_NORM_ADD_RELU):
            if self.flags & flag:
                parts.append(str(flag.name))
        return ", ".join([*parts, "inplace=True"] if self.inplace else parts)


class BatchNorm1d(FusedBatchNorm, nn.BatchNorm1d):
    """:class:`torch.nn.BatchNorm1d` with oneDNN's flags, and a fused residual and activation."""


class BatchNorm2d(FusedBatchNorm, nn.BatchNorm2d):
    """:class:`torch.nn.BatchNorm2d` with oneDNN's flags, and a fused residual and activation."""


class BatchNorm3d(FusedBatchNorm, nn.BatchNorm3d):
    """:class:`torch.nn.BatchNorm3d` with oneDNN's flags, and a fused residual and activation."""


class LocalResponseNorm(nn.LocalResponseNorm):
    """:class:`torch.nn.LocalResponseNorm`, also within a channel and with any even window."""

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
        checked = _checks.lrn_arguments(size, alpha, beta, k, algorithm, convention)
        super().__init__(*checked[:4])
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
            return functional.local_response_norm(
                input, self.size, self.alpha, self.beta, self.k,
                algorithm=self.algorithm, convention=self.convention,
            )  # fmt: skip
        return _reference.lrn(
            input, self.size, self.alpha, self.beta, self.k, self._within, self.convention
        )

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, algorithm={self.algorithm.name}, "
            f"convention={self.convention!r}"
        )
