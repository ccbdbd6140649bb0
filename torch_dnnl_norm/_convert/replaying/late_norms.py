"""Writes the steps for a norm that waits, and for what it takes in.

Whether a norm can take a tensor or a residual depends on the tensors. So the steps ask the real
Run, with the calls that derived code would make, and one variable holds whatever that returns.
Where nothing comes between a stock BatchNorm or GroupNorm, its add and its activation, one quick
call comes first, and those steps run only if it declines.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from ..._batch_norm.arguments import State
from ..._batch_norm.state import state_of
from ..._core.activations import Activation
from ..._core.torch_private import CHECK_RANK, BatchNormBase
from ..._group_norm.arguments import Groups, groups_of_call
from ..._group_norm.modules import FusedGroups
from ..._sync import SyncBatchNorm
from ..running.callees import Function
from ..running.executors import Args, Kwargs
from ..running.norms import KINDS
from ..running.pending import Fusion, batch_norm_at_once, group_norm_at_once
from ..running.values import ClassMethod, fresh
from .operations import Operations
from .script import Line, indented
from .symbols import Unrecordable, Variable, is_data, is_literal

_ANY_RANK = (2, 3, 4, 5)
_RANKS = {
    getattr(cls, CHECK_RANK): ranks
    for cls, ranks in {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}.items()
}


class Term(NamedTuple):
    """How the program combines a waiting norm with another operand."""

    operator: str
    comes_first: bool  # The other operand is on the left.
    in_place: bool
    is_owned: bool  # Nothing else can see the other operand.


class _Ordinary(NamedTuple):
    """A call that one of the quick functions in pending.py may serve."""

    at_once: Callable[..., object]
    state: State | Groups  # It has Variables in place of tensors.
    ranks: Sequence[int] = _ANY_RANK


class LateNorm:
    """Stands in for a `pending.Norm`, and accepts whatever a real one might."""

    carriers = snapshots = ()
    term: Term  # Set before `add` or `combine` is asked.
    activates_in_place = False
    is_callers = False  # It was waiting already, and only the calling code has its Value.

    def __init__(self, operations: Operations, value: str | None = None) -> None:
        """Give `value` for a norm that already waits in the real Run: the variable that has it."""
        self._operations, self._name = operations, value or operations.symbols.new_name()
        self._is_written = value is not None  # Or else the lines are only collected.
        # It took something in after other steps had run. If not, it can run before those steps.
        self._is_scattered = False
        self._lines: list[Line] = []
        self._ordinary: _Ordinary | None = None
        self._residual: tuple[Variable, Term] | None = None
        self._combines = True  # It may take in a scale or a shift.

    def start(
        self,
        function: Callable[..., object],
        layer: nn.Module | None,
        x: Variable,
        owns: bool,
        rest: Args,
    ) -> None:
        operations = self._operations
        source, constant = operations.symbols.source, operations.symbols.constant
        if not is_data(list(rest)):
            raise Unrecordable("it hands a norm something other than tensors and numbers")
        if "self" in KINDS[function].parameters:
            callee = f"{constant(ClassMethod)}({source(layer)}, {source(function)})"
        else:
            self._write(f"run.layer = {source(layer)}")
            callee = source(function)
        arguments = ", ".join([callee, self._operand(x, owns), *map(source, rest)])
        self._assign(f"run.prepare({arguments})()")
        self._combines = KINDS[function].modulates
        self._input, self._owns_input = x, owns
        self._ordinary = _as_ordinary(operations, function, layer, rest)
        operations.script.postponed = self._write_out  # If another step comes first, it must wait.

    def _operand(self, x: object, is_owned: bool) -> str:
        symbols = self._operations.symbols
        return f"{symbols.constant(fresh)}({symbols.source(x)})" if is_owned else symbols.source(x)

    def _write(self, statement: str) -> None:
        script = self._operations.script
        if self._is_written:
            self._is_scattered = True
            script.do(statement)
        else:
            self._lines.append(script.line(statement))

    def _assign(self, source: str) -> None:
        self._write(f"{self._name} = {source}")

    def _write_out(self) -> None:
        """Makes a step of the collected lines. `finish` may still change them."""
        self._is_written = True
        self._operations.script.add(self._lines, [self._name])

    # What the rules ask of a Norm.

    @property
    def input(self) -> Variable:
        """Only its metadata is read."""
        return self._operations.script.assign(f"run.owner({self._name}, 'shape')", is_tensor=True)

    def changes(self, tensor: Variable) -> bool:
        self._operations.script.do(f"if run.waiting is not None: run.operand({tensor.name})")
        return False

    def takes_slopes(self, slopes: object) -> bool:
        return type(slopes) is Variable

    def combine(self, operator: str, operand: object) -> bool:
        return self._combines and self._take(operand)

    def add(self, residual: object, owns: bool, comes_first: bool) -> bool:
        self.term = self.term._replace(comes_first=comes_first, is_owned=owns)
        return self._take(residual)

    def _take(self, operand: object) -> bool:
        if type(operand) is not Variable:
            return False
        term = self.term
        operands = [self._name, self._operand(operand, term.is_owned)]
        left, right = reversed(operands) if term.comes_first else operands
        if term.operator == "Add":
            self._assign(f"run.add({left}, {right}, {term.in_place})")
        else:
            self._assign(f"run.arithmetic({term.operator!r}, {left}, {right})")
        if self._residual is not None or term.operator != "Add":
            self._ordinary = None
        self._residual = operand, term
        return True

    def lay_out(self, other: object, comes_first: bool, in_place: bool) -> None:
        """The real Run does that, in the step that `add` or `combine` has written."""

    # The end of its wait.

    def activate(self, function: Function, rest: Sequence[object], kwargs: Kwargs) -> None:
        """`rest` are the activation's arguments after its input."""
        symbols = self._operations.symbols
        if type(function) is str:
            callee = f"run.method({self._name}, {function!r})"
        else:
            callee = f"{symbols.source(function)}, {self._name}"
        self._assign(f"run.prepare({callee}, {symbols.arguments(rest, kwargs)})()")

    def finish(self, activation: Activation | None, slope: object) -> Variable:
        script, name = self._operations.script, self._name
        end = "run.flush()" if self.is_callers else f"{name} = run.real({name})"
        if self._ordinary is None or type(slope) is not float or self._is_scattered:
            self._write(end)
        else:
            quick = self._quick_call(self._ordinary, activation, slope)
            self._lines[:] = [*quick, *indented([*self._lines, script.line(end)])]
        if not self._is_written:
            script.postponed = None
            self._write_out()
        return Variable(name, is_tensor=True)

    def _quick_call(
        self, call: _Ordinary, activation: Activation | None, slope: float
    ) -> list[Line]:
        symbols, state, name = self._operations.symbols, call.state, self._name
        residual, term = self._residual or (None, Term("Add", False, False, False))
        fusion = Fusion.of(
            activation,
            slope,
            call.ranks,
            activates_in_place=self.activates_in_place,
            has_residual=residual is not None,
            owns_input=self._owns_input,
            owns_residual=term.is_owned,
            residual_comes_first=term.comes_first,
        )
        operands = f"{self._input.name}, {symbols.source((*state,))}, {symbols.source(residual)}"
        quick = f"{symbols.constant(call.at_once)}({operands}, {symbols.constant(fusion)})"
        stack = self._lines[0].stack
        return [Line(f"{name} = {quick}", stack), Line(f"if {name} is None:", stack)]

    def leave_waiting(self, is_shared: bool) -> str:
        """The source of the Value with which derived code goes on after the replay."""
        return f"run.share({self._name})" if is_shared else self._name


def _as_ordinary(
    operations: Operations, function: Callable[..., object], layer: nn.Module | None, rest: Args
) -> _Ordinary | None:
    if function is F.group_norm:
        return None if rest[0] is None else _Ordinary(group_norm_at_once, groups_of_call(*rest))
    if isinstance(layer, SyncBatchNorm):
        return None
    if function is F.batch_norm:
        state = State(*rest)
        is_number = state.momentum is not None and is_literal(state.momentum)
        return _Ordinary(batch_norm_at_once, state) if is_number else None
    seen: Any = _SeenThroughCheck(operations, layer)
    if function is nn.GroupNorm.forward and not isinstance(layer, FusedGroups):
        groups = groups_of_call(seen.num_groups, seen.weight, seen.bias, seen.eps)
        return _Ordinary(group_norm_at_once, groups)
    if function is BatchNormBase.forward:
        ranks = _RANKS.get(getattr(getattr(seen, CHECK_RANK), "__func__", None))
        state = state_of(seen, seen.training)
        return None if ranks is None else _Ordinary(batch_norm_at_once, state, ranks)
    return None


class _SeenThroughCheck:
    """Has the attributes of a layer, so that code which reads a real layer can read it too."""

    def __init__(self, operations: Operations, layer: nn.Module | None) -> None:
        self._operations, self._layer = operations, layer

    def __getattr__(self, name: str) -> Any:
        return self._operations.attribute(self._layer, name)
