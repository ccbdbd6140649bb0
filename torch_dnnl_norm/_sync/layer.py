"""The SyncBatchNorm module."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .. import _fx
from .._enums import Flags
from .._modules import FusedBatchNorm, in_stock_layout, run_layer
from .exchange import peers_in
from .training import train_layer


def run_sync_layer(
    layer: Any, input: Tensor, residual: Tensor | None, activation: str | None, slope: float
) -> Tensor:
    """Synchronized if `layer` is training and has peers, and else plain BatchNorm."""
    if layer._stock_layout and isinstance(input, Tensor):
        input = in_stock_layout(input)
    peers = peers_in(layer.process_group) if layer.training and not layer._frozen else None
    if peers is not None:
        return train_layer(layer, input, residual, activation, slope, peers)
    layer._check_has_residual(residual)
    return run_layer(layer, input, residual, activation, slope, layer.inplace, layer._frozen)


class SyncBatchNorm(FusedBatchNorm):
    """BatchNorm with statistics over all ranks of `process_group`, on the CPU or the GPU.

    It takes the arguments of :class:`torch.nn.SyncBatchNorm` and the keywords of
    :class:`BatchNorm2d`, and any input of rank 2 or more. In eval mode, with one rank, or with no
    process group, it is plain BatchNorm and communicates nothing.
    """

    _stock_layout = False  # Set on a layer that took a stock one's place.

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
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
        check_group(process_group)
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias,
            epsilon=epsilon, flags=flags, activation=activation, negative_slope=negative_slope,
            inplace=inplace,
        )  # fmt: skip
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        if not torch.jit.is_tracing() and input.size(1) == 0:
            raise ValueError("SyncBatchNorm number of input channels should be non-zero")

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns ``activation(normalize(input) * weight + bias + residual)``."""
        if not torch.jit.is_scripting():
            return self._run(input, residual)
        if self.training and not self._frozen:
            raise RuntimeError("TorchScript cannot synchronize SyncBatchNorm: call eval()")
        self._check_has_residual(residual)
        return self._scripted_forward(input, residual)

    def _run(self, input: Tensor, residual: Tensor | None) -> Tensor:
        if not isinstance(input, Proxy):
            return run_sync_layer(self, input, residual, self.activation, self.negative_slope)
        # Standard operators would stop synchronizing, so the graph calls this very module.
        if not (path := _fx.path_of(self, input)):
            raise RuntimeError("torch.fx can trace SyncBatchNorm only as a part of another module")
        arguments = (input,) if residual is None else (input, residual)
        return input.tracer.create_proxy("call_module", path, arguments, {})

    def __deepcopy__(self, memo: dict[int, Any]) -> "SyncBatchNorm":
        # A process group cannot be copied. A copy, say for averaged weights, shares it.
        memo[id(self.process_group)] = self.process_group
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Turns every BatchNorm layer in `module`, stock, ours or converted, into this class.

        Parameters, buffers, state-dict keys, hooks and fusions are kept. Returns `module`, or a new
        layer if it is such a layer itself.
        """
        from .._convert.sync import synchronize  # The converter is built on this file.

        check_group(process_group)
        return synchronize(module, process_group)


def check_group(group: Any) -> None:
    dist = torch.distributed
    if group is None or (
        dist.is_available()
        and (isinstance(group, dist.ProcessGroup) or group == dist.GroupMember.NON_GROUP_MEMBER)
    ):
        return
    raise TypeError(f"expected process_group to be a ProcessGroup or None, but got {group!r}")
