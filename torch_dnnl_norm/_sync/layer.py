"""The SyncBatchNorm module."""

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._batch_norm.arguments import State
from .._batch_norm.function import normalize
from .._batch_norm.fx import path_of
from .._batch_norm.layout import in_stock_layout
from .._batch_norm.modules import FusedBatchNorm
from .._batch_norm.state import state_of
from .._core.activations import DEFAULT_SLOPE, Activation
from .._core.copying import deep_copy
from .._core.enums import Flags
from .._core.routing import uses_kernels
from .._norm.epilogue import Epilogue
from .exchange import Peers, ProcessGroup, peers_in
from .synchronizing import synchronize
from .training import train_layer


# It takes any rank, so tools that look for any of stock's three classes should find it. It is not
# an nn.SyncBatchNorm, because DDP refuses those on the CPU.
class SyncBatchNorm(FusedBatchNorm, nn.BatchNorm2d, nn.BatchNorm1d, nn.BatchNorm3d):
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
        process_group: ProcessGroup = None,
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
        check_process_group(process_group)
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

    def forward(
        self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Returns ``activation(normalize(input) * weight + bias + residual)``.

        With a `mask`, only the positions where it is True count, on this rank.
        """
        if not torch.jit.is_scripting():
            return self._run(input, Epilogue(residual, self.activation, self.negative_slope), mask)
        if self.training and not self._frozen:
            raise RuntimeError("TorchScript cannot synchronize SyncBatchNorm: call eval()")
        self._check_has_residual(residual)
        return self._scripted_forward(input, residual, mask)

    def _run(self, input: Tensor, epilogue: Epilogue, mask: Tensor | None) -> Tensor:
        if not isinstance(input, Proxy):
            state = state_of(self, self.training and not self._frozen)
            if self._stock_layout and uses_kernels(input):
                input = in_stock_layout(input, state, self._peers() is not None)
            return self._normalize(input, state, epilogue, self.inplace, mask)
        # Standard operators would stop synchronizing, so the graph calls this very module.
        if not (path := path_of(self, input)):
            raise RuntimeError("torch.fx can trace SyncBatchNorm only as a part of another module")
        arguments = (input,) if epilogue.residual is None else (input, epilogue.residual)
        keywords = {} if mask is None else {"mask": mask}
        return input.tracer.create_proxy("call_module", path, arguments, keywords)

    def _peers(self) -> Peers | None:
        return peers_in(self.process_group) if self.training and not self._frozen else None

    def _normalize(
        self,
        input: Tensor,
        state: State,
        epilogue: Epilogue,
        inplace: bool,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Synchronized if the layer is training and has peers, and else plain BatchNorm."""
        if (peers := self._peers()) is not None:
            return train_layer(self, input, state, epilogue, peers, mask)
        self._check_has_residual(epilogue.residual)
        self._check_input_dim(input)
        return normalize(input, state, epilogue, inplace, mask)

    def __deepcopy__(self, memo: dict[int, object]) -> "SyncBatchNorm":
        # A process group cannot be copied. A copy, say for averaged weights, shares it.
        memo[id(self.process_group)] = self.process_group
        return deep_copy(self, memo)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_group: ProcessGroup = None
    ) -> nn.Module:
        """Turns every BatchNorm layer in `module`, stock, ours or converted, into this class.

        Parameters, buffers, state-dict keys, hooks and fusions are kept. Returns `module`, or a new
        layer if it is such a layer itself.
        """
        check_process_group(process_group)
        return synchronize(module, process_group, SyncBatchNorm)


def check_process_group(value: object) -> None:
    dist = torch.distributed
    if value is None or (
        dist.is_available()
        and (isinstance(value, dist.ProcessGroup) or value == dist.GroupMember.NON_GROUP_MEMBER)
    ):
        return
    raise TypeError(f"expected process_group to be a ProcessGroup or None, but got {value!r}")
