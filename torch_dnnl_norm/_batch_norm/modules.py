"""Drop-in replacements for the stock BatchNorm modules."""

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import checks, other_tools
from .._core.activations import DEFAULT_SLOPE, Activation, check_activation
from .._core.enums import RELU_FLAGS, Flags, checked_flags
from .._core.pool import release_on_free
from .._core.torch_private import BatchNormBase
from .._norm.epilogue import Epilogue
from . import reference
from .function import normalize
from .fx import trace_layer, trace_masked
from .state import state_of

_REBUILDERS = other_tools.SYNCHRONIZERS | other_tools.FREEZERS | other_tools.FOLDERS


class FusedBatchNorm(BatchNormBase):
    """What our BatchNorm modules share."""

    __constants__ = [*BatchNormBase.__constants__, "_frozen", "_needs_residual"]  # noqa: RUF012
    __jit_unused_properties__ = ["eps", "epsilon", "flags"]  # noqa: RUF012
    __del__ = release_on_free

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        epsilon: float | None = None,
        flags: Flags | int = Flags.NONE,
        activation: Activation | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        inplace: bool = False,
    ) -> None:
        flags = checked_flags(flags)
        check_activation(activation, in_module=True)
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
        BatchNormBase.__init__(
            self, num_features, eps, momentum, affine, track_running_stats, device, dtype
        )
        if not bias:
            self.register_parameter("bias", None)
        self.activation: Activation | None = "relu" if flags & RELU_FLAGS else activation
        self.negative_slope = checks.real("negative_slope", negative_slope)
        self.inplace = inplace
        self._frozen = bool(flags & Flags.USE_GLOBAL_STATS)
        self._needs_residual = bool(flags & Flags.FUSE_NORM_ADD_RELU)
        self._given_flags = int(flags)

    # Another name for `__dict__`. Torch 2.11's Dynamo reads `self.__dict__["eps"]` as `self.eps`,
    # and would call the property without end.
    _attributes = vars(torch.nn.Module)["__dict__"]

    @property
    def eps(self) -> float:  # type: ignore[override]
        # Whatever rebuilds a BatchNorm has to read this.
        if (tool := other_tools.calling_tool(_REBUILDERS)) is not None:
            self._refuse(tool.f_code.co_name)
        return self._attributes["eps"]

    @eps.setter
    def eps(self, value: float) -> None:
        self.__dict__["eps"] = value

    def _refuse(self, tool: str) -> None:
        synchronizes = tool in other_tools.SYNCHRONIZERS
        if self.activation is not None:
            lost = f"activation {self.activation!r}"
        elif self._frozen and synchronizes:
            lost = "flag USE_GLOBAL_STATS"
        else:
            return
        if synchronizes:
            advice = "call dn.SyncBatchNorm.convert_sync_batchnorm in its place"
        elif tool in other_tools.FREEZERS:
            advice = "call dn.freeze in its place"
        else:
            advice = "set the layer's activation to None, and apply that after the folded layer"
        raise TypeError(f"{tool} would drop the {lost} of a dn.{type(self).__name__}: {advice}")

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

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if not (other_tools.is_resetting() and self._frozen):
            super().register_buffer(name, tensor, persistent)

    def reset_running_stats(self) -> None:
        """Leaves frozen statistics alone: weight averaging resets every BatchNorm."""
        if not self._frozen:
            super().reset_running_stats()

    def reset_parameters(self) -> None:
        super().reset_running_stats()
        # Older releases of torch assume that an affine layer has a bias.
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Returns ``activation(normalize(input) * weight + bias + residual)``.

        With a bool `mask` of the input's shape less the channel axis, only the positions where it
        is True count, and the others become 0.
        """
        self._check_has_residual(residual)
        if not torch.jit.is_scripting():
            return self._run(input, Epilogue(residual, self.activation, self.negative_slope), mask)
        return self._scripted_forward(input, residual, mask)

    def _run(self, input: Tensor, epilogue: Epilogue, mask: Tensor | None) -> Tensor:
        if isinstance(input, Proxy):
            if mask is not None and (call := trace_masked(self, input, epilogue, mask)) is not None:
                return call
            return trace_layer(self, input, epilogue, self._frozen)
        self._check_input_dim(input)
        state = state_of(self, self.training and not self._frozen)
        return normalize(input, state, epilogue, self.inplace, mask)

    def _check_has_residual(self, residual: Tensor | None) -> None:
        if self._needs_residual and residual is None:
            raise ValueError("flags has FUSE_NORM_ADD_RELU, which needs a residual, but got None")

    def _scripted_forward(
        self, input: Tensor, residual: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        """`state_of` again, since TorchScript cannot pass a module to a function."""
        self._check_input_dim(input)
        momentum = 0.0 if self.momentum is None else self.momentum
        training = self.training and not self._frozen
        if mask is not None:
            return self._scripted_masked(input, residual, mask, training)
        if training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1.0 / float(self.num_batches_tracked)
        uses_buffers = self.track_running_stats or not training
        return reference.batch_norm(
            input, self.running_mean if uses_buffers else None,
            self.running_var if uses_buffers else None, self.weight, self.bias,
            training or self.running_mean is None, momentum, self.eps, residual, self.activation,
            self.negative_slope,
        )  # fmt: skip

    def _scripted_masked(
        self, input: Tensor, residual: Tensor | None, mask: Tensor, training: bool
    ) -> Tensor:
        if training and self.track_running_stats:
            raise RuntimeError("TorchScript cannot track a masked batch's statistics: call eval()")
        if mask.dtype != torch.bool or mask.shape != input.shape[:1] + input.shape[2:]:
            raise RuntimeError("expected a bool mask with the input's shape less the channel axis")
        mean: Tensor | None = self.running_mean
        var: Tensor | None = self.running_var
        if mean is not None and var is not None and not training:
            stats = mean, var
        else:
            stats = reference.masked_moments(input, mask)
        return reference.masked_apply(
            input, mask, stats[0], stats[1], self.weight, self.bias, self.eps, residual,
            self.activation, self.negative_slope,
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
