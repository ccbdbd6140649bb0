"""The executor that writes down what the rules decide, and the Run that it serves."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ..._core.activations import Activation, Recognized
from ..deriving import derive
from ..running.callees import Callee, Function, Spellings
from ..running.derivation import Replay
from ..running.executors import OPERATORS, Args, Executor, Kwargs, Prepared, recognize
from ..running.norms import WRITTEN_OUT, Kind
from ..running.purity import place_of_method
from ..running.run import Ruling, Run
from ..running.values import ClassMethod, Value, is_owned, passed_on
from .evaluation import Frame
from .late_norms import LateNorm, Term
from .operations import Operations, raising_is_unrecordable
from .plain_calls import LISTINGS, call_plainly, is_among, is_usage_log
from .symbols import BranchesOnInput, Unrecordable, Variable

_MOST_PATHS = 32


def record(real: Run, function: FunctionType, args: Args, is_outermost: bool) -> Replay:
    """The replay of ``function(*args)``, as the Run `real` would now make that call."""
    operations = Operations()
    stand_ins = operations.check.arguments(real, args)
    derivation = operations.check.derivation(stand_ins[0])
    run = _Recording(Recorder(operations), derivation is not None and derivation.recompute)
    run.take_over(real, args, stand_ins)
    prepared: Ruling
    try:
        if is_outermost and not run.executor.is_entry(function, stand_ins):
            prepared = run.executor.bind(function, stand_ins, {})
        elif (prepared := run.prepare_known(function, stand_ins, {}, True)) is None:
            raise Unrecordable("it runs as written")
        script = operations.script.compile(run.hand_over(prepared(), is_outermost))
    finally:
        operations.script.postponed = None  # That is a cycle, which would keep the model alive.
    return Replay(
        function, is_outermost, operations.check.compile(script.parameters), script.function
    )


class _Recording(Run):
    """Has the same rules. It only notes for its `LateNorm` how the program spelled each step."""

    executor: "Recorder"
    norm: Any  # A LateNorm.
    norm_function: Callable[..., object]  # The one whose rule is being applied.
    activation_call: tuple[Function, Args, Kwargs]
    is_as_written = False  # Within a call that derived code makes as written.

    def __init__(self, executor: "Recorder", recomputes: bool) -> None:
        super().__init__(executor)
        self.recomputes, self.operations = recomputes, executor.operations
        executor.run = weakref.proxy(self)  # A cycle would keep the model alive.

    def take_over(self, real: Run, args: Args, stand_ins: Args) -> None:
        """Starts in the state that the Run `real` is in."""
        script = self.operations.script
        if real.waiting is not None:
            self.waiting = Value()
            self.norm = LateNorm(self.operations, script.assign("run.waiting").name)
            self.norm.is_callers = not any(each is real.waiting for each in args)
        for value, stand_in in zip(args, stand_ins, strict=True):
            if type(value) is Value and value is real.waiting:
                self.waiting, stand_in.tensor = stand_in, None
            elif type(value) is Value:
                stand_in.tensor = script.assign(f"run.real({stand_in.tensor.name})", is_tensor=True)

    def hand_over(self, result: Any, is_outermost: bool) -> str:
        """Leaves the real Run in this one's state. Returns the source of `result`."""
        symbols = self.operations.symbols
        if is_outermost:
            result = self.final(result)
        if type(result) is not Value:
            return symbols.source(result)
        if result is self.waiting:
            return self.norm.leave_waiting(result.shared)
        arguments = symbols.arguments([result.tensor, result.shared, result.exposed], {})
        return f"{symbols.constant(passed_on)}({arguments})"

    def prepare_known(self, function: Any, args: Args, kwargs: Kwargs, is_method: bool) -> Ruling:
        if self.is_as_written:
            return None
        known = self.executor.describe(function)
        if known.kind is not None:
            self.norm_function = function
            if known.kind.applies is not None and args:
                self.operations.check.result_of(known.kind.applies, args[0])
        return super().prepare_known(function, args, kwargs, is_method)

    def inherited(self, after: type, x: Any, name: str) -> Any:
        check = self.operations.check
        if not (isinstance(x, nn.Module) and isinstance(after, type)):
            raise Unrecordable("it uses super() outside a module")
        if (place := check.result_of(place_of_method, type(x), name, after)) is None:
            raise Unrecordable(f"super().{name} is no plain method")
        return ClassMethod(x, check.result_of(getattr, type(x).__mro__[place], name))

    def _combine(self, name: str, left: Any, right: Any, in_place: bool) -> Value | None:
        if self.waiting is not None:
            comes_first = left is not self.waiting
            self.norm.term = Term(
                name, comes_first, in_place, is_owned(left if comes_first else right)
            )
        return super()._combine(name, left, right, in_place)

    def _add_to_norm(self, left: Any, right: Any, in_place: bool) -> Value | None:
        if self.waiting is not None:
            self.executor.patch_within("Add")
            self.norm.term = Term("Add", False, in_place, False)
        return super()._add_to_norm(left, right, in_place)

    def _activate(
        self, found: Recognized, function: Function, known: Callee, args: Args, kwargs: Kwargs
    ) -> Prepared | None:
        self.activation_call = function, args[1:], kwargs
        return super()._activate(found, function, known, args, kwargs)


class Recorder(Executor):
    """It takes every Variable for a tensor. The steps that it writes are right for anything."""

    tensors = (Variable,)
    untouched_forward = None
    run: _Recording

    def __init__(self, operations: Operations) -> None:
        self.operations, self.check = operations, operations.check

    # What it knows of the program. The check will test each answer.

    def only_runs_forward(self, module: nn.Module) -> bool:  # type: ignore[override]
        if not self.check.only_runs_forward(module):
            raise Unrecordable("a module has a hook or a guard")
        return True

    def patch_within(self, function: object) -> None:  # type: ignore[override]
        if not self.check.is_unpatched(function):
            raise Unrecordable("a function of torch's has been replaced")

    def is_converted(self, module: nn.Module) -> bool:
        derivation = self.check.derivation(module)
        return derivation is not None and len(derivation.entries) > 0

    def is_new(self, result: object, input: object) -> bool:
        return type(result) is Variable

    def recognize(
        self, function: Function, spellings: Spellings, args: Args, kwargs: Kwargs
    ) -> Recognized | None:
        return recognize(spellings, args, kwargs)

    def passes_through(self, x: Any, rank: int | None, p: Any, training: Any, inplace: Any) -> bool:
        passes = super().passes_through(x, None, p, training, inplace)
        if passes and rank:
            raise Unrecordable("whether its dropout does anything depends on the input")
        return passes

    def is_idle_cast(self, x: Any, method: str, like: Any) -> bool:
        raise Unrecordable("whether its cast does anything depends on the input")

    def attribute(self, owner: Any, name: str) -> Any:  # type: ignore[override]
        found = self.operations.attribute(owner, name)
        if type(found) is MethodType and not self.run.recomputes:
            derivation = self.check.derivation(owner)
            if derivation is not None and derivation.recompute:
                raise Unrecordable("a child opens a recompute block of its own")
        return found

    def plain_members(self, module: Any, names: tuple[str, ...]) -> Any:  # type: ignore[override]
        return [self.attribute(module, name) for name in names]

    # In place of what touches tensors or calls the program.

    def operate(self, name: str, left: Any, right: Any) -> Any:
        if name == "AddInPlace" and type(left) is list:
            raise Unrecordable("it changes a list")
        return self.operations.apply(OPERATORS[name], left, right)

    def iterate(self, items: Any, between: Callable[[], None]) -> Any:
        return super().iterate(self.operations.items(items), between)

    def bind(self, callee: Any, args: Args, kwargs: Kwargs) -> Prepared:
        return partial(self.call, callee, args, kwargs)

    def call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Records a call as written. No Value goes in or comes out, and no norm starts."""
        if isinstance(function, nn.Module):
            self.only_runs_forward(function)
            function = self.attribute(function, "forward")
        if type(function) is MethodType:
            function, args = function.__func__, (function.__self__, *args)
        known = self.describe(function)
        is_layer = known.role in ("layer", "convolution", "identity")
        is_followed = known.may_derive or is_layer or self.is_entry(function, args)
        if not is_followed or is_among(function, LISTINGS) or is_usage_log(function):
            return call_plainly(self.operations, function, known, args, kwargs)
        if is_layer or self.is_entry(function, args):
            return self._follow(function, args, kwargs)
        script, symbols = self.operations.script, self.operations.symbols
        try:
            with self.operations.on_a_draft() as draft:
                result = self._follow(function, args, kwargs)
        except BranchesOnInput:
            self._follow_every_path(function, args, kwargs)
            return script.assign(f"{symbols.source(function)}({symbols.arguments(args, kwargs)})")
        script.accept(draft)
        return result

    def _follow(self, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
        # It gets a Run of its own. A norm that waits for a convolution goes on waiting in this one.
        run = _Recording(Recorder(self.operations), self.run.recomputes)
        run.is_as_written = not self.is_entry(function, args)
        if not run.is_as_written and self.operations.path is not None:
            raise Unrecordable("whether it calls a block depends on its input")
        prepared = run.prepare_known(function, args, kwargs, True)
        return run.final((prepared or run.executor.enter(run, function, args, kwargs))())

    def _follow_every_path(self, function: FunctionType, args: Args, kwargs: Kwargs) -> None:
        """Proves that a function runs no unknown code, whichever way its branches go.

        The script may then simply call it. A function that computes a padding is a common case.
        """
        operations = self.operations
        if _has_list([*args, *kwargs.values()]):
            raise Unrecordable("it may change a list")
        paths: list[list[bool]] = [[]]

        def decisions(path: list[bool]) -> Iterator[bool]:
            yield from path
            while len(paths) < _MOST_PATHS:
                paths.append([*path, True])
                path = [*path, False]
                yield False
            raise Unrecordable("it has too many branches on its input")

        try:
            for path in paths:  # The list grows as branches are found.
                operations.path = decisions(path)
                with operations.on_a_draft():
                    self._follow(function, args, kwargs)
        finally:
            operations.path = None

    def is_entry(self, function: object, args: Args) -> bool:
        """Whether it is a method whose entry would start a Run."""
        if not (args and isinstance(module := args[0], nn.Module)):
            return False
        derivation = self.check.derivation(module)
        entries = () if derivation is None else derivation.entries
        return any(getattr(type(module), name, None) is function for name in entries)

    def enter(self, run: Run, function: FunctionType, args: Args, kwargs: Kwargs) -> Prepared:
        if isinstance(derived := derive(function), str):
            raise Unrecordable(derived)
        self.check.note_function(function)
        frame = Frame(run, self.operations, function, _arguments(function, args, kwargs))
        return partial(frame.result_of, derived.tree)

    def start(self, kind: Kind, layer: nn.Module | None, x: Any, owns: bool, rest: Args) -> Any:
        if kind is WRITTEN_OUT or type(x) is not Variable:
            raise Unrecordable("a norm is written out, or is given no tensor")
        norm = LateNorm(self.operations)
        norm.start(self.run.norm_function, layer, x, owns, rest)
        return norm

    def finish(
        self, norm: Any, activation: Activation | None, slope: Any, cause: object
    ) -> Variable:
        if activation is not None:
            norm.activate(*self.run.activation_call)
        return norm.finish(activation, slope)


def _has_list(items: Args) -> bool:
    return any(type(each) is list or (type(each) is tuple and _has_list(each)) for each in items)


def _arguments(function: FunctionType, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    code = function.__code__
    is_simple = not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if is_simple and not (kwargs or code.co_kwonlyargcount) and len(args) == code.co_argcount:
        return dict(zip(code.co_varnames, args, strict=False))
    # A copy has none of the attributes by which a function can claim another signature.
    plain = FunctionType(code, {}, None, function.__defaults__, function.__closure__)
    with raising_is_unrecordable():
        bound = inspect.signature(plain).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
