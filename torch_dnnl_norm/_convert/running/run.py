"""The rules for calls. They decide on the objects that are really there, and an executor acts."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.activations import Recognized
from ..._core.additions import addition
from ..._core.torch_private import CONVOLVE
from ..._statistics.guarding import Guard
from . import norms
from .callees import CONVOLUTIONS, Callee, Function, Role
from .derivation import Derivation
from .executors import Args, Kwargs, Prepared
from .purity import is_plain_container, place_of_method
from .values import ClassMethod, OtherMethod, TensorMethod, Value, fresh, is_owned
from .waiting import IS_READ_AGAIN, Waiting

Ruling = Prepared | None  # The call that a rule has prepared, or None if it declines.
_DROPOUT_PARAMETERS = norms.defaults(F.dropout)


def _identity(x: Any) -> Any:
    return x


class Run(Waiting):
    """The state of one call of a converted module from outside. See NOTE [The converter].

    `RULES` has a method for each `Role`. A call that its rule declines is made as written.
    """

    layer: nn.Module | None = None  # The norm layer whose own code was entered last.
    recomputes = True  # False if `recompute=True` does not cover the call that started it.

    def prepare(self, callee: Any, /, *args: Any, **kwargs: Any) -> Prepared:
        """Returns a function without arguments, which derived code calls in place of `callee`.

        Derived code makes that call itself, so that the callee finds no frame of ours above it.
        """
        if not isinstance(callee, nn.Module):
            prepared = self._prepare_function(callee, args, kwargs)
        elif (check := self.executor.untouched_forward) and (found := check(callee)):
            function, known = found
            prepared = RULES[known.role](self, function, known, (callee, *args), kwargs)
        elif not self.executor.only_runs_forward(callee):
            prepared = None
        else:
            forward = self._member(callee, "forward")
            prepared = self._prepare_function(forward, args, kwargs)
            if prepared is not None and Guard.of(callee) is not None:
                return self._guarded(callee, prepared)
        return self._as_written(callee, args, kwargs) if prepared is None else prepared

    def _prepare_function(self, callee: Any, args: Args, kwargs: Kwargs) -> Ruling:
        kind = type(callee)
        if kind is MethodType:
            return self.prepare_known(callee.__func__, (callee.__self__, *args), kwargs, True)
        if kind is ClassMethod:
            return self.prepare_known(callee.function, (callee.receiver, *args), kwargs, True)
        if kind is TensorMethod:
            return self.prepare_known(callee.name, (callee.receiver, *args), kwargs, False)
        if kind is OtherMethod or self.executor.is_opaque(callee):
            return None
        return self.prepare_known(callee, args, kwargs, False)

    def prepare_known(self, function: Any, args: Args, kwargs: Kwargs, is_method: bool) -> Ruling:
        executor = self.executor
        known = executor.describe(function)
        if known.role is not None:
            if executor.patch_within(function) is not None:
                return None
            return RULES[known.role](self, function, known, args, kwargs)
        if known.may_derive and (self.waiting is not None or self._may_call_norms(args, is_method)):
            return self._enter(function, known, args, kwargs)
        return None

    def iterable_from(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Makes a call whose result a ``for`` statement iterates over."""
        items = self.prepare(callee, *args, **kwargs)()
        if type(callee) is MethodType:
            callee, args = callee.__func__, (callee.__self__, *args)
        executor = self.executor
        if not executor.is_opaque(callee) and executor.describe(callee).role == "iterator":  # noqa: SIM102
            if all(type(each) is int or is_plain_container(type(each)) for each in args):
                return items
        return self.iterable(items)

    def _guarded(self, layer: nn.Module, prepared: Prepared) -> Prepared:
        """Does what `call_guarded` would. If the norm still waits, it restores statistics later."""
        if prepared is not self.waiting:
            self.flush(layer)
        if (snapshot := self.executor.snapshot(layer)) is None:
            return prepared
        try:
            return partial(_identity, prepared())
        finally:
            if self.waiting is None:
                snapshot.undo_what_does_not_count()
            else:
                self.norm.snapshots += (snapshot,)

    def _may_call_norms(self, args: Args, is_method: bool) -> bool:
        """Whether a function with these arguments is worth entering while no norm waits."""
        if is_method and isinstance(owner := args[0], nn.Module):
            if self.executor.is_converted(owner) or isinstance(owner, CONVOLUTIONS):
                return True
            if norms.is_norm(owner):
                return True
        others = args[is_method:]
        return any(
            isinstance(each, nn.Module) and type(each) not in CONVOLUTIONS for each in others
        )

    def _enter(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        if args and norms.is_norm(args[0]):
            self.layer = args[0]
            if len(args) > 1 and norms.is_written_out(type(args[0])):
                args = (args[0], self._as_input_of(args[0], args[1]), *args[2:])
        return self.executor.enter(self, function, args, kwargs)

    def _as_input_of(self, layer: nn.Module, x: Any) -> Any:
        """Marks the input of a frozen norm class, so that arithmetic on it can start a norm."""
        owns = is_owned(x)
        if type(tensor := self.real(x, layer)) not in self.executor.tensors:
            return tensor
        value = fresh(tensor)
        value.input_of, value.exposed = layer, not owns
        return value

    def _as_written(self, callee: Any, args: Args, kwargs: Kwargs) -> Prepared:
        self.flush(callee)
        if type(callee) is TensorMethod:
            callee = self.executor.attribute(self.real(callee.receiver), callee.name)
        elif type(callee) is ClassMethod:
            callee, args = callee.function, (callee.receiver, *args)
        elif type(callee) is OtherMethod:
            callee = callee.bound
        return self.executor.bind(callee, self.real_items(args), self.real_values(kwargs))

    def _read(self, function: Function, args: Args, kwargs: Kwargs) -> Prepared:
        """Prepares a call that only reads. A norm goes on waiting, unless the call could tell."""
        args = [self.operand(each, function) for each in args]
        kwargs = {name: self.operand(each, function) for name, each in kwargs.items()}
        if type(function) is str:
            function, args = self.executor.attribute(args[0], function), args[1:]
        return self.executor.bind(function, args, kwargs)

    def _new(self, result: Any, input: Any) -> Prepared:
        return fresh(result) if self.executor.is_new(result, input) else partial(_identity, result)

    # The functions that stand for another call.

    def _on_entry(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        if not args or place_of_method(type(args[0]), known.name) is None:
            return None
        if not self.recomputes and getattr(Derivation.of(args[0]), "recompute", False):
            return None  # The entry has a block to open.
        return self.prepare_known(getattr(type(args[0]), known.name), args, kwargs, True)

    def _on_layer(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        attributes = known.attributes
        values = self.executor.plain_members(args[0], attributes) if len(args) == 2 else None
        if values is None or kwargs:
            return self._enter(function, known, args, kwargs)
        options = dict(zip(attributes, values, strict=True))
        callee = getattr(F, known.name)
        inner = self.executor.describe(callee)  # `prepare_known` has found it unpatched.
        prepared = RULES[inner.role](self, callee, inner, args[1:], options)
        if prepared is None:
            self.flush(callee)
        return prepared

    def _on_norm(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        kind = known.kind
        assert kind is not None
        is_whole = len(args) == len(kind.parameters) and not kwargs
        if (bound := args if is_whole else norms.bind(kind.parameters, args, kwargs)) is None:
            return None
        if "self" not in kind.parameters:
            return self._start(kind, self.layer, bound[0], self.real_items(bound[1:]))
        if kind.applies is not None and not kind.applies(bound[0]):
            return None
        return self._start(kind, bound[0], bound[1], ())

    # The functions that a norm can take in, or that hand its output on unchanged.

    def _on_activation(
        self, function: Function, known: Callee, args: Args, kwargs: Kwargs
    ) -> Ruling:
        if not args:
            if "input" not in kwargs:
                return None
            args, kwargs = [kwargs["input"]], {k: v for k, v in kwargs.items() if k != "input"}
        if (found := self.executor.recognize(function, known.spellings, args[1:], kwargs)) is None:
            return None
        return self._activate(found, function, known, args, kwargs)

    def _activate(
        self, found: Recognized, function: Function, known: Callee, args: Args, kwargs: Kwargs
    ) -> Ruling:
        value = self.waiting
        if value is None or args[0] is not value:
            return None if found.in_place else self._on_maker(function, known, args, kwargs)
        if value.shared and not found.in_place:
            self.flush(IS_READ_AGAIN)
            return None
        self.norm.activates_in_place = found.in_place
        if found.activation != "prelu":
            self._finish(found.activation, float(found.slope), None)
            return value
        slopes = self.operand(found.slope, function)
        if self.waiting is not value or not self.norm.takes_slopes(slopes):
            return None
        self._finish("prelu", slopes, None)
        return value

    def _on_add(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        found = addition(function, args, kwargs)
        return None if found is None or type(found.left) is int else self._add_to_norm(*found)

    def _on_identity(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        return partial(_identity, args[1]) if len(args) == 2 and not kwargs else None

    def _on_dropout(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        bound = norms.bind(_DROPOUT_PARAMETERS, args, kwargs)
        if bound is None or type(x := bound[0]) is not Value:
            return None
        like = self.owner(x, "ndim")
        return x if self.executor.passes_through(like, known.rank, *bound[1:]) else None

    def _on_cast(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        if len(args) == 2 and not kwargs and args[0] is self.waiting is not None:
            like = self.operand(args[1], function)
            still_waits = args[0] is self.waiting
            if still_waits and self.executor.is_idle_cast(self.norm.input, str(function), like):
                return args[0]
        return self._on_reader(function, known, args, kwargs)

    # The functions that may run while a norm waits.

    def _on_convolution(
        self, function: Function, known: Callee, args: Args, kwargs: Kwargs
    ) -> Ruling:
        if len(args) != 2 or kwargs or type(layer := args[0]) not in CONVOLUTIONS:
            return self._enter(function, known, args, kwargs)
        if CONVOLVE in layer.__dict__:
            return None
        x = self.real(args[1], layer)
        if self.waiting is not None:
            self.operand(x)
            for name in ("weight", "bias"):
                self.operand(self.executor.attribute(self.owner(layer, name), name))
        return self._new(self.executor.call(function, (layer, x), kwargs), x)

    def _on_maker(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        if "out" in kwargs or not args:
            return None
        return self._new(self._read(function, args, kwargs)(), self.real(args[0]))

    def _on_reader(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        if function is len and len(args) == 1 and not kwargs:
            return self.executor.bind(len, [self.container(args[0])], {})
        if function is isinstance and len(args) == 2 and not kwargs:
            if args[0] is self.waiting is not None:
                cls = type(self.norm.carriers[0]) if self.norm.carriers else Tensor
                return self.executor.bind(issubclass, [cls, self.real(args[1])], {})
            x = args[0].tensor if type(args[0]) is Value else args[0]
            return self.executor.bind(isinstance, [x, self.real(args[1])], {})
        return None if kwargs else self._read(function, args, kwargs)

    def _on_metadata(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        return self._read(function, [self.owner(args[0], str(function)), *args[1:]], kwargs)

    def _on_getattr(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> Ruling:
        if len(args) < 2 or kwargs or type(args[1]) is not str:
            return None
        args = self.real_items(args)
        return self.executor.bind(function, (self.owner(args[0], args[1]), *args[1:]), {})

    def _on_iterator(self, function: Function, known: Callee, args: Args, kwargs: Kwargs) -> None:
        return None


RULES: dict[Role | None, Callable[[Run, Any, Callee, Args, Kwargs], Ruling]] = {
    None: Run._enter,
    "entry": Run._on_entry,
    "layer": Run._on_layer,
    "norm": Run._on_norm,
    "activation": Run._on_activation,
    "add": Run._on_add,
    "identity": Run._on_identity,
    "dropout": Run._on_dropout,
    "cast": Run._on_cast,
    "convolution": Run._on_convolution,
    "maker": Run._on_maker,
    "reader": Run._on_reader,
    "metadata": Run._on_metadata,
    "getattr": Run._on_getattr,
    "iterator": Run._on_iterator,
}
