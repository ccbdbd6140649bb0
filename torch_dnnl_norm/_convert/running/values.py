"""The stand-ins that derived code passes around in place of tensors."""

from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._batch_norm.arguments import Epilogue, State
from ..._batch_norm.function import normalize
from ..._batch_norm.guarding import Snapshot
from ..._core import torch_private
from ..._core.activations import DEFAULT_SLOPE, GATED, Activation
from ..._core.routing import has_kernels
from ..._sync import SyncBatchNorm


class Value:
    """A new tensor that only derived code has seen. It has none yet while its norm waits."""

    tensor: Any = None
    shared = False  # More than one variable may hold this Value.
    exposed = False  # The tensor itself has been handed out.

    def __call__(self) -> "Value":
        """Derived code calls what `Run.prepare` returns."""
        return self


def fresh(tensor: Tensor) -> Value:
    value = Value()
    value.tensor = tensor
    return value


def is_owned(x: object) -> bool:
    """Whether nothing else can ever see `x`."""
    return type(x) is Value and not (x.shared or x.exposed)


class TensorMethod(NamedTuple):
    """A method that has been looked up on a tensor or a Value, and not yet called."""

    receiver: Any
    name: str


class InheritedMethod(NamedTuple):
    """One that super() finds. Dynamo cannot look inside the real thing."""

    receiver: Any
    function: FunctionType


class OtherMethod(NamedTuple):
    """One of an object that holds no model code. Dynamo cannot even tell the type of many."""

    bound: Any
    name: str


class Norm:
    """A BatchNorm call that has been checked, and waits to learn what follows it."""

    residual: Tensor | None = None
    owns_residual = False
    stock_saves_input = True
    synchronizer: SyncBatchNorm | None = None
    snapshots: tuple[Snapshot, ...] = ()  # Of guarded layers whose forward started it.

    def __init__(self, layer: nn.Module | None, input: Tensor, state: State, owns: bool) -> None:
        self.layer, self.input, self.state, self.owns_input = layer, input, state, owns

    def changes(self, tensor: Tensor) -> bool:
        """Whether running it changes what `tensor` holds."""
        state = self.state
        if not state.training:
            return False
        for buffer in (state.running_mean, state.running_var, state.counter):
            if buffer is not None and torch_private.shares_memory(tensor, buffer):
                return True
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

    def run(self, activation: Activation | None = None, slope: float = DEFAULT_SLOPE) -> Tensor:
        x, state, residual = self.input, self.state, self.residual
        if activation is not None and activation not in GATED and torch.is_grad_enabled():
            # Backward will read these again. Stock's does not, so a program may overwrite them.
            if residual is not None and not self.owns_residual:
                residual = residual.clone()
            if not (self.stock_saves_input or self.owns_input):
                x = x.clone()
            if state.bias is not None:
                state = state._replace(bias=state.bias.clone())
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


def _may_be_watched() -> bool:
    """A dispatch mode sees every tensor, and may keep it. A compiler plans memory itself."""
    return torch.compiler.is_dynamo_compiling() or torch_private.dispatch_modes() > 0
