"""A Run that makes the same decisions as a real one, but touches no tensor and calls nothing."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._core.activations import Activation
from ..deriving import derive
from ..running import norms
from ..running.callees import TENSOR_METHODS, Callee, describe
from ..running.purity import (
    SCALARS,
    TENSORS,
    is_plain_attribute,
    is_plain_container,
    place_of_inherited,
)
from ..running.run import Args, Kwargs, Prepared, Run
from ..running.values import TensorMethod, Value, fresh, is_owned
from ..running.waiting import OPERATORS
from .interpreter import UNKNOWN, Frame, is_plain_data, try_calling

LOST = "lost"  # The cause for a norm whose fate depends on the input.
_DEEPEST_CALL = 40
_LISTINGS = (nn.ModuleDict.items, nn.ModuleDict.values, nn.ModuleDict.keys)


class Outcome(NamedTuple):
    """How a norm ran, or would."""

    activation: Activation | None
    residual: bool
    cause: object  # Of its having no activation.
    conditional: bool = False


class _Norm:
    input, residual = UNKNOWN, None

    def __init__(self, layer: nn.Module | None, planning: bool) -> None:
        self.layer, self.planning = layer, planning

    def changes(self, tensor: object) -> bool:
        if self.layer is None or self.planning or not self.layer.training:
            return False
        return any(tensor is buffer for buffer in self.layer.buffers())

    def add(self, residual: object, owns: bool, comes_first: bool) -> bool:
        """An unknown term is taken to be a tensor that fits."""
        self.residual = residual if residual is UNKNOWN else self.residual
        return residual is UNKNOWN


class DryRun(Run):
    """
    Args:
        planning: Ignores what may change later: hooks, and whether the model is training.
    """

    def __init__(self, *, planning: bool) -> None:
        self.planning = planning
        self.outcomes: dict[nn.Module, list[Outcome]] = defaultdict(list)
        self.entered: set[tuple[nn.Module, str]] = set()
        self.refusals: dict[nn.Module, str] = {}  # Why a module's code runs as written.
        self.holders: set[nn.Module] = set()  # Whose code runs while a norm may be waiting.
        self._owners: list[nn.Module] = []
        self._conditions = 0

    def follow(self, module: nn.Module, method: FunctionType) -> None:
        """Follows one call from outside, with unknown arguments."""
        self._owners = [module]
        has_parameter = (
            method.__code__.co_argcount > 1 or method.__code__.co_flags & inspect.CO_VARARGS
        )
        args = (module, UNKNOWN) if has_parameter else (module,)
        if (prepared := self.prepare_known(method, args, {}, True)) is not None:
            prepared()
        self.flush(None)

    # For the interpreter.

    def attribute(self, owner: Any, name: str) -> Any:
        if owner is UNKNOWN or (self.planning and name == "training"):
            return UNKNOWN
        cls = type(owner)
        if isinstance(owner, type) or is_plain_attribute(cls, name):
            return try_calling(getattr, owner, name)
        getter = getattr(getattr(cls, name, None), "fget", None)
        if type(getter) is not FunctionType:
            return UNKNOWN
        prepared = self._enter(getter, [owner], {})
        return UNKNOWN if prepared is None else self.final(prepared())

    def lose_track(self) -> None:
        if self.waiting is not None:
            self.holders.update(self._owners[-2:])
        self.flush(LOST)

    def after_call(self) -> None:
        if self.waiting is not None:
            self.holders.add(self._owners[-1])

    @contextlib.contextmanager
    def perhaps(self) -> Iterator[None]:
        self._conditions += 1
        try:
            yield
        finally:
            self._conditions -= 1

    # In place of what touches tensors or calls the program.

    def method(self, x: Any, name: str) -> Any:
        if name in TENSOR_METHODS and (x is UNKNOWN or type(x) is Value or type(x) in TENSORS):
            return TensorMethod(x, name)
        return self.attribute(self.owner(x, name), name)

    def inherited(self, after: type, x: Any, name: str) -> Any:
        is_plain = place_of_inherited(type(x), after, name) is not None
        return super().inherited(after, x, name) if is_plain else UNKNOWN

    def iterable(self, x: Any) -> Any:
        return x if is_plain_container(type(x)) else UNKNOWN

    def add(self, left: Any, right: Any, in_place: bool = False) -> Any:
        if (total := self._add_to_norm(left, right, in_place)) is not None:
            return total
        is_new = not in_place or is_owned(left) or is_plain_data(left)
        total = self.arithmetic("Add", left, right)
        if in_place and not is_plain_data(left):
            self.flush()
        return total if is_new else UNKNOWN

    def arithmetic(self, name: str, left: Any, right: Any) -> Any:
        if is_plain_data([left, right]):
            return try_calling(OPERATORS[name], left, right)
        self.operand(left), self.operand(right)
        return fresh(UNKNOWN)

    def _is_inert(self, x: Any) -> bool:
        return x is UNKNOWN or super()._is_inert(x)

    def _only_runs_forward(self, module: nn.Module) -> bool:
        return self.planning or super()._only_runs_forward(module)

    def _guarded(self, layer: Any, prepared: Prepared) -> Prepared:
        return prepared

    def _may_call_norms(self, args: Args, is_method: bool) -> bool:
        is_root = is_method and args[0] is self._owners[0]
        return is_root or super()._may_call_norms(args, is_method)

    def _enter(self, function: FunctionType, args: Args, kwargs: Kwargs) -> Prepared | None:
        is_method = bool(args) and isinstance(args[0], nn.Module)
        owner = args[0] if is_method else self._owners[-1]
        if isinstance(derived := derive(function), str):
            self.refusals.setdefault(owner, f"{function.__qualname__} runs as written: {derived}")
            return None
        if len(self._owners) > _DEEPEST_CALL or self._owners.count(owner) > 8:
            self.lose_track()
            return None
        self.entered.add((owner, function.__name__))
        if norms.is_norm(owner):
            self.layer = owner

        def call() -> Any:
            self._owners.append(owner)
            result = Frame.of(self, function, args, kwargs).call(derived.tree)
            self._owners.pop()
            return result

        return call

    def _as_written(self, callee: Any, args: Args, kwargs: Kwargs) -> Prepared:
        if callee is UNKNOWN:
            self.lose_track()
        self.flush(callee)
        return self._bound(callee, [self.real(a) for a in args], self.real_values(kwargs))

    def _read(self, function: Any, args: Args, kwargs: Kwargs) -> Prepared:
        args = [self.operand(each, function) for each in (*args, *kwargs.values())]
        return self._bound(function, args, kwargs)

    def _bound(self, callee: Any, args: Args, kwargs: Kwargs) -> Prepared:
        if type(callee) is MethodType:
            callee, args = callee.__func__, [callee.__self__, *args]
        result = UNKNOWN if kwargs else self._evaluate(callee, args)
        return lambda: result

    def _evaluate(self, function: Any, args: Args) -> Any:
        """The result of a call that only looks at the model's structure."""
        role = describe(function).role
        if role == "getattr" and args[0] is not UNKNOWN and type(args[1]) is str:
            if not is_plain_attribute(type(args[0]), args[1]):
                return UNKNOWN
            return try_calling(function, *args)
        if function is isinstance and len(args) == 2 and args[0] is not UNKNOWN:
            return try_calling(function, *args)
        if not all(type(each) in SCALARS or is_plain_container(type(each)) for each in args):
            return UNKNOWN
        if role == "iterator" or any(function is each for each in _LISTINGS):
            return try_calling(lambda: list(function(*args)))
        is_safe = function is len or (role == "reader" and is_plain_data(list(args)))
        return try_calling(function, *args) if is_safe else UNKNOWN

    def _new(self, result: Any, input: Any) -> Prepared:
        return fresh(UNKNOWN)

    def _on_reader(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if function is isinstance and len(args) == 2 and args[0] is self.waiting is not None:
            return partial(try_calling, issubclass, Tensor, args[1])
        return super()._on_reader(function, known, args, kwargs)

    def _on_dropout(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if self.planning and args and type(args[0]) is Value:  # It is inactive in eval mode.
            return args[0]
        return super()._on_dropout(function, known, args, kwargs)

    def _has_rank(self, x: Value, rank: int) -> bool:
        return True

    def _start(self, make: Callable[..., Any], layer: Any, x: Any, *more: Any) -> Any:
        return super()._start(lambda layer, *_: _Norm(layer, self.planning), layer, x)

    def _lrn(self, args: Args) -> Any:
        self._record(self.layer, None, False, None)
        return UNKNOWN

    def _finish(self, activation: Activation | None, slope: float, cause: object) -> None:
        assert self.waiting is not None
        self._record(self.norm.layer, activation, self.norm.residual is not None, cause)
        self.waiting.tensor = UNKNOWN
        self.waiting = self.norm = None

    def _record(self, layer: Any, activation: Activation | None, adds: bool, cause: object) -> None:
        self.holders.add(self._owners[-1])
        self.outcomes[layer].append(Outcome(activation, adds, cause, self._conditions > 0))
