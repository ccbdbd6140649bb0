"""Does what the rules of a `Run` have decided. Only this touches tensors, or calls the program."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from inspect import CO_NESTED
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from ..._core import carriers, torch_private
from ..._core.activations import Activation, Recognized, match
from ..._core.library import plain_members
from ..._statistics.guarding import Snapshot, updates_statistics
from ..deriving import RUN, derived_function
from . import callees, purity
from .callees import Function, Spellings
from .derivation import Replays, has_entries
from .norms import Kind
from .pending import Norm
from .untouched import untouched_forward

Args = Sequence[Any]
Kwargs = dict[str, Any]
Prepared = Callable[[], Any]

OPERATORS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "AddInPlace": operator.iadd,
}
_CONSTANTS = frozenset({bool, int, float, str})


def recognize(spellings: Spellings, args: Args, kwargs: Kwargs) -> Recognized | None:
    for name, spelling in spellings:
        found = match(name, spelling, args, kwargs)
        if name == "prelu":  # Its slope is a tensor, and only the norm can say whether that fits.
            return found
        if found is not None and type(found.slope) in (float, int) and abs(found.slope) < math.inf:
            # Stock cannot differentiate a negative slope in place, and raises.
            return None if found.in_place and found.slope < 0 else found
    return None


@functools.lru_cache(maxsize=256, typed=True)
def _recognize_constants(function: Function, /, *args: Any, **kwargs: Any) -> Recognized | None:
    return recognize(callees.KNOWN[function].spellings, args, kwargs)


class Executor:
    """Really calls the program and runs the norms. Other executors change parts of that."""

    tensors: tuple[type, ...] = purity.TENSORS  # The types that it takes for plain tensors.

    # What it knows of the program.

    describe = staticmethod(callees.describe)
    only_runs_forward = staticmethod(purity.only_runs_forward)
    patch_within = staticmethod(callees.patch_within)
    untouched_forward: Callable[[Any], Any] | None = staticmethod(untouched_forward)

    def is_opaque(self, function: object) -> bool:
        """Whether it must be called as written, without even being looked up."""
        return False

    def is_converted(self, module: nn.Module) -> bool:
        return has_entries(module)

    def is_new(self, result: object, input: object) -> bool:
        return type(result) is Tensor and result is not input

    def recognize(
        self, function: Function, spellings: Spellings, args: Args, kwargs: Kwargs
    ) -> Recognized | None:
        if _CONSTANTS.issuperset(map(type, (*args, *kwargs.values()))):
            return _recognize_constants(function, *args, **kwargs)
        return recognize(spellings, args, kwargs)

    def passes_through(self, x: Any, rank: int | None, p: Any, training: Any, inplace: Any) -> bool:
        """Whether dropout returns `x` as it is."""
        if type(p) not in (float, int) or not 0 <= p <= 1 or type(training) is not bool:
            return False
        return type(inplace) is bool and not (training and p > 0) and (not rank or x.ndim == rank)

    def is_idle_cast(self, x: Any, method: str, like: Any) -> bool:
        """Whether that method of `x` returns it as it is, given the dtype or tensor `like`."""
        if type(like) in self.tensors:
            return method != "type" and (like.dtype, like.device) == (x.dtype, x.device)
        return method != "type_as" and like is x.dtype

    # What it does for the program.

    attribute = staticmethod(getattr)
    plain_members = staticmethod(plain_members)

    def inherited(self, after: type, x: Any, name: str) -> Any:
        return getattr(super(after, x), name)

    def operate(self, name: str, left: Any, right: Any) -> Any:
        return OPERATORS[name](left, right)

    def iterate(self, items: Iterable[Any], between: Callable[[], None]) -> Iterator[Any]:
        for item in items:
            yield item
            between()

    def bind(self, callee: Any, args: Args, kwargs: Kwargs) -> Prepared:
        if callable(callee):
            return partial(callee, *args, **kwargs)
        return lambda: callee()  # This raises the error that the program would get.

    def call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        return function(*args, **kwargs)

    def enter(
        self, run: Any, function: FunctionType, args: Args, kwargs: Kwargs
    ) -> Prepared | None:
        """The call of `function`'s derived form, or None if it has none."""
        derived = self._derived(function)
        return None if derived is None else partial(derived, *args, **kwargs, **{RUN: run})

    _derived = staticmethod(derived_function)

    def replay(
        self, run: Any, replays: Replays, function: FunctionType, args: Args, is_outermost: bool
    ) -> Prepared | None:
        """The call of a replay of `function`, if this executor has one that fits."""
        return None

    # What it does with a norm.

    def start(
        self, kind: Kind, layer: nn.Module | None, x: Any, owns: bool, rest: Args
    ) -> Norm | None:
        if type(x) not in purity.TENSORS:
            if not carriers.is_carrier(type(x)):
                return kind.start(layer, x, owns, *rest)
            if (
                norm := Executor.start(self, kind, layer, carriers.plain(x), False, rest)
            ) is not None:
                norm.carriers = (x,)
            return norm
        if not has_torch_function_unary(None):
            return kind.start(layer, x, owns, *rest)
        with torch_private.without_function_modes():  # The default device's mode is slow.
            return kind.start(layer, x, owns, *rest)

    def finish(
        self, norm: Norm, activation: Activation | None, slope: float | Tensor, cause: object
    ) -> Any:
        """Runs the norm. `cause` is what kept it from an activation, which `report` explains."""
        output = norm.run(activation, slope)
        return carriers.carried(output, norm.carriers) if norm.carriers else output

    def snapshot(self, layer: nn.Module) -> Snapshot | None:
        return Snapshot(layer) if updates_statistics(layer) else None


class TracedExecutor(Executor):
    """The one that Dynamo traces. It uses no cache, since Dynamo would guard on the whole of it."""

    describe = staticmethod(callees.describe_while_traced)
    untouched_forward = None

    def is_opaque(self, function: object) -> bool:
        """True for a nested function. Dynamo guards only on its code, or makes it up in tracing."""
        return type(function) is FunctionType and function.__code__.co_flags & CO_NESTED != 0

    def recognize(
        self, function: Function, spellings: Spellings, args: Args, kwargs: Kwargs
    ) -> Recognized | None:
        return recognize(spellings, args, kwargs)

    def plain_members(self, module: Any, names: tuple[str, ...]) -> Any:  # type: ignore[override]
        is_plain = all(purity.is_plain_attribute(type(module), name) for name in names)
        return [self.attribute(module, name) for name in names] if is_plain else None

    def bind(self, callee: Any, args: Args, kwargs: Kwargs) -> Prepared:
        return partial(callee, *args, **kwargs)

    def start(
        self, kind: Kind, layer: nn.Module | None, x: Any, owns: bool, rest: Args
    ) -> Norm | None:
        return kind.start(layer, x, owns, *rest)

    def _derived(self, function: FunctionType) -> FunctionType | None:  # type: ignore[override]
        return callees.constant(derived_function, function)
