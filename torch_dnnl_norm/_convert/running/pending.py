"""The norm calls that have been checked, and wait to learn what follows them."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._batch_norm.arguments import State
from ..._batch_norm.function import normalize
from ..._core import carriers, torch_private
from ..._core.activations import GATED, Activation
from ..._core.checks import FLOAT_DTYPES
from ..._core.routing import has_kernels
from ..._group_norm import function as group_norm
from ..._group_norm.arguments import NO_MODULATION, Groups, Modulation
from ..._lrn import ops as lrn_ops
from ..._norm.epilogue import Epilogue
from ..._statistics.guarding import Snapshot
from ..._sync import SyncBatchNorm


class Norm:
    """It runs late, so it must not fail."""

    residual: Tensor | None = None
    owns_residual = False
    snapshots: tuple[Snapshot, ...] = ()  # Of guarded layers whose forward started it.
    carriers: tuple[Tensor, ...] = ()  # The operands whose metadata the result gets, in order.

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
        x, given = self.input, residual
        residual = carriers.plain(residual) if self.carriers else residual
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
        if self.carriers and carriers.is_carrier(type(given)):
            self.carriers = (given, *self.carriers) if comes_first else (*self.carriers, given)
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

    def _epilogue(self, activation: Activation | None, slope: float | Tensor) -> Epilogue:
        residual = self.residual
        if residual is not None and not self.owns_residual and _is_read_again(activation):
            residual = residual.clone()
        return Epilogue(residual, activation, slope)

    def _may_overwrite(self, x: Tensor) -> bool:
        return self.owns_input and not x.requires_grad and not _may_be_watched()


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
        return state.training and _is_among(
            tensor, state.running_mean, state.running_var, state.counter
        )

    def run(self, activation: Activation | None, slope: float | Tensor) -> Tensor:
        x, state, epilogue = self.input, self.state, self._epilogue(activation, slope)
        if not (self.stock_saves_input or self.owns_input) and _is_read_again(activation):
            x = x.clone()
        overwrites = self._may_overwrite(x)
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


class GroupNorm(Norm):
    """Or InstanceNorm. It also takes in a scale, and then a shift, for each sample."""

    scale: Tensor | None = None
    shift: Tensor | None = None

    def __init__(self, layer: nn.Module | None, input: Tensor, owns: bool, groups: Groups) -> None:
        self.layer, self.input, self.owns_input, self.groups = layer, input, owns, groups

    def changes(self, tensor: Tensor) -> bool:
        groups = self.groups
        return groups.use_input_stats and _is_among(tensor, groups.running_mean, groups.running_var)

    def combine(self, operator: str, operand: Any) -> bool:
        if self.residual is not None or self.shift is not None or not self._is_for_cells(operand):
            return False
        if operator != "Add" and (operator != "Mult" or self.scale is not None):
            return False
        x = self.input
        if operator == "Add" and self.scale is None and operand.shape == x.shape:
            return False  # It is a residual.
        values = operand.reshape(-1, x.shape[1]).expand(x.shape[0], -1)
        self.scale, self.shift = (self.scale, values) if operator == "Add" else (values, None)
        return True

    def _is_for_cells(self, operand: Any) -> bool:
        """Whether arithmetic with it keeps the dtype and the layout."""
        x = self.input
        if not (is_for_each_channel(operand, x) or is_for_each_channel(operand, x, x.shape[0])):
            return False
        if operand.dtype not in FLOAT_DTYPES or self.changes(operand):
            return False
        is_in_order = operand.dim() < x.dim() or operand.stride(0) >= operand.stride(1)
        return is_in_order and torch.promote_types(x.dtype, operand.dtype) == x.dtype

    def run(self, activation: Activation | None, slope: float | Tensor) -> Tensor:
        x, epilogue = self.input, self._epilogue(activation, slope)
        modulation = Modulation(self.scale, self.shift)
        return group_norm.normalize(x, self.groups, epilogue, modulation, self._may_overwrite(x))


class UnbatchedInstanceNorm(GroupNorm):
    """Its channels are the first axis, where nothing else expects them."""

    def combine(self, operator: str, operand: Any) -> bool:
        return False

    def takes_slopes(self, slopes: Any) -> bool:
        return super().takes_slopes(slopes) and slopes.numel() == 1

    def run(self, activation: Activation | None, slope: float | Tensor) -> Tensor:
        epilogue = self._epilogue(activation, slope)
        return group_norm.normalize_unbatched(self.input, self.groups, epilogue, NO_MODULATION)


def is_for_each_channel(operand: Any, x: Tensor, samples: int = 1) -> bool:
    """Whether `operand` has a value for each channel of `x`, for so many samples."""
    if not has_kernels(operand) or operand.is_nested or operand.device != x.device:
        return False
    shape = (x.shape[1],) + (1,) * (x.dim() - 2)
    return operand.shape in (shape, (samples, *shape))


def _is_among(tensor: Tensor, *buffers: Tensor | None) -> bool:
    for buffer in buffers:
        if buffer is not None and torch_private.shares_memory(tensor, buffer):
            return True
    return False


def _is_read_again(activation: Activation | None) -> bool:
    """Whether backward reads the operands, which stock leaves a program free to overwrite."""
    return activation is not None and activation not in GATED and torch.is_grad_enabled()


def _may_be_watched() -> bool:
    """A dispatch mode sees every tensor, and may keep it. A compiler plans memory itself."""
    return torch.compiler.is_dynamo_compiling() or torch_private.dispatch_modes() > 0
