"""The rules for calls. They decide on the objects that are really there, and an executor acts."""

from functools import partial
from types import MethodType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.additions import addition
from ..._core.torch_private import CONVOLVE
from ..._statistics.guarding import Guard
from . import norms
from .callees import CONVOLUTIONS, Callee
from .executors import Args, Kwargs, Prepared
from .purity import is_plain_container, place_of_method
from .values import ClassMethod, OtherMethod, TensorMethod, Value, fresh, is_owned
from .waiting import IS_READ_AGAIN, Waiting

_DROPOUT_PARAMETERS = norms.defaults(F.dropout)


def _identity(x: Any) -> Any:
    return x


class Run(Waiting):
    """The state of one call of a converted module, from outside derived code.

    `RULES` has a method for each role in `callees`. It returns None to decline.
    """

    layer: nn.Module | None = None  # The norm layer whose own code was entered last.

    def prepare(self, callee: Any, /, *args: Any, **kwargs: Any) -> Prepared:
        """Returns what derived code calls, without arguments, in place of `callee`."""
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

    def _prepare_function(self, callee: Any, args: Args, kwargs: Kwargs) -> Prepared | None:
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

    def prepare_known(
        self, function: Any, args: Args, kwargs: Kwargs, is_method: bool
    ) -> Prepared | None:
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
        """The result of a call, for a loop."""
        items = self.prepare(callee, *args, **kwargs)()
        if type(callee) is MethodType:
            callee, args = callee.__func__, (callee.__self__, *args)
        executor = self.executor
        if not executor.is_opaque(callee) and executor.describe(callee).role == "iterator":  # noqa: SIM102
            if all(type(each) is int or is_plain_container(type(each)) for each in args):
                return items
        return self.iterable(items)

    def _guarded(self, layer: Any, prepared: Prepared) -> Prepared:
        """As the guard's own call, though the norm may run after the layer's forward returns."""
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
        if is_method and isinstance(owner := args[0], nn.Module):
            if self.executor.is_converted(owner) or isinstance(owner, CONVOLUTIONS):
                return True
            if norms.is_norm(owner):
                return True
        others = args[is_method:]
        return any(
            isinstance(each, nn.Module) and type(each) not in CONVOLUTIONS for each in others
        )

    def _enter(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Prepared | None:
        if args and norms.is_norm(args[0]):
            self.layer = args[0]
            if len(args) > 1 and norms.is_written_out(type(args[0])):
                args = (args[0], self._as_input_of(args[0], args[1]), *args[2:])
        return self.executor.enter(self, function, args, kwargs)

    def _as_input_of(self, layer: nn.Module, x: Any) -> Any:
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

    def _read(self, function: Any, args: Args, kwargs: Kwargs) -> Prepared:
        """A call through which a norm may go on waiting, unless it is given that norm."""
        args = [self.operand(each, function) for each in args]
        kwargs = {name: self.operand(each, function) for name, each in kwargs.items()}
        if type(function) is str:
            function, args = self.executor.attribute(args[0], function), args[1:]
        return self.executor.bind(function, args, kwargs)

    def _new(self, result: Any, input: Any) -> Prepared:
        return fresh(result) if self.executor.is_new(result, input) else partial(_identity, result)

    # What stands for another call.

    def _on_entry(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if not args or place_of_method(type(args[0]), known.detail) is None:
            return None
        return self.prepare_known(getattr(type(args[0]), known.detail), args, kwargs, True)

    def _on_layer(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        name, attributes = known.detail
        values = self.executor.plain_members(args[0], attributes) if len(args) == 2 else None
        if values is None or kwargs:
            return self._enter(function, known, args, kwargs)
        options = dict(zip(attributes, values, strict=True))
        callee = getattr(F, name)
        inner = self.executor.describe(callee)  # Nobody has patched it, or we would not be here.
        prepared = RULES[inner.role](self, callee, inner, args[1:], options)
        if prepared is None:
            self.flush(callee)
        return prepared

    def _on_norm(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        kind = known.detail
        is_whole = len(args) == len(kind.parameters) and not kwargs
        if (bound := args if is_whole else norms.bind(kind.parameters, args, kwargs)) is None:
            return None
        if "self" not in kind.parameters:
            return self._start(kind, self.layer, bound[0], self.real_items(bound[1:]))
        if kind.applies is not None and not kind.applies(bound[0]):
            return None
        return self._start(kind, bound[0], bound[1], ())

    # What a norm can take in, or pass through.

    def _on_activation(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if not args:
            if "input" not in kwargs:
                return None
            args, kwargs = [kwargs["input"]], {k: v for k, v in kwargs.items() if k != "input"}
        if (found := self.executor.recognize(function, known.detail, args[1:], kwargs)) is None:
            return None
        value = self.waiting
        if value is None or args[0] is not value:
            return None if found.in_place else self._on_maker(function, known, args, kwargs)
        if value.shared and not found.in_place:
            self.flush(IS_READ_AGAIN)
            return None
        if found.activation != "prelu":
            self._finish(found.activation, float(found.slope), None)
            return value
        slopes = self.operand(found.slope, function)
        if self.waiting is not value or not self.norm.takes_slopes(slopes):
            return None
        self._finish("prelu", slopes, None)
        return value

    def _on_add(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        found = addition(function, args, kwargs)
        return None if found is None or type(found.left) is int else self._add_to_norm(*found)

    def _on_identity(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        return partial(_identity, args[1]) if len(args) == 2 and not kwargs else None

    def _on_dropout(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        bound = norms.bind(_DROPOUT_PARAMETERS, args, kwargs)
        if bound is None or type(x := bound[0]) is not Value:
            return None
        like = self.owner(x, "ndim")
        return x if self.executor.passes_through(like, known.detail, *bound[1:]) else None

    def _on_cast(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if len(args) == 2 and not kwargs and args[0] is self.waiting is not None:
            like = self.operand(args[1], function)
            if args[0] is self.waiting and self.executor.is_idle_cast(
                self.norm.input, function, like
            ):
                return args[0]
        return self._on_reader(function, known, args, kwargs)

    # What a norm can wait through.

    def _on_convolution(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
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

    def _on_maker(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if "out" in kwargs or not args:
            return None
        return self._new(self._read(function, args, kwargs)(), self.real(args[0]))

    def _on_reader(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if function is len and len(args) == 1 and not kwargs:
            return self.executor.bind(len, [self.container(args[0])], {})
        if function is isinstance and len(args) == 2 and not kwargs:
            if args[0] is self.waiting is not None:
                cls = type(self.norm.carriers[0]) if self.norm.carriers else Tensor
                return self.executor.bind(issubclass, [cls, self.real(args[1])], {})
            x = args[0].tensor if type(args[0]) is Value else args[0]
            return self.executor.bind(isinstance, [x, self.real(args[1])], {})
        return None if kwargs else self._read(function, args, kwargs)

    def _on_metadata(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        return self._read(function, [self.owner(args[0], function), *args[1:]], kwargs)

    def _on_getattr(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> Any:
        if len(args) < 2 or kwargs or type(args[1]) is not str:
            return None
        args = self.real_items(args)
        return self.executor.bind(function, (self.owner(args[0], args[1]), *args[1:]), {})

    def _on_iterator(self, function: Any, known: Callee, args: Args, kwargs: Kwargs) -> None:
        return None


RULES: dict[str | None, Any] = {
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
