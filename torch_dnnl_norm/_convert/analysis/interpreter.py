"""Steps through a derived function's tree, with UNKNOWN for whatever only running it could tell.

It calls nothing but the run's helpers, and operators on plain Python values.
"""

import ast
import builtins
import contextlib
import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any, Protocol

from torch import nn

from ..deriving import RUN
from ..running.purity import SCALARS, is_plain_container

UNKNOWN: Any = type("Unknown", (), {})()
_LONGEST_LOOP = 10_000
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.In: lambda a, b: a in b},
    **{ast.NotIn: lambda a, b: a not in b},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    ast.USub: operator.neg,
}


class Analysis(Protocol):
    run: Any

    def step(self) -> None: ...
    def attribute(self, owner: Any, name: str) -> Any: ...
    def lose_track(self) -> None: ...
    def after_call(self) -> None: ...
    def perhaps(self) -> contextlib.AbstractContextManager[None]: ...


class _Jump(Exception):
    def __init__(self, kind: type[ast.stmt], value: Any = UNKNOWN) -> None:
        self.kind, self.value = kind, value


def is_plain_data(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(is_plain_data, value))
    return type(value) in SCALARS


def try_calling(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception:  # The program would raise, or the analysis has lost its way.
        return UNKNOWN


def _truth(value: Any) -> bool | None:
    return bool(value) if type(value) in SCALARS or is_plain_container(type(value)) else None


def _are_modules(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, nn.Module) for value in values)


def _always_raises(body: list[ast.stmt]) -> bool:
    return bool(body) and isinstance(body[-1], ast.Raise)


class Frame:
    def __init__(
        self, analysis: Analysis, variables: dict[str, Any], namespace: dict[str, Any]
    ) -> None:
        self.analysis, self.namespace = analysis, namespace
        self.variables = variables | {RUN: analysis.run}
        self.until_return = contextlib.ExitStack()
        self.may_have_left = False

    @classmethod
    def of(
        cls, analysis: Analysis, function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> "Frame":
        """Arguments that are missing, and have no default, are unknown."""
        code = function.__code__
        variables = dict.fromkeys(code.co_varnames + code.co_cellvars, UNKNOWN)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            variables[name] = try_calling(getattr, cell, "cell_contents")
        with contextlib.suppress(TypeError):
            bound = inspect.signature(function, follow_wrapped=False).bind_partial(*args, **kwargs)
            bound.apply_defaults()
            variables |= bound.arguments
        return cls(analysis, variables, function.__globals__)

    def call(self, tree: ast.FunctionDef) -> Any:
        result = None
        with self.until_return:
            try:
                self._block(tree.body)
            except _Jump as jump:
                result = jump.value
            if self.may_have_left:
                self.analysis.lose_track()
        return UNKNOWN if self.may_have_left else result

    def _block(self, body: list[ast.stmt]) -> None:
        for statement in body:
            self.analysis.step()
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Return(value):
                raise _Jump(ast.Return, value and self._value(value))
            case ast.Raise() | ast.Break() | ast.Continue():
                raise _Jump(type(node))
            case ast.Expr(value):
                self._value(value)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AugAssign(target, _, value):
                self._value(value)
                self._assign(target, UNKNOWN)
            case ast.If(test, body, orelse):
                taken = _truth(self._value(test))
                if taken is None and (_always_raises(body) or _always_raises(orelse)):
                    taken = _always_raises(orelse)
                if taken is None:
                    self._either(lambda: self._block(body), lambda: self._block(orelse))
                else:
                    self._block(body if taken else orelse)
            case ast.For(target, iterable, body, orelse):
                if self._loop(target, self._value(iterable), lambda: self._block(body)):
                    self._block(orelse)
            case ast.While(_, body):
                self._loop(ast.Tuple([]), UNKNOWN, lambda: self._block(body))
            case ast.With(items, body):
                for item in items:
                    self._assign(item.optional_vars, UNKNOWN)
                self._block(body)
            case ast.Try(body, handlers, orelse, finalbody):
                try:
                    self._block([*body, *orelse])
                except _Jump as jump:
                    if jump.kind is not ast.Raise or not handlers:
                        raise
                    self._either(*(partial(self._block, handler.body) for handler in handlers))
                finally:
                    self._block(finalbody)
            case ast.FunctionDef(name, parameters):
                is_derived = any(parameter.arg == RUN for parameter in parameters.kwonlyargs)
                self.variables[name] = node if is_derived else UNKNOWN

    def _assign(self, target: ast.expr | None, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            fits = type(value) in (tuple, list) and len(value) == len(target.elts)
            for index, part in enumerate(target.elts):
                self._assign(part, value[index] if fits else UNKNOWN)
        elif isinstance(target, ast.Starred):
            self._assign(target.value, UNKNOWN)

    def _loop(self, target: ast.expr, items: Any, body: Callable[[], object]) -> bool:
        """Returns whether it ended without a break."""

        def once(item: Any) -> bool:
            self.analysis.step()
            self._assign(target, item)
            try:
                body()
            except _Jump as jump:
                if jump.kind not in (ast.Break, ast.Continue):
                    raise
                return jump.kind is ast.Continue
            return True

        known = try_calling(len, items) if is_plain_container(type(items)) else UNKNOWN
        if known is not UNKNOWN and known <= _LONGEST_LOOP:
            return all(map(once, list(items)))
        self._either(lambda: once(UNKNOWN), lambda: None)
        return True

    def _either(self, *branches: Callable[[], object]) -> None:
        """Takes each branch, and keeps what they agree on."""
        before, ends = self.variables, []
        self.analysis.lose_track()
        for branch in branches:
            self.variables = dict(before)
            try:
                with self.analysis.perhaps():
                    branch()
                ends.append(self.variables)
            except _Jump:
                self.may_have_left = True
                self.until_return.enter_context(self.analysis.perhaps())
            self.analysis.lose_track()
        if not ends:
            raise _Jump(ast.Return)
        self.variables = {
            name: value if all(end.get(name) is value for end in ends) else UNKNOWN
            for end in ends
            for name, value in end.items()
        }

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                scopes = self.variables, self.namespace, vars(builtins)
                return next((scope[name] for scope in scopes if name in scope), UNKNOWN)
            case ast.Attribute(ast.Name(owner), name) if owner == RUN:
                return getattr(self.analysis.run, name)
            case ast.Attribute(owner, name):
                return self.analysis.attribute(self._value(owner), name)
            case ast.Call():
                return self._call(node)
            case ast.IfExp(test, body, orelse):
                if (taken := _truth(self._value(test))) is not None:
                    return self._value(body if taken else orelse)
                self._either(lambda: self._value(body), lambda: self._value(orelse))
            case ast.BoolOp(kind, [*tested, last]):
                return self._short_circuit(isinstance(kind, ast.Or), tested, last)
            case ast.UnaryOp(ast.Not(), operand):
                return UNKNOWN if (truth := _truth(self._value(operand))) is None else not truth
            case ast.Compare(left, [ast.Is() | ast.IsNot() as kind], [right]):
                first, second = self._value(left), self._value(right)
                if first is not UNKNOWN and second is not UNKNOWN:
                    return (first is second) == isinstance(kind, ast.Is)
            case ast.Compare(left, [kind], [right]) | ast.BinOp(left, kind, right):
                return self._operate(kind, left, right)
            case ast.UnaryOp(kind, operand):
                return self._operate(kind, operand)
            case ast.Tuple(items) | ast.List(items):
                values = self._items(items)
                # A list may be changed by code that is not followed. One of layers seldom is.
                is_fixed = isinstance(node, ast.Tuple) or _are_modules(values)
                return tuple(values) if is_fixed else UNKNOWN
            case ast.Slice(lower, upper, step):
                return slice(*(each and self._value(each) for each in (lower, upper, step)))
            case ast.Subscript(owner, index):
                container, key = self._value(owner), self._value(index)
                if is_plain_container(type(container)) and type(key) in (int, str, slice):
                    return try_calling(operator.getitem, container, key)
            case ast.NamedExpr(target, value):
                self._assign(target, result := self._value(value))
                return result
            case ast.ListComp(element, [ast.comprehension(target, iterable)]):
                outer, self.variables = self.variables, dict(self.variables)
                self._loop(target, self._value(iterable), lambda: self._value(element))
                self.variables = outer
            case ast.Dict(_, parts) | ast.Compare(_, _, parts):
                self._items(parts)
        return UNKNOWN

    def _short_circuit(self, stops_at: bool, tested: list[ast.expr], last: ast.expr) -> Any:
        for index, node in enumerate(tested):
            value = self._value(node)
            if (truth := _truth(value)) is None:
                self._short_circuit(stops_at, tested[index + 1 :], last)
                return UNKNOWN
            if truth == stops_at:
                return value
        return self._value(last)

    def _operate(self, kind: ast.AST, *operands: ast.expr) -> Any:
        values = [self._value(operand) for operand in operands]
        if type(kind) in _OPERATORS and is_plain_data(values):
            return try_calling(_OPERATORS[type(kind)], *values)
        return UNKNOWN

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            value = self._value(node.value if isinstance(node, ast.Starred) else node)
            unpacks = isinstance(node, ast.Starred) and type(value) in (tuple, list)
            values += value if unpacks else [value]
        return values

    def _call(self, node: ast.Call) -> Any:
        callee, args = self._value(node.func), self._items(node.args)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self._value(keyword.value)
            kwargs |= {keyword.arg: value} if keyword.arg else value if type(value) is dict else {}
        if isinstance(callee, ast.FunctionDef):
            names = (each.arg for each in (*callee.args.posonlyargs, *callee.args.args))
            variables = self.variables | dict(zip(names, args, strict=False)) | kwargs
            return Frame(self.analysis, variables, self.namespace).call(callee)
        if not (_is_helper(node) or (isinstance(node.func, ast.Call) and _is_helper(node.func))):
            return UNKNOWN
        result = callee(*args, **kwargs)
        self.analysis.after_call()
        return result


def _is_helper(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and getattr(call.func.value, "id", None) == RUN
