"""Rewrites expressions to go through the helpers of `running.Run`.

Each method of `Expressions` promises more about its result than the one before:

- `lazy` may give a Value, which stands for a tensor and may be a norm that has yet to run.
- `real` gives the program's own object.
- `operand` also makes sure that reading that object cannot tell whether a norm still waits.
- `final` leaves no norm waiting.
- `as_written` computes any waiting norm first, and then runs the original expression.
"""

import ast
import copy
from collections.abc import Collection
from typing import Any, TypeVar

from ..._core.stock_operators.calls import METADATA

RUN = "_dnnl_norm_run"

_Node = TypeVar("_Node", bound=ast.AST)


def helper(name: str, *args: ast.expr, keywords: Collection[ast.keyword] = ()) -> ast.Call:
    method = ast.Attribute(ast.Name(RUN, ast.Load()), name, ast.Load())
    return ast.Call(method, list(args), list(keywords))


def changed(node: _Node, **fields: Any) -> _Node:
    """A copy, since parsed files are shared."""
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def _has_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def _waiting() -> ast.expr:
    return ast.Attribute(ast.Name(RUN, ast.Load()), "waiting", ast.Load())


def _gives_bool(node: ast.expr) -> bool:
    match node:
        case ast.Compare(_, [ast.Is() | ast.IsNot()]) | ast.UnaryOp(ast.Not()):
            return True
    return False


def _is_super(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"


class Expressions:
    """Rewrites the expressions of one function.

    Args:
        holders: The variables that may hold a Value.
        last_reads: The reads that hand a Value over, rather than share it.
        local_functions: The derived form of each function that is defined in this one.
    """

    def __init__(
        self,
        holders: Collection[str],
        last_reads: Collection[ast.Name],
        local_functions: dict[str, str],
        first_parameter: str,
        class_name: str | None,
    ) -> None:
        self.holders, self.last_reads, self.local_functions = holders, last_reads, local_functions
        self.first_parameter, self.class_name = first_parameter, class_name

    def lazy(self, node: ast.expr) -> ast.expr:
        new: ast.expr
        match node:
            case ast.Name(name) if name in self.holders:
                new = node if node in self.last_reads else helper("share", node)
            case ast.Call(ast.Name(name)) if name in self.local_functions:
                args, keywords = self.arguments(node)
                keywords.append(ast.keyword(RUN, ast.Name(RUN, ast.Load())))
                new = ast.Call(ast.Name(self.local_functions[name], ast.Load()), args, keywords)
            case ast.Call() if not _is_super(node):
                # The program makes the call itself, so that the callee sees no frame of ours.
                new = ast.Call(ast.copy_location(self.call_through("prepare", node), node), [], [])
            case ast.BinOp(left, ast.Add(), right):
                new = helper("add", self.lazy(left), self.lazy(right))
            case ast.BinOp(left, ast.Sub() | ast.Mult() | ast.Div() as operator, right):
                kind = ast.Constant(type(operator).__name__)
                new = helper("arithmetic", kind, self.lazy(left), self.lazy(right))
            case ast.IfExp(test, body, orelse):
                new = ast.IfExp(self.test(test), self.lazy(body), self.lazy(orelse))
            case _:
                new = self._never_lazy(node)
        return ast.copy_location(new, node)

    def real(self, node: ast.expr) -> ast.expr:
        may_be_lazy = isinstance(node, ast.Call | ast.BinOp | ast.IfExp) or self.is_holder(node)
        return self._checked("real", node) if may_be_lazy else self.lazy(node)

    def operand(self, node: ast.expr) -> ast.expr:
        return self._checked("operand", node)

    def final(self, node: ast.expr) -> ast.expr:
        return ast.copy_location(helper("final", self.lazy(node)), node)

    def as_written(self, node: ast.expr) -> ast.expr:
        new = ast.BoolOp(ast.Or(), [helper("flush"), self.unwrapped(node)])
        return ast.copy_location(new, node)

    def test(self, node: ast.expr) -> ast.expr:
        """For an expression whose truth is asked."""
        if isinstance(node, ast.BoolOp):
            return changed(node, values=list(map(self.test, node.values)))
        return self.lazy(node) if _gives_bool(node) else self._checked("container", node)

    def iterable(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Call):
            return ast.copy_location(self.call_through("iterable_from", node), node)
        return self._checked("iterable", node)

    def is_holder(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self.holders

    def unwrapped(self, node: _Node) -> Any:
        """`node` as it is, for where no norm waits, except that it never sees a Value."""
        match node:
            case ast.Name(ctx=ast.Load()) if self.is_holder(node):
                return ast.copy_location(helper("real", node), node)
            case ast.ListComp(element, generators):
                loops = list(map(self.unwrapped, generators))
                return changed(node, elt=self.final(element), generators=loops)
            # What these capture holds no Value. The rest of them runs at once.
            case ast.Lambda():
                return changed(node, args=self.unwrapped(node.args))
            case ast.FunctionDef():
                decorators = list(map(self.unwrapped, node.decorator_list))
                return changed(node, args=self.unwrapped(node.args), decorator_list=decorators)
            case ast.GeneratorExp(generators=[first, *others]):
                first = changed(first, iter=self.unwrapped(first.iter))
                return changed(node, generators=[first, *others])
        return changed(node, **{name: self._field(value) for name, value in ast.iter_fields(node)})

    def _field(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._field, value))
        return self.unwrapped(value) if isinstance(value, ast.AST) else value

    def call_through(self, name: str, node: ast.Call) -> ast.Call:
        callee: ast.expr
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("super"), [] | [_, _] as given), attribute):
                implied = (ast.Name(n, ast.Load()) for n in ("__class__", self.first_parameter))
                place = map(self.real, given) if given else implied
                callee = helper("inherited", *place, self._mangled(attribute))
            case ast.Attribute(_, "forward") if self._passes_self(node):  # Base.forward(self, x)
                callee = self.real(node.func)
            case ast.Attribute(_, "apply"):  # Dynamo may not know an autograd.Function's type.
                callee = helper("other_method", self.as_written(node.func), ast.Constant("apply"))
            case ast.Attribute() as method:
                callee = helper("method", *self._owner_and_name(method))
            case other:
                callee = self.real(other)
        args, keywords = self.arguments(node)
        return helper(name, callee, *args, keywords=keywords)

    def _passes_self(self, node: ast.Call) -> bool:
        return any(getattr(first, "id", None) == self.first_parameter for first in node.args[:1])

    def arguments(self, node: ast.Call) -> tuple[list[ast.expr], list[ast.keyword]]:
        args = [self._starred(a) if isinstance(a, ast.Starred) else self.lazy(a) for a in node.args]
        keywords = [
            changed(k, value=self.lazy(k.value) if k.arg else self._checked("container", k.value))
            for k in node.keywords
        ]
        return args, keywords

    def _never_lazy(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Constant() | ast.Name():
                return node
            case ast.Attribute():
                checked = helper("owner", *self._owner_and_name(node))
                return changed(node, value=self._only_while_waiting(checked, node.value))
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant()]):
                return node
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
                return changed(node, left=self.real(left), comparators=[self.real(right)])
            case ast.Compare(left, _, others):
                return changed(
                    node, left=self.operand(left), comparators=list(map(self._later, others))
                )
            case ast.BinOp(left, operator, right):
                cause = ast.Constant(type(operator).__name__)
                left = ast.copy_location(helper("operand", self.lazy(left), cause), left)
                return changed(node, left=left, right=self._later(right))
            case ast.UnaryOp(operator, value):
                is_not = isinstance(operator, ast.Not)
                return changed(node, operand=self.test(value) if is_not else self.operand(value))
            case ast.BoolOp(_, [*tested, last]):
                return changed(node, values=[*map(self.test, tested), self.real(last)])
            case ast.Subscript(value, index):
                value = self._checked("container", value)
                return changed(node, value=value, slice=self._later(index))
            case ast.Tuple(items) | ast.List(items):
                return changed(node, elts=list(map(self._item, items)))
            case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
                return changed(node, values=list(map(self.real, values)))
            case ast.NamedExpr(_, value):
                return changed(node, value=self.real(value))
        return self.as_written(node)

    def _checked(self, check: str, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Constant):
            return node
        if check != "iterable" and isinstance(node, ast.Name):
            return ast.copy_location(self._only_while_waiting(helper(check, node), node), node)
        argument = node if isinstance(node, ast.Name) else self.lazy(node)
        return ast.copy_location(helper(check, argument), node)

    def _only_while_waiting(self, check: ast.expr, node: ast.expr) -> ast.expr:
        """Saves a call for a name that never holds a Value, such as `self`."""
        if not isinstance(node, ast.Name) or self.is_holder(node):
            return check
        return ast.IfExp(ast.Compare(_waiting(), [ast.Is()], [ast.Constant(None)]), node, check)

    def _later(self, node: ast.expr) -> ast.expr:
        """An operand after the first, which was checked only against the norm that waited then."""
        match node:
            case ast.Slice(lower, upper, step):
                bounds = (each and self._later(each) for each in (lower, upper, step))
                return ast.copy_location(ast.Slice(*bounds), node)
            case ast.Tuple(items) if any(isinstance(item, ast.Slice) for item in items):
                return changed(node, elts=list(map(self._later, items)))
            case ast.Starred(value):
                return changed(node, value=self.final(value))
        if not _has_call(node):
            return self.operand(node)
        return ast.copy_location(helper("later_operand", _waiting(), self.lazy(node)), node)

    def _item(self, node: ast.expr) -> ast.expr:
        return self._starred(node) if isinstance(node, ast.Starred) else self.real(node)

    def _starred(self, node: ast.Starred) -> ast.expr:
        return changed(node, value=self._checked("container", node.value))

    def _owner_and_name(self, node: ast.Attribute) -> tuple[ast.expr, ast.expr]:
        owner = node.value
        if node.attr in METADATA:
            owner = owner if isinstance(owner, ast.Name) else self.real(owner)
        else:
            owner = self.lazy(owner)
        return owner, self._mangled(node.attr)

    def _mangled(self, name: str) -> ast.Constant:
        stem = (self.class_name or "").lstrip("_")
        is_private = stem and name.startswith("__") and not name.endswith("__")
        return ast.Constant(f"_{stem}{name}" if is_private else name)
