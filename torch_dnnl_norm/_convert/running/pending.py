"""The norm calls that have been checked, and wait to learn what follows them."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._batch_norm.arguments import Epilogue, State
from ..._batch_norm.function import normalize
from ..._core import torch_private
from ..._core.activations import GATED, Activation
from ..._core.routing import has_kernels
from ..._lrn import ops as lrn_ops
from ..._statistics.guarding import Snapshot
from ..._sync import SyncBatchNorm


class Norm:
    """It runs late, so it must not fail."""

    residual: Tensor | None = None
    owns_residual = False
    snapshots: tuple[Snapshot, ...] = ()  # Of guarded layers whose forward started it.

    def __init__(self, layer: nn.Module | None, input: Tensor, owns: bool) -> None:
        self.layer, self.input, self.owns_input = layer, input, owns

    def changes(self, tensor: Tensor) -> bool:
        """Whether running it changes what `tensor` holds."""
        return False

    def combine(self, operator: str, operand: Any) -> bool:
        """Takes in arithmetic with a value for each channel, if it can."""
        return False

    def add(self, residual: Any, owns: bool, comes_first: bool) -> bool:
        """Takes `residual` as one more term, unless the add would broadcast or promote."""
        x = self.input
        if not has_kernels(residual) or residual.is_nested or residual.shape != x.shape:
            return False
        if residual.dtype is not x.dtype or residual.device != x.device:
            return False
        if not owns and self.changes(residual):
            return False
        # A sum is laid out as its first term. Declining instead would let a saved-tensor hook
        # decide what a checkpoint's rerun fuses.
        if comes_first and residual.stride() != x.stride():
            if 0 in residual.stride():
                return False
            self.input, self.owns_input = torch.empty_like(residual).copy_(x), True
        if self.residual is not None:
            residual, owns = self.residual + residual, True
        self.residual, self.owns_residual = residual, owns
        return True

    def takes_slopes(self, slopes: Any) -> bool:
        """Whether stock's PReLU would take them, and keep the dtype."""
        x = self.input
        if not has_kernels(slopes) or slopes.is_nested or slopes.device != x.device:
            return False
        if slopes.shape not in ((), (1,), (x.shape[1],)):
            return False
        if x.dtype is torch.float64 or not torch.is_autocast_enabled(x.device.type):
            return slopes.dtype is x.dtype
        narrow = torch.get_autocast_dtype(x.device.type)
        return x.dtype is narrow and slopes.dtype in (narrow, torch.float32)

    def run(self, activation: Activation | None, slope: float | Tensor) -> Tensor:
        raise NotImplementedError


class LocalResponseNorm(Norm):
    """It takes nothing in, so it runs at once."""

    window: lrn_ops.Window

    def run(self, activation: Activation | None, slope: float | Tensor) -> Tensor:
        return lrn_ops.lrn(self.input, self.window)


class BatchNorm(Norm):
    stock_saves_input = True
    synchronizer: SyncBatchNorm | None = None

    def __init__(self, layer: nn.Module | None, input: Tensor, owns: bool, state: State) -> None:
        self.layer, self.input, self.owns_input, self.state = layer, input, owns, state

    def changes(self, tensor: Tensor) -> bool:
        state = self.state
        if not state.training:
            return False
        for buffer in (state.running_mean, state.running_var, state.counter):
            if buffer is not None and torch_private.shares_memory(tensor, buffer):
                return True
        return False

    def run(self, activation: Activation | None, slope: float | Tensor) -> Tensor:
        x, state, residual = self.input, self.state, self.residual
        if activation is not None and activation not in GATED and torch.is_grad_enabled():
            # Backward will read these again. Stock's does not, so a program may overwrite them.
            if residual is not None and not self.owns_residual:
                residual = residual.clone()
            if not (self.stock_saves_input or self.owns_input):
                x = x.clone()
        overwrites = self.owns_input and not x.requires_grad and not _may_be_watched()
        epilogue = Epilogue(residual, activation, slope)
        run = normalize if self.synchronizer is None else self.synchronizer._normalize
        if not self.snapshots:
            return run(x, state, epilogue, overwrites)
        try:
            return run(x, state, epilogue, overwrites)
        finally:
            for snapshot in self.snapshots:
                snapshot.undo_what_does_not_count()


class Arithmetic(BatchNorm):
    """A frozen norm that is written out, as ``x * scale + shift`` or ``(x - mean) / deviation``.

    The program computes its vectors as written. Only the steps of full size are taken in.
    """

    stock_saves_input = False

    def __init__(self, layer: nn.Module | None, input: Tensor, owns: bool) -> None:
        zeros = input.new_zeros(input.shape[1])
        super().__init__(layer, input, owns, State(zeros, zeros, None, None, False, 0.0, 1.0))
        self.is_new = True

    def combine(self, operator: str, operand: Any) -> bool:
        x, state = self.input, self.state
        if self.residual is not None or not is_for_each_channel(operand, x):
            return False
        if operand.dtype is not x.dtype:
            return False
        vector, weight, bias = operand.reshape(-1), state.weight, state.bias
        if operator == "Sub" and self.is_new and not vector.requires_grad:
            self.state = state._replace(running_mean=vector)
        elif operator in ("Add", "Sub"):
            vector = vector if operator == "Add" else -vector
            self.state = state._replace(bias=vector if bias is None else bias + vector)
        elif bias is None:  # Scaling a sum would round differently where its terms cancel.
            vector = vector if operator == "Mult" else vector.reciprocal()
            self.state = state._replace(weight=vector if weight is None else weight * vector)
        else:
            return False
        self.is_new = False
        return True


def is_for_each_channel(operand: Any, x: Tensor) -> bool:
    """Whether `operand` broadcasts to `x` along every axis but the channels'."""
    if not has_kernels(operand) or operand.is_nested or operand.device != x.device:
        return False
    shape = (x.shape[1],) + (1,) * (x.dim() - 2)
    return operand.shape in (shape, (1, *shape))


def _may_be_watched() -> bool:
    """A dispatch mode sees every tensor, and may keep it. A compiler plans memory itself."""
    return torch.compiler.is_dynamo_compiling() or torch_private.dispatch_modes() > 0
