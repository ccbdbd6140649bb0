"""Decides, on the objects that are really there, how each call in derived code is made."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from inspect import CO_NESTED
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._batch_norm.guarding import Guarded, Snapshot, updates_statistics
from ..._core.activations import Recognized, match
from ..deriving import RUN, derived_function
from . import norms
from .callees import CONVOLUTIONS, DROPOUTS, Callee, constant, describe
from .frozen import run_children
from .purity import TENSORS, is_plain_container, only_runs_forward
from .values import InheritedMethod, OtherMethod, TensorMethod, Value, fresh, is_owned
from .waiting import IS_READ_AGAIN, Waiting

Args = Sequence[Any]
Kwargs = dict[str, Any]
Prepared = Callable[[], Any]


class Converted:
    """The first base of every converted class."""


_ENTERED: tuple[type, ...] = (Converted, *CONVOLUTIONS)


def _identity(x: Any) -> Any:
    return x


class Run(Waiting):
    """The state of one call of a converted module, from outside derived code.

    There is a method `_on_<role>` for each role in `callees`. It returns None to decline.
    """

    layer: nn.Module | None = None  # The norm layer whose own code was entered last.

    def prepare(self, callee: Any, /, *args: Any, **kwargs: Any) -> Prepared:
        """Returns what derived code calls, without arguments, in place of `callee`."""
        if type(callee) is OtherMethod:
            self.flush(callee.name)
            return self._bound(callee.bound, self.real_items(args), self.real_values(kwargs))
        function, given = callee, args
        if isinstance(callee, nn.Module):
            if not self._only_runs_forward(callee):
                return self._as_written(callee, args, kwargs)
            function = callee.forward
        is_method = type(function) in (MethodType, InheritedMethod)
        if type(function) is InheritedMethod:
            given, function = (function.receiver, *args), function.function
        elif is_method:
            function, given = function.__func__, (function.__self__, *args)
        elif type(function) is TensorMethod:
            given, function = (function.receiver, *args), function.name
        prepared = self.prepare_known(function, given, kwargs, is_method)
        if prepared is None:
            return self._as_written(callee, args, kwargs)
        return self._guarded(callee, prepared) if isinstance(callee, Guarded) else prepared

    def _guarded(self, layer: Any, prepared: Prepared) -> Prepared:
        """As `Guarded.__call__`, for a layer whose norm may run after its forward has returned."""
        if not updates_statistics(layer):
            return prepared
        if prepared is not self.waiting:
            self.flush(layer)
        snapshot = Snapshot(layer)
        try:
            return partial(_identity, prepared())
        finally:
            if self.waiting is None:
                snapshot.undo_what_does_not_count()
            else:
                self.norm.snapshots += (snapshot,)

    def prepare_known(
        self, function: Any, args: Args, kwargs: Kwargs, is_method: bool
    ) -> Prepared | None:
        if not is_method and is_dynamo_compiling() and _is_local(function):
            return None
        known = describe(function)
        if known.method is not None:
            function = getattr(*known.method)
            known = describe(function)
        if known.role is not None:
            return getattr(self, "_on_" + known.role)(function, known, args, kwargs)
        if known.may_derive and (self.waiting is not None or self._may_call_norms(args, is_method)):
            return self._enter(function, args, kwargs)
        return None

    def iterable_from(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The result of a call, for a loop."""
        items = self.prepare(callee, *args, **kwargs)()
        if type(callee) is MethodType:
            callee, args = callee.__func__, (callee.__self__, *args)
        if not _is_local(callee) and describe(callee).role == "iterator":  # noqa: SIM102
            if all(type(each) is int or is_plain_container(type(each)) for each in args):
                return items
        return self.iterable(items)

    def _only_runs_forward(self, module: nn.Module) -> bool:
        return only_runs_forward(module)

    def _may_call_norms(self, args: Args, is_method: bool) -> bool:
        if is_method:
            owner = args[0]
            if isinstance(owner, _ENTERED) or norms.is_norm(owner):
                return True
        others = args[is_method:]
        return any(
            isinstance(each, nn.Module) and type(each) not in CONVOLUTIONS for each in others
        )

    def _enter(self, function: FunctionType, args: Args, kwargs: Kwargs) -> Prepared | None:
        compiling = is_dynamo_compiling()
        derived = constant(derived_function, function) if compiling else derived_function(function)
        if derived is None:
            return None
        self._note_layer(args)
        return partial(derived, *args, **kwargs, **{RUN: self})

    def _note_layer(self, args: Args) -> None:
        if Waiting.listener is not None and args and norms.is_norm(args[0]):
            self.layer = args[0]

    def _as_written(self, callee: Any, args: Args, kwargs: Kwargs) -> Prepared:
        self.flush(callee)
        if type(callee) is TensorMethod:
            callee = getattr(self.real(callee.receiver), callee.name)
        elif type(callee) is InheritedMethod:
            callee, args = callee.function, (callee.receiver, *args)
        return self._bound(callee, [self.real(a) for a in args], self.real_values(kwargs))

    def _bound(self, callee: Any, args: Args, kwargs: Kwargs) -> Prepared:
        if is_dynamo_compiling() or callable(callee):
            return partial(callee, *args, **kwargs)
        return lambda: callee()  # For Python's own error.

    def _read(self, function: Any, args: Args, kwargs: Kwargs) -> Prepared:
        """A call through which a norm may go on waiting, unless it is given that norm."""
        args = [self.operand(each, function) for each in args]
        kwargs = {name: self.operand(each, function) for name, each in kwargs.items()}
        if type(function) is str:
            function, args = getattr(args[0], function), args[1:]
        return self._bound(function, args, kwargs)

    def _new(self, result: Any, input: Any) -> Prepared:
        if type(result) is torch.Tensor and result is not input:
            return fresh(result)
        return partial(_identity, result)

    # Norms.

    def _start(self, make: Callable[..., Any], layer: Any, x: Any, *more: Any) -> Any:
        self.flush(layer)  # Norms run in the program's order.
        owns = is_owned(x)
        norm = make(layer, self.real(x), owns, *more)
        return None if norm is None else self._wait(norm)

    def _on_stock_layer(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        x = _only_input(args, kwargs, "input")
        if x is None or describe(nn.functional.batch_norm).role != "batch_norm":  # Patched.
            return None
        return self._start(norms.of_stock_layer, args[0], x)

    def _on_our_layer(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        x = _only_input(args, kwargs, "input")
        if x is None or args[0].activation is not None or args[0]._needs_residual:
            return None
        return self._start(norms.of_our_layer, args[0], x)

    def _on_batch_norm(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if (bound := norms.bind(norms.BATCH_NORM_PARAMETERS, args, kwargs)) is None:
            return None
        rest = [self.real(each) for each in bound[1:]]
        return self._start(norms.of_function, self.layer, bound[0], rest)

    def _on_frozen(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        assert known.frozen is not None
        if len(args) != 2 or kwargs:
            return None
        value = self._start(norms.of_frozen_layer, args[0], args[1], known.frozen)
        if value is None or not known.frozen.has_children:
            return value
        rest = self._enter(run_children, (args[0], value), {})  # type: ignore[arg-type]
        return self._as_written(run_children, (args[0], value), {}) if rest is None else rest

    def _on_lrn(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if (bound := norms.bind(norms.LRN_PARAMETERS, args, kwargs)) is None:
            return None
        self.flush(function)
        if (output := self._lrn([self.real(each) for each in bound])) is None:
            return None
        if Waiting.listener is not None:
            Waiting.listener(self.layer, None, False, None)
        return fresh(output)

    def _lrn(self, args: Args) -> Any:
        return norms.run_lrn(*args)

    # What a norm can take in, or pass through.

    def _on_activation(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if not args:
            if "input" not in kwargs:
                return None
            args, kwargs = [kwargs["input"]], {k: v for k, v in kwargs.items() if k != "input"}
        if (found := recognize(known, args[1:], kwargs)) is None:
            return None
        if self.waiting is not None and args[0] is self.waiting:
            return self._activate(found)
        return None if found.in_place else self._on_maker(function, known, args, kwargs)

    def _activate(self, found: Recognized | None) -> Value | None:
        """Runs the waiting norm with this activation."""
        value = self.waiting
        if found is None or value is None:
            return None
        if value.shared and not found.in_place:
            self.flush(IS_READ_AGAIN)
            return None
        self._finish(found.activation, float(found.slope), None)
        return value

    def _on_add(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        terms = [
            *args,
            *(kwargs[name] for name in ("input", "other")[len(args) :] if name in kwargs),
        ]
        if len(terms) != 2 or len(args) + len(kwargs) != 2:
            return None
        if type(terms[0]) is int:
            return None
        return self._add_to_norm(terms[0], terms[1], type(function) is str and function == "add_")

    def _on_dropout(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if (bound := norms.bind(norms.DROPOUT_PARAMETERS, args, kwargs)) is None:
            return None
        x, p, training, inplace = bound
        if type(x) is not Value or type(p) not in (float, int) or not 0 <= p <= 1:
            return None
        if type(training) is not bool or type(inplace) is not bool or (training and p > 0):
            return None
        rank = DROPOUTS[function]
        return x if rank is None or self._has_rank(x, rank) else None

    def _has_rank(self, x: Value, rank: int) -> bool:
        return self.owner(x, "ndim").ndim == rank

    # What a norm can wait through.

    def _on_convolution(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if len(args) != 2 or kwargs or type(args[0]) not in CONVOLUTIONS:
            return self._enter(function, args, kwargs)
        layer, x = args[0], self.operand(args[1], args[0])
        if describe(getattr(nn.functional, CONVOLUTIONS[type(layer)])).role != "maker":  # Patched.
            return None
        if self.waiting is not None and type(layer.weight) not in TENSORS:
            self.flush(layer)
        return self._new(self._bound(function, (layer, x), {})(), x)

    def _on_maker(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if "out" in kwargs or not args:
            return None
        return self._new(self._read(function, args, kwargs)(), self.real(args[0]))

    def _on_reader(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if function is len and len(args) == 1 and not kwargs:
            return self._bound(len, [self.container(args[0])], {})
        if function is isinstance and len(args) == 2 and not kwargs:
            x = self.owner(args[0], "shape") if type(args[0]) is Value else args[0]
            return self._bound(isinstance, [x, self.real(args[1])], {})
        return None if kwargs else self._read(function, args, kwargs)

    def _on_metadata(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        return self._read(function, [self.owner(args[0], function), *args[1:]], kwargs)

    def _on_getattr(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if len(args) < 2 or kwargs or type(args[1]) is not str:
            return None
        args = [self.real(each) for each in args]
        self.before_reading(args[0], args[1])
        return self._bound(function, args, {})

    def _on_iterator(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> None:
        return None


def recognize(known: Callee, args: Args, kwargs: Kwargs) -> Recognized | None:
    for name, spelling in known.spellings:
        found = match(name, spelling, args, kwargs)
        if found is not None and type(found.slope) in (float, int) and abs(found.slope) < math.inf:
            # Stock cannot differentiate a negative slope in place, and raises.
            return None if found.in_place and found.slope < 0 else found
    return None


def _only_input(args: Args, kwargs: Kwargs, name: str) -> Any:
    """The one argument of a layer's forward, or None."""
    if len(args) + len(kwargs) != 2 or not args:
        return None
    return args[1] if len(args) == 2 else kwargs.get(name)


def _is_local(function: Any) -> bool:
    """Dynamo tells such functions apart by their code alone, or makes them up as it traces."""
    return type(function) is FunctionType and function.__code__.co_flags & CO_NESTED != 0
