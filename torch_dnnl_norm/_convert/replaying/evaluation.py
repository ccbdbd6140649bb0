"""Steps through one derived function for a recording.

It calls the Run's helpers as the code would, and leaves Python's own operations to `Operations`.
Unlike the analysis, which guesses, it gives up on anything that it does not fully understand.
"""

import ast
import copy
import operator
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from ..deriving import RUN
from ..deriving.liveness import names_in
from ..running.run import Run
from .operations import Operations
from .symbols import Unrecordable, Variable

_IN_PLACE = {ast.Sub: operator.isub, ast.Mult: operator.imul, ast.Div: operator.itruediv}
_OPERAND = ast.Name("_", ast.Load())


class _Jump(NamedTuple):
    """A return, a break or a continue."""

    kind: type[ast.stmt]
    value: Any = None


def _template(node: ast.expr) -> str:
    """The source of `node`, with ``{}`` in place of each `_OPERAND`."""
    return ast.unparse(node).replace("_", "{}")


class Frame:
    def __init__(
        self, run: Run, operations: Operations, function: FunctionType, arguments: dict[str, Any]
    ) -> None:
        self._run, self._operations = run, operations
        self._function = function
        self._variables: MutableMapping[str, Any] = arguments
        code = function.__code__
        self._local_names = {*code.co_varnames, *code.co_cellvars}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._variables[name] = cell.cell_contents

    def result_of(self, definition: ast.FunctionDef) -> Any:
        self._operations.script.enter(self._function)
        jump = self._block(definition.body)
        self._operations.script.leave()
        return None if jump is None else jump.value

    def _block(self, body: list[ast.stmt]) -> _Jump | None:
        for statement in body:
            self._operations.count_step()
            self._operations.script.move_to(statement.lineno)
            if (jump := self._statement(statement)) is not None:
                return jump
        return None

    def _statement(self, node: ast.stmt) -> _Jump | None:
        operations = self._operations
        match node:
            case ast.Return(value):
                return _Jump(ast.Return, value and self._value(value))
            case ast.Break() | ast.Continue():
                return _Jump(type(node))
            case ast.If(test, body, orelse):
                return self._block(body if operations.truth(self._value(test)) else orelse)
            case ast.For(target, iterable, body, orelse):
                return self._loop(target, operations.items(self._value(iterable)), body, orelse)
            case ast.Expr(value):
                self._value(value)
            case ast.Assign([target], value):
                self._assign(target, self._value(value))
            case ast.AugAssign(ast.Name(name), kind, value):
                in_place = _IN_PLACE.get(type(kind))
                left, right = self._variable(name), self._value(value)
                if in_place is None or type(left) is list:
                    raise Unrecordable("it changes a list, or uses an unusual operator")
                self._variables[name] = operations.apply(in_place, left, right)
            case ast.Assert(test) if operations.truth(self._value(test)):
                pass
            case ast.Pass():
                pass
            case _:
                raise Unrecordable(f"it has a statement of the kind {type(node).__name__}")
        return None

    def _loop(
        self, target: ast.expr, items: Iterable[Any], body: list[ast.stmt], orelse: list[ast.stmt]
    ) -> _Jump | None:
        for item in items:
            self._assign(target, item)
            jump = self._block(body)
            if jump is not None and jump.kind is not ast.Continue:
                return None if jump.kind is ast.Break else jump
        return self._block(orelse)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name) and target.id in self._local_names:
            self._variables[target.id] = value
            return
        if not isinstance(target, ast.Tuple | ast.List):
            raise Unrecordable("it stores something")
        if type(value) is Variable:
            parts = self._operations.script.unpack(value.name, len(target.elts))
        elif len(parts := list(self._operations.items(value))) != len(target.elts):
            raise Unrecordable("it unpacks the wrong number of values")
        for name, part in zip(target.elts, parts, strict=True):
            self._assign(name, part)

    def _variable(self, name: str) -> Any:
        if name in self._variables:
            return self._variables[name]
        if name in self._local_names:
            raise Unrecordable(f"{name} has no value yet")
        return self._operations.check.global_name(self._function.__globals__, name)

    def _value(self, node: ast.expr) -> Any:
        operations = self._operations
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._variable(name)
            case ast.Attribute(ast.Name(owner), name) if owner == RUN:
                return getattr(self._run, name)
            case ast.Attribute(owner, name):
                return self._run.executor.attribute(self._value(owner), name)
            case ast.Call(ast.Call(ast.Attribute(ast.Name(owner))) as prepare) if owner == RUN:
                return self._value(prepare)()
            case ast.Call():
                return self._call(node)
            case ast.ListComp(element, [loop]):
                return list(self._comprehension(element, loop))
            case ast.GeneratorExp(element, [loop]):
                return self._comprehension(element, loop)
            case ast.IfExp(test, body, orelse):
                return self._value(body if operations.truth(self._value(test)) else orelse)
            case ast.BoolOp(kind, [*tested, last]):
                for value in map(self._value, tested):
                    if operations.truth(value) == isinstance(kind, ast.Or):
                        return value
                return self._value(last)
            case ast.UnaryOp(ast.Not(), operand):
                return not operations.truth(self._value(operand))
            case ast.Compare(left, [ast.Is() | ast.IsNot() as kind], [right]):
                is_same = operations.is_same(self._value(left), self._value(right))
                return is_same == isinstance(kind, ast.Is)
            case ast.Compare(left, [kind], [right]):
                return self._compute(ast.Compare(_OPERAND, [kind], [_OPERAND]), left, right)
            case ast.BinOp(left, kind, right):
                return self._compute(ast.BinOp(_OPERAND, kind, _OPERAND), left, right)
            case ast.UnaryOp(kind, operand):
                return self._compute(ast.UnaryOp(kind, _OPERAND), operand)
            case ast.Subscript(container, index):
                return operations.item(self._value(container), self._value(index))
            case ast.Slice(lower, upper, step):
                return slice(*(each and self._value(each) for each in (lower, upper, step)))
            case ast.Tuple(items):
                return tuple(self._values(items))
            case ast.List(items):
                return self._values(items)
            case ast.JoinedStr(parts):
                return operations.compute("''.join({})", self._values(parts))
            case ast.FormattedValue(value, -1, None):
                return operations.compute("format({})", self._value(value))
        raise Unrecordable(f"it has an expression of the kind {type(node).__name__}")

    def _compute(self, shape: ast.expr, *operands: ast.expr) -> Any:
        return self._operations.compute(_template(shape), *self._values(operands))

    def _values(self, nodes: Sequence[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self._operations.items(self._value(node.value))
            else:
                values.append(self._value(node))
        return values

    def _call(self, node: ast.Call) -> Any:
        callee, args = self._value(node.func), self._values(node.args)
        kwargs = self._keywords(node.keywords)
        self._operations.script.move_to(node.lineno)
        match node.func:
            case ast.Attribute(ast.Name(owner)) if owner == RUN:
                return callee(*args, **kwargs)
        return self._run.executor.call(callee, args, kwargs)  # Derived code left it as written.

    def _comprehension(self, element: ast.expr, loop: ast.comprehension) -> Iterator[Any]:
        """Like a generator expression, it evaluates only its iterable at once."""
        items = self._operations.items(self._value(loop.iter))
        inner = copy.copy(self)
        inner._variables = ChainMap({}, self._variables)
        inner._local_names = self._local_names | names_in(loop.target)

        def elements() -> Iterator[Any]:
            for item in items:
                inner._operations.count_step()
                inner._assign(loop.target, item)
                if all(inner._operations.truth(inner._value(test)) for test in loop.ifs):
                    yield inner._value(element)

        return elements()

    def _keywords(self, keywords: list[ast.keyword]) -> dict[str, Any]:
        kwargs: dict[str, Any] = {}
        for keyword in keywords:
            value = self._value(keyword.value)
            more = value if keyword.arg is None else {keyword.arg: value}
            if type(more) is not dict or more.keys() & kwargs.keys():
                raise Unrecordable("its keyword arguments are unknown, or clash")
            kwargs |= more
        return kwargs
