"""An executor that touches no tensor and calls nothing, for the same rules as a real run's."""

import contextlib
import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from ..._core.activations import Activation
from ..deriving import derive
from ..running.executors import Args, Executor, Kwargs, Prepared, TracedExecutor
from ..running.norms import WRITTEN_OUT, Kind
from ..running.purity import SCALARS, TENSORS, is_plain_attribute, is_plain_container
from ..running.run import Run
from ..running.values import OtherMethod
from .interpreter import UNKNOWN, Frame, is_plain_data, try_calling

LOST = "lost"  # The cause for a norm whose fate depends on the input.
STORING_METHODS = ("append", "extend", "insert")
_DEEPEST_CALL = 40
# Both branches of an unknown test are followed. Without these limits, that takes exponential time.
_MOST_GUESSED_CALLS = 8
_STEPS_FOR_EACH_MODULE, _FEWEST_STEPS = 200, 5000
_LISTINGS = (nn.ModuleDict.items, nn.ModuleDict.values, nn.ModuleDict.keys)


class Outcome(NamedTuple):
    """How a norm ran, or would."""

    activation: Activation | None
    residual: bool
    cause: object  # Whatever kept it from an activation.
    conditional: bool = False  # It lies on a branch that may not be taken.


def direct_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Those that `module`'s own code is expected to call."""
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        yield from direct_layers(child) if is_list else (child,)


class _Norm:
    """Stands in for a `pending.Norm`. It takes an unknown operand for a tensor that fits."""

    input, residual, snapshots, carriers = UNKNOWN, None, (), ()

    def __init__(self, layer: Any, updates: bool, takes_vectors: bool) -> None:
        self.layer, self.updates, self.takes_vectors = layer, updates, takes_vectors

    def changes(self, tensor: object) -> bool:
        return self.updates and any(tensor is buffer for buffer in self.layer.buffers())

    def combine(self, operator: str, operand: object) -> bool:
        takes = self.takes_vectors and type(operand) in DryRun.tensors
        self.takes_vectors = takes and operator in ("Mult", "Div")
        return takes

    def takes_slopes(self, slopes: object) -> bool:
        return type(slopes) in DryRun.tensors

    def add(self, residual: object, owns: bool, comes_first: bool) -> bool:
        self.residual = residual if residual is UNKNOWN else self.residual
        return residual is UNKNOWN

    def lay_out(self, other: object, comes_first: bool, in_place: bool) -> None:
        """There is no tensor to arrange."""


class _GroupNorm(_Norm):
    """It takes the first product for a scale for each sample, and the add after it for a shift."""

    expected = "Mult"

    def combine(self, operator: str, operand: object) -> bool:
        if (
            operator != self.expected
            or type(operand) not in DryRun.tensors
            or self.residual is not None
        ):
            return False
        self.expected = "Add" if operator == "Mult" else ""
        return True


class _TooLong(Exception):
    pass


class DryRun(Executor):
    """Finds how each norm would run, for `convert` and for `report`.

    Args:
        planning: Ignores what may change later: hooks, patches, and whether the model is training.
    """

    tensors = (*TENSORS, type(UNKNOWN))
    untouched_forward = None

    def __init__(self, *, planning: bool) -> None:
        self.planning = planning
        self.outcomes: dict[nn.Module, list[Outcome]] = defaultdict(list)
        self.entered: dict[nn.Module, set[FunctionType]] = defaultdict(set)
        self.refusals: dict[nn.Module, str] = {}  # Why a module's code runs as written.
        self.holders: set[nn.Module] = set()  # The modules whose code runs while a norm may wait.
        self.doubted: set[nn.Module] = set()  # Norms that derived code may not be the one to call.
        self._conditions_at: dict[FunctionType, int] = {}
        self._owners: list[nn.Module] = []
        self._conditions = self._steps_left = 0
        self._guessed_calls: Counter[object] = Counter()

    def follow(self, module: nn.Module, method: Any) -> None:
        """Follows one call from outside, with unknown arguments."""
        self.run, self._owners = Run(self), [module]
        self._steps_left = _FEWEST_STEPS + _STEPS_FOR_EACH_MODULE * len(list(module.modules()))
        has_parameter = (
            method.__code__.co_argcount > 1 or method.__code__.co_flags & inspect.CO_VARARGS
        )
        args = (module, UNKNOWN) if has_parameter else (module,)
        try:
            if (prepared := self.run.prepare_known(method, args, {}, True)) is not None:
                prepared()
        except (_TooLong, RecursionError):
            self.lose_track()
            self.holders.update(self._owners)
            self._conditions = 0
        self.run.flush(None)
        del self.run  # It refers back to this, and such a cycle would outlive `del model`.

    # For the interpreter.

    def step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise _TooLong

    def lose_track(self) -> None:
        self.run.flush(LOST)

    def after_call(self) -> None:
        if self.run.waiting is not None:
            self.holders.add(self._owners[-1])

    @contextlib.contextmanager
    def perhaps(self) -> Iterator[None]:
        self._conditions += 1
        try:
            yield
        finally:
            self._conditions -= 1

    # What it knows of the program.

    def only_runs_forward(self, module: nn.Module) -> bool:  # type: ignore[override]
        return self.planning or Executor.only_runs_forward(module)

    def patch_within(self, function: object) -> str | None:  # type: ignore[override]
        return None if self.planning else Executor.patch_within(function)

    def is_converted(self, module: nn.Module) -> bool:
        return module is self._owners[0] or super().is_converted(module)

    def is_new(self, result: object, input: object) -> bool:
        return result is UNKNOWN

    def passes_through(self, x: Any, rank: int | None, p: Any, training: Any, inplace: Any) -> bool:
        return self.planning or super().passes_through(x, None, p, training, inplace)

    def is_idle_cast(self, x: Any, method: str, like: Any) -> bool:
        self.lose_track()
        return False

    # In place of what touches tensors or calls the program.

    def attribute(self, owner: Any, name: str) -> Any:  # type: ignore[override]
        if owner is UNKNOWN or (self.planning and name == "training"):
            return UNKNOWN
        cls = type(owner)
        if isinstance(owner, type) or is_plain_attribute(cls, name):
            return try_calling(getattr, owner, name)
        getter = getattr(getattr(cls, name, None), "fget", None)
        if type(getter) is not FunctionType:
            return UNKNOWN
        prepared = self.enter(self.run, getter, [owner], {})
        return UNKNOWN if prepared is None else self.run.final(prepared())

    plain_members = TracedExecutor.plain_members  # type: ignore[assignment]

    def inherited(self, after: type, x: Any, name: str) -> Any:
        return UNKNOWN

    def operate(self, name: str, left: Any, right: Any) -> Any:
        if not is_plain_data([left, right]):
            return UNKNOWN
        return try_calling(super().operate, name.removesuffix("InPlace"), left, right)

    def iterate(self, items: Any, between: Any) -> Any:
        return UNKNOWN

    def bind(self, callee: Any, args: Args, kwargs: Kwargs) -> Prepared:
        result = self.call(callee, args, kwargs)
        return lambda: result

    def call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """The result of a call that only looks at the model's structure."""
        if kwargs:
            return UNKNOWN
        if type(function) is MethodType:
            function, args = function.__func__, [function.__self__, *args]
        role = self.describe(function).role
        if role == "getattr" and args[0] is not UNKNOWN and type(args[1]) is str:
            if not is_plain_attribute(type(args[0]), args[1]):
                return UNKNOWN
            return try_calling(function, *args)
        if (function is isinstance or function is issubclass) and len(args) == 2:
            return UNKNOWN if args[0] is UNKNOWN else try_calling(function, *args)
        if not all(type(each) in SCALARS or is_plain_container(type(each)) for each in args):
            return UNKNOWN
        if role == "iterator" or any(function is each for each in _LISTINGS):
            return try_calling(lambda: list(function(*args)))
        is_safe = function is len or (role == "reader" and is_plain_data(list(args)))
        return try_calling(function, *args) if is_safe else UNKNOWN

    def enter(self, run: Run, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
        is_method = bool(args) and isinstance(args[0], nn.Module)
        owner = args[0] if is_method else self._owners[-1]
        if isinstance(derived := derive(function), str):
            self.refusals.setdefault(owner, f"{function.__qualname__} runs as written: {derived}")
            return None
        self._guessed_calls[owner, function] += self._conditions > 0
        is_repeated = self._guessed_calls[owner, function] > _MOST_GUESSED_CALLS
        if is_repeated or len(self._owners) > _DEEPEST_CALL:
            self.lose_track()
            return None
        self.entered[owner].add(function)

        def call() -> Any:
            self._owners.append(owner)
            self._conditions_at[function] = conditions = self._conditions
            result = Frame.of(self, function, args, kwargs).call(derived.tree)
            self._owners.pop()
            inner = inspect.unwrap(function)
            if inner not in self.entered[owner] or self._conditions_at.get(inner, 0) > conditions:
                self._doubt(owner, inner)
            return result

        return call

    def _doubt(self, owner: nn.Module, function: Any) -> None:
        """Notes that a decorator may call `function` from code that is not followed."""
        name = getattr(function, "__qualname__", "its method")
        self.refusals.setdefault(owner, f"{name} runs as written: its decorator cannot be followed")
        for layer in self.outcomes.keys() & direct_layers(owner):
            self.outcomes[layer].append(Outcome(None, False, LOST))
            self.doubted.add(layer)

    def start(self, kind: Kind, layer: nn.Module | None, x: Any, owns: bool, rest: Args) -> Any:
        if kind is not WRITTEN_OUT:
            updates = layer is not None and layer.training and not self.planning
            return (_GroupNorm if kind.modulates else _Norm)(layer, updates, False)
        return _Norm(layer, False, True) if type(rest[1]) in self.tensors else None

    def finish(self, norm: Any, activation: Activation | None, slope: Any, cause: object) -> Any:
        if type(cause) is OtherMethod and cause.bound is UNKNOWN:
            cause = cause if cause.name in STORING_METHODS else UNKNOWN
        cause = LOST if cause is UNKNOWN else cause
        self.holders.update(self._owners[-2 if cause is LOST else -1 :])
        outcome = Outcome(activation, norm.residual is not None, cause, self._conditions > 0)
        self.outcomes[norm.layer].append(outcome)
        return UNKNOWN

    def snapshot(self, layer: nn.Module) -> None:
        return None
