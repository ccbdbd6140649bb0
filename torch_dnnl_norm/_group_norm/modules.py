"""Drop-in replacements for the stock GroupNorm and InstanceNorm modules."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import checks
from .._core.activations import DEFAULT_SLOPE, Activation, check_activation
from .._core.pool import release_on_free
from .._core.torch_private import InstanceNormBase
from .._norm.epilogue import Epilogue
from .arguments import Modulation, groups_of
from .function import normalize, normalize_unbatched
from .fx import trace_layer
from .reference import modulate_and_finish


class FusedGroups(nn.Module):
    """What our GroupNorm and InstanceNorm modules share."""

    __del__ = release_on_free

    def _set_up(
        self, bias: bool, activation: Activation | None, negative_slope: float, inplace: bool
    ) -> None:
        check_activation(activation, in_module=True)
        if not bias:
            self.register_parameter("bias", None)
        self.activation: Activation | None = activation
        self.negative_slope = checks.real("negative_slope", negative_slope)
        self.inplace = inplace

    def reset_parameters(self) -> None:
        if isinstance(self, InstanceNormBase):
            self.reset_running_stats()
        # Older releases of torch assume that an affine layer has a bias.
        for parameter, fill in (self.weight, nn.init.ones_), (self.bias, nn.init.zeros_):
            if isinstance(parameter, Tensor):
                fill(parameter)

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None = None,
        sample_scale: Tensor | None = None,
        sample_shift: Tensor | None = None,
    ) -> Tensor:
        """Returns ``activation(z * sample_scale + sample_shift + residual)``.

        `z` is what stock's layer gives. The scale and the shift have the shape (N, C), or that with
        trailing axes of size 1.
        """
        if not torch.jit.is_scripting():
            epilogue = Epilogue(residual, self.activation, self.negative_slope)
            return self._run(input, epilogue, Modulation(sample_scale, sample_shift))
        z, slope = self._scripted_norm(input), self.negative_slope
        z = modulate_and_finish(z, sample_scale, sample_shift, residual, self.activation, slope)
        return z.squeeze(0) if z.dim() > input.dim() else z

    def _run(self, input: Tensor, epilogue: Epilogue, modulation: Modulation) -> Tensor:
        if isinstance(input, Proxy):
            return trace_layer(self, input, epilogue, modulation)
        run = normalize_unbatched if self._is_unbatched(input) else normalize
        return run(input, groups_of(self), epilogue, modulation, self.inplace)

    def _is_unbatched(self, input: Tensor) -> bool:
        return False

    def _scripted_norm(self, input: Tensor) -> Tensor:
        """Stock's, with a batch axis."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        parts = [super().extra_repr()]
        if self.activation is not None:
            parts.append(f"activation={self.activation!r}")
        if self.activation == "leaky_relu":
            parts.append(f"negative_slope={self.negative_slope}")
        return ", ".join([*parts, "inplace=True"] if self.inplace else parts)


class GroupNorm(FusedGroups, nn.GroupNorm):
    """:class:`torch.nn.GroupNorm` with a fused scale and shift, residual and activation."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        inplace: bool = False,
    ) -> None:
        nn.GroupNorm.__init__(self, num_groups, num_channels, eps, affine, device, dtype)
        self._set_up(bias, activation, negative_slope, inplace)

    def _scripted_norm(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class FusedInstanceNorm(FusedGroups, InstanceNormBase):
    """What our InstanceNorm modules share."""

    __constants__ = [*InstanceNormBase.__constants__, "_unbatched_rank"]  # noqa: RUF012
    _unbatched_rank: int

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: torch.types.Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        inplace: bool = False,
    ) -> None:
        InstanceNormBase.__init__(
            self, num_features, eps, momentum, affine, track_running_stats, device, dtype
        )
        self._set_up(bias, activation, negative_slope, inplace)

    def _is_unbatched(self, input: Tensor) -> bool:
        """Also makes stock's checks of the input."""
        checks.check_tensor("input", input)
        self._check_input_dim(input)
        axis = input.dim() - self._unbatched_rank
        if not torch.jit.is_tracing() and input.size(axis) != self.num_features:
            problem = (
                f"expected input's size at dim={axis} to match num_features "
                f"({self.num_features}), but got: {input.size(axis)}."
            )
            if self.affine:
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=2)
        return axis == 0

    def _scripted_norm(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batch = input.unsqueeze(0) if input.dim() == self._unbatched_rank else input
        use_input_stats = self.training or not self.track_running_stats
        momentum = 0.0 if self.momentum is None else self.momentum
        return F.instance_norm(
            batch, self.running_mean, self.running_var, self.weight, self.bias, use_input_stats,
            momentum, self.eps,
        )  # fmt: skip


class InstanceNorm1d(FusedInstanceNorm, nn.InstanceNorm1d):
    """:class:`torch.nn.InstanceNorm1d` with a fused scale and shift, residual and activation."""

    _unbatched_rank = 2


class InstanceNorm2d(FusedInstanceNorm, nn.InstanceNorm2d):
    """:class:`torch.nn.InstanceNorm2d` with a fused scale and shift, residual and activation."""

    _unbatched_rank = 3


class InstanceNorm3d(FusedInstanceNorm, nn.InstanceNorm3d):
    """:class:`torch.nn.InstanceNorm3d` with a fused scale and shift, residual and activation."""

    _unbatched_rank = 4
