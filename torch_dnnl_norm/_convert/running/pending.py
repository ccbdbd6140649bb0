"""The norm calls that have been checked, and wait to learn what follows them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from ..._batch_norm.arguments import State
from ..._batch_norm.function import normalize
from ..._batch_norm.layout import has_stock_layout
from ..._batch_norm.ops import try_accepts
from ..._core import carriers, torch_private
from ..._core.activations import DEFAULT_SLOPE, FROM_RESULT, KEEP_STRIDES, Activation, activate
from ..._core.routing import has_kernels
from ..._group_norm import function as group_norm
from ..._group_norm import layout as group_layout
from ..._group_norm.arguments import NO_MODULATION, Groups, Modulation
from ..._group_norm.ops import try_accepts as try_accepts_groups
from ..._kinds import NormKind
from ..._norm import modulation, pointwise_layout, saving
from ..._norm.epilogue import NO_EPILOGUE, Epilogue, finish
from ..._norm.ops import own_copy
from ..._statistics.guarding import Snapshot
from ..._sync import SyncBatchNorm


class Norm:
    """It runs late, so it must not fail."""

    residual: Tensor | None = None
    owns_residual = False
    scale: Tensor | None = None  # For each channel of each sample. Only GroupNorm takes these in.
    shift: Tensor | None = None
    activates_in_place = False  # The program's activation overwrites its argument.
    snapshots: tuple[Snapshot, ...] = ()  # Of guarded layers whose forward started it.
    carriers: tuple[Tensor, ...] = ()  # The operands whose metadata the result gets, in order.

    def __init__(self, layer: nn.Module | None, input: Tensor, owns: bool) -> None:
        self.layer, self.input, self.owns_input = layer, input, owns

    def changes(self, tensor: Tensor) -> bool:
        """Whether running it changes what `tensor` holds."""
        return False

    def combine(self, operator: str, operand: object) -> bool:
        """Takes in arithmetic with a value for each channel, if it can."""
        return False

    def add(self, residual: object, owns: bool, comes_first: bool) -> bool:
        """Takes `residual` as one more term, unless the add would broadcast or promote."""
        x, given = self.input, residual
        residual = carriers.plain(residual) if self.carriers else residual
        if not _fits_as_residual(residual, x) or (not owns and self.changes(residual)):
            return False
        if comes_first and 0 in residual.stride():  # Compiled code could not tell the sum's layout.
            return False
        if self.residual is not None:
            residual, owns = self.residual + residual, True
        self.residual, self.owns_residual = residual, owns
        if self.carriers and isinstance(given, Tensor) and carriers.is_carrier(type(given)):
            self.carriers = (given, *self.carriers) if comes_first else (*self.carriers, given)
        return True

    def lay_out(self, other: Tensor, comes_first: bool, in_place: bool) -> None:
        """Gives the input the strides of stock's result, for arithmetic that was just taken in.

        To decline instead would let a saved-tensor hook decide what a checkpoint's rerun fuses.
        """
        x, other = self.input, carriers.plain(other) if self.carriers else other
        if not in_place:
            self._replace_input(pointwise_layout.like_result_of(x, other, comes_first))
        elif comes_first:
            self._replace_input(pointwise_layout.like(x, other))

    def _replace_input(self, x: Tensor) -> None:
        if x is not self.input:
            self.input, self.owns_input = x, True

    def takes_slopes(self, slopes: object) -> bool:
        """Whether stock's PReLU would take them, and keep the dtype."""
        x = self.input
        if not is_plain_tensor(slopes) or slopes.device != x.device:
            return False
        if slopes.shape not in ((), (1,), (x.shape[1],)):
            return False
        if x.dtype is torch.float64 or not torch.is_autocast_enabled(x.device.type):
            return slopes.dtype is x.dtype
        narrow = torch.get_autocast_dtype(x.device.type)
        return x.dtype is narrow and slopes.dtype in (narrow, torch.float32)

    def run(self, activation: Activation | None, slope: float | Tensor) -> Tensor:
        """Runs it, and leaves the program free to overwrite all that stock would not have saved."""
        if not (activation is None or self.activates_in_place or activation in KEEP_STRIDES):
            self._replace_input(pointwise_layout.like_result_of(self.input))
        x, residual = self.input, self.residual
        trains_scale = self._trains_scale()
        if (trains_scale or saving.rebuilds_argument(activation)) and self._records(slope):
            extras = saving.extras(
                activation,
                in_place=self.activates_in_place,
                has_residual=residual is not None,
                scale_needs_grad=trains_scale,
                stock_has_input=self._stock_saves_input(),
            )
            if extras.outweigh_stock:
                z = self.run(None, DEFAULT_SLOPE)
                if self.activates_in_place and activation in FROM_RESULT:
                    return FROM_RESULT[activation](z)
                return activate(z, activation, slope)
            if extras.input and not self.owns_input:
                x = own_copy(x)
            if extras.residual and residual is not None and not self.owns_residual:
                residual = own_copy(residual)
        return self._normalize(x, Epilogue(residual, activation, slope))

    def _normalize(self, x: Tensor, epilogue: Epilogue) -> Tensor:
        raise NotImplementedError

    def _parameters(self) -> tuple[Tensor | None, Tensor | None]:
        """The weight and the bias."""
        return None, None

    def _records(self, slope: float | Tensor) -> bool:
        """Whether autograd will record the call."""
        slopes = slope if isinstance(slope, Tensor) else None
        return torch.is_grad_enabled() and saving.needs_grad(
            self.input, *self._parameters(), self.scale, self.shift, self.residual, slopes
        )

    def _trains_scale(self) -> bool:
        """Whether a later factor needs a gradient, for which stock saves what it multiplies."""
        return self.scale is not None and self.scale.requires_grad

    def _stock_saves_input(self) -> bool:
        weight, _ = self._parameters()
        return saving.stock_saves_input(self.input, weight)

    def _may_overwrite(self, x: Tensor) -> bool:
        return self.owns_input and not x.requires_grad and not _may_be_watched()


class Alone(Norm):
    """A kind of norm that takes no epilogue, and so runs at once."""

    def __init__(
        self, layer: nn.Module | None, input: Tensor, kind: NormKind, settings: tuple[object, ...]
    ) -> None:
        super().__init__(layer, input, False)
        self.operator, self.settings = kind.operator, settings

    def _normalize(self, x: Tensor, epilogue: Epilogue) -> Tensor:
        return self.operator(x, *self.settings)


class BatchNorm(Norm):
    synchronizer: SyncBatchNorm | None = None

    def __init__(self, layer: nn.Module | None, input: Tensor, owns: bool, state: State) -> None:
        self.layer, self.input, self.owns_input, self.state = layer, input, owns, state

    def changes(self, tensor: Tensor) -> bool:
        state = self.state
        return state.training and _is_among(
            tensor, state.running_mean, state.running_var, state.counter
        )

    def _parameters(self) -> tuple[Tensor | None, Tensor | None]:
        return self.state.weight, self.state.bias

    def _normalize(self, x: Tensor, epilogue: Epilogue) -> Tensor:
        run = normalize if self.synchronizer is None else self._synchronize
        if not self.snapshots:
            return run(x, self.state, epilogue, self._may_overwrite(x))
        try:
            return run(x, self.state, epilogue, self._may_overwrite(x))
        finally:
            for snapshot in self.snapshots:
                snapshot.undo_what_does_not_count()

    def _synchronize(self, x: Tensor, state: State, epilogue: Epilogue, inplace: bool) -> Tensor:
        layer = self.synchronizer
        assert layer is not None
        is_constant = not saving.needs_grad(x, state.weight, state.bias)
        if is_constant and self._records(epilogue.slope) and layer._peers() is not None:
            # Stock would have no node for this norm. Ours would keep the input, and communicate.
            return finish(layer._normalize(x, state, NO_EPILOGUE, inplace), *epilogue)
        return layer._normalize(x, state, epilogue, inplace)


class Arithmetic(BatchNorm):
    """A frozen norm that is written out, as ``x * scale + shift`` or ``(x - mean) / deviation``.

    The program computes its vectors as written. Only the steps of full size are taken in.
    """

    is_new = True  # It has taken in no step yet.
    trains_first_factor = trains_later_factor = False

    def __init__(self, layer: nn.Module | None, input: Tensor, owns: bool) -> None:
        zeros = input.new_zeros(input.shape[1])
        super().__init__(layer, input, owns, State(zeros, zeros, None, None, False, 0.0, 1.0))

    def combine(self, operator: str, operand: object) -> bool:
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
            if vector.requires_grad and self.is_new:
                self.trains_first_factor = True
            elif vector.requires_grad:
                self.trains_later_factor = True
                weight = None if weight is None else own_copy(weight)  # The product saves it.
            self.state = state._replace(weight=vector if weight is None else weight * vector)
        else:
            return False
        self.is_new = False
        return True

    def _stock_saves_input(self) -> bool:
        """A product saves each of its factors only for the other's gradient."""
        return self.trains_first_factor

    def _trains_scale(self) -> bool:
        return self.trains_later_factor

    def _normalize(self, x: Tensor, epilogue: Epilogue) -> Tensor:
        weight = self.state.weight  # Stock saves a factor only if the input needs a gradient.
        if weight is not None and not x.requires_grad and self._records(epilogue.slope):
            self.state = self.state._replace(weight=own_copy(weight))
        return super()._normalize(x, epilogue)


class GroupNorm(Norm):
    """Or InstanceNorm. It also takes in a scale, and then a shift, for each sample."""

    def __init__(self, layer: nn.Module | None, input: Tensor, owns: bool, groups: Groups) -> None:
        self.layer, self.input, self.owns_input, self.groups = layer, input, owns, groups

    def changes(self, tensor: Tensor) -> bool:
        groups = self.groups
        return groups.use_input_stats and _is_among(tensor, groups.running_mean, groups.running_var)

    def combine(self, operator: str, operand: object) -> bool:
        if self.residual is not None or self.shift is not None or not is_plain_tensor(operand):
            return False
        x, has_scale = self.input, self.scale is not None
        if operator == "Add":
            fits = modulation.is_shift(operand, x, follows_scale=has_scale)
        else:
            fits = operator == "Mult" and not has_scale and modulation.is_scale(operand, x)
        if not fits or self.changes(operand):
            return False
        values = operand.reshape(-1, x.shape[1]).expand(x.shape[0], -1)
        self.scale, self.shift = (self.scale, values) if operator == "Add" else (values, None)
        return True

    def _parameters(self) -> tuple[Tensor | None, Tensor | None]:
        return self.groups.weight, self.groups.bias

    def _normalize(self, x: Tensor, epilogue: Epilogue) -> Tensor:
        both = Modulation(self.scale, self.shift)
        return group_norm.normalize(x, self.groups, epilogue, both, self._may_overwrite(x))


class UnbatchedInstanceNorm(GroupNorm):
    """Its channels are the first axis, where nothing else expects them."""

    def combine(self, operator: str, operand: object) -> bool:
        return False

    def takes_slopes(self, slopes: object) -> bool:
        return isinstance(slopes, Tensor) and super().takes_slopes(slopes) and slopes.numel() == 1

    def _normalize(self, x: Tensor, epilogue: Epilogue) -> Tensor:
        return group_norm.normalize_unbatched(x, self.groups, epilogue, NO_MODULATION)


class Fusion(NamedTuple):
    """What a replay knows beforehand of a norm, and of the add and activation after it."""

    epilogue: Epilogue  # Without the residual.
    ranks: Sequence[int]  # Of the inputs that a BatchNorm layer takes.
    owns_input: bool
    owns_residual: bool
    residual_comes_first: bool
    # Whether `Norm.run` would copy an operand or fuse less when autograd records the call, by
    # whether the input requires a gradient.
    has_extras: dict[bool, bool]

    @classmethod
    def of(
        cls,
        activation: Activation | None,
        slope: float,
        ranks: Sequence[int],
        *,
        activates_in_place: bool,
        has_residual: bool,
        owns_input: bool,
        owns_residual: bool,
        residual_comes_first: bool,
    ) -> "Fusion":
        extras = partial(
            saving.extras,
            activation,
            in_place=activates_in_place,
            has_residual=has_residual,
            scale_needs_grad=False,
        )
        has_extras = {each: any(extras(stock_has_input=each)) for each in (True, False)}
        epilogue = Epilogue(None, activation, slope)
        return cls(epilogue, ranks, owns_input, owns_residual, residual_comes_first, has_extras)

    def with_residual(self, residual: object, x: Tensor) -> Epilogue | None:
        """None unless `Norm.add` would take `residual`, and the sum has the strides of `x`."""
        if not _fits_as_residual(residual, x):
            return None
        if residual.stride() != x.stride() and (self.residual_comes_first or 1 in x.shape[1:]):
            return None
        return Epilogue(residual, self.epilogue.activation, self.epilogue.slope)


# Each of these runs a stock norm whose state has the given `fields`, if there is nothing to arrange
# or copy first. Otherwise it does nothing and returns None, and the caller must start a `Norm`.
# A replay calls them for most norms of a model, so they make as few Python calls as they can.


def batch_norm_at_once(
    x: Tensor, fields: tuple[Any, ...], residual: Tensor | None, fusion: Fusion
) -> Tensor | None:
    state = tuple.__new__(State, fields)
    mean, var, weight, bias, training, momentum, eps, counter = state
    if not try_accepts(x, mean, var, weight, bias, training, momentum, eps):
        return None
    if fusion.has_extras[x.requires_grad] and torch.is_grad_enabled():
        return None
    epilogue = fusion.epilogue if residual is None else fusion.with_residual(residual, x)
    if epilogue is None or x.ndim not in fusion.ranks or not has_stock_layout(x, state):
        return None
    may_be_changed = training and residual is not None and not fusion.owns_residual
    if may_be_changed and _is_among(residual, mean, var, counter):  # type: ignore[arg-type]
        return None
    overwrites = fusion.owns_input and not x.requires_grad and torch_private.dispatch_modes() == 0
    return normalize(x, state, epilogue, overwrites)


def group_norm_at_once(
    x: Tensor, fields: tuple[Any, ...], residual: Tensor | None, fusion: Fusion
) -> Tensor | None:
    groups = tuple.__new__(Groups, fields)
    if not try_accepts_groups(x, *fields) or group_layout.autocast_widens(x, groups):
        return None
    if fusion.has_extras[x.requires_grad] and torch.is_grad_enabled():
        return None
    epilogue = fusion.epilogue if residual is None else fusion.with_residual(residual, x)
    if epilogue is None or not group_layout.has_stock_layout(x, groups):
        return None
    overwrites = fusion.owns_input and not x.requires_grad and torch_private.dispatch_modes() == 0
    return group_norm.normalize(x, groups, epilogue, NO_MODULATION, overwrites)


def is_plain_tensor(operand: object) -> TypeGuard[Tensor]:
    """Whether the kernels can read it."""
    return has_kernels(operand) and not operand.is_nested  # type: ignore[attr-defined]


def _fits_as_residual(residual: object, x: Tensor) -> TypeGuard[Tensor]:
    if not is_plain_tensor(residual) or residual.shape != x.shape:
        return False
    return residual.dtype is x.dtype and residual.device == x.device


def is_for_each_channel(operand: object, x: Tensor) -> TypeGuard[Tensor]:
    return is_plain_tensor(operand) and modulation.is_for_each_channel(operand, x)


def _is_among(tensor: Tensor, *buffers: Tensor | None) -> bool:
    for buffer in buffers:
        if buffer is not None and torch_private.shares_memory(tensor, buffer):
            return True
    return False


def _may_be_watched() -> bool:
    """A dispatch mode sees every tensor, and may keep it. A compiler plans memory itself."""
    return torch.compiler.is_dynamo_compiling() or torch_private.dispatch_modes() > 0
