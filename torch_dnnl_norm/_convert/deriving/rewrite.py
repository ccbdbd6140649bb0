"""Rewrites a function's statements. The result takes a `running.Run` as one more keyword."""

import ast
import contextlib
import inspect
from collections import Counter
from types import CodeType

from .expressions import RUN, Expressions, changed, helper
from .liveness import last_reads, names_in
from .source import Definition, NotDerivable, first_line, nested_code

_SEE_VARIABLES = {"locals", "vars", "dir", "eval", "exec"}
# Each starts a debugger in its caller's frame, or hands that frame out.
_SEE_FRAMES = {"f_locals", "set_trace", "breakpoint", "breakpointhook", "currentframe", "_getframe"}
SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def rewrite(definition: Definition, code: CodeType, class_name: str | None) -> ast.FunctionDef:
    """The derived function, without the defaults, decorators and annotations that `code` lacks."""
    if code.co_flags & SUSPENDS:
        raise NotDerivable("it is a generator")
    for node in ast.walk(definition):
        name = getattr(node, "id", None) or getattr(node, "attr", None)
        if name in _SEE_FRAMES or (name in _SEE_VARIABLES and isinstance(node, ast.Name)):
            raise NotDerivable(f"it uses {name}")
    if isinstance(definition, ast.Lambda):
        body: list[ast.stmt] = [ast.copy_location(ast.Return(definition.body), definition.body)]
    else:
        body = definition.body
    new = ast.parse(f"def {RUN}_derived(*, {RUN}): pass").body[0]
    assert isinstance(new, ast.FunctionDef)
    old, parameters = definition.args, new.args
    parameters.posonlyargs, parameters.args = _bare(*old.posonlyargs), _bare(*old.args)
    parameters.kwonlyargs = _bare(*old.kwonlyargs, *parameters.kwonlyargs)
    parameters.kw_defaults = [None] * len(parameters.kwonlyargs)
    parameters.vararg = old.vararg and ast.arg(old.vararg.arg)
    parameters.kwarg = old.kwarg and ast.arg(old.kwarg.arg)
    statements = _Statements(definition, body, code, class_name)
    new.body = [*statements.prologue(old), *statements.block(body)]
    return ast.fix_missing_locations(ast.copy_location(new, definition))


def _bare(*parameters: ast.arg) -> list[ast.arg]:
    return [ast.arg(parameter.arg) for parameter in parameters]


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _reassign(name: str, through: str) -> ast.stmt:
    return _assign(name, helper(through, ast.Name(name, ast.Load())))


def _flush() -> ast.stmt:
    return ast.Expr(helper("flush"))


class _Statements:
    def __init__(
        self, definition: Definition, body: list[ast.stmt], code: CodeType, class_name: str | None
    ) -> None:
        self.code, self.class_name = code, class_name
        nodes = [node for statement in body for node in ast.walk(statement)]
        scopes = [n for n in nodes if isinstance(n, Definition | ast.GeneratorExp)]
        # Code that runs at some later time must not find a Value in a variable.
        captured = names_in(*scopes).intersection(code.co_cellvars)
        # Since Python 3.12, a comprehension's variable is listed too, and may share such a name.
        outer = {
            name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names
        }
        holders = {*code.co_varnames, *code.co_cellvars} - captured - outer - {"self"}
        positional = [*definition.args.posonlyargs, *definition.args.args]
        first = positional[0].arg if positional else "self"
        self.local_functions = self._derive_local_functions(body, [*nodes, *positional])
        names = {name: f"{RUN}_{name}" for name in self.local_functions}
        self.expressions = Expressions(holders, last_reads(body), names, first, class_name)

    def _derive_local_functions(
        self, body: list[ast.stmt], nodes: list[ast.AST]
    ) -> dict[str, ast.FunctionDef]:
        """Derives the nested functions that have no decorator or default, and are never rebound."""
        bindings: Counter[str] = Counter()
        for node in nodes:
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                bindings[node.id] += 1
            elif isinstance(node, ast.FunctionDef | ast.ExceptHandler | ast.alias):
                bindings[getattr(node, "asname", None) or node.name or ""] += 1
            elif isinstance(node, ast.arg):
                bindings[node.arg] += 1
        codes = {(code.co_name, code.co_firstlineno): code for code in nested_code(self.code)}
        derived = {}
        for node in body:
            if not isinstance(node, ast.FunctionDef) or bindings[node.name] != 1:
                continue
            code = codes.get((node.name, first_line(node)))
            if code and not (node.decorator_list or node.args.defaults or node.args.kwonlyargs):
                with contextlib.suppress(NotDerivable):
                    derived[node.name] = rewrite(node, code, self.class_name)
        return derived

    def prologue(self, parameters: ast.arguments) -> list[ast.stmt]:
        named = [*parameters.posonlyargs, *parameters.args, *parameters.kwonlyargs]
        new = [_reassign(p.arg, "real") for p in named if p.arg not in self.expressions.holders]
        if parameters.vararg:
            new.append(_reassign(parameters.vararg.arg, "real_items"))
        if parameters.kwarg:
            new.append(_reassign(parameters.kwarg.arg, "real_values"))
        return new

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [ast.copy_location(new, old) for old in body for new in self._statement(old)]

    def _enclosed(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """Ends the block with a flush, so that a norm runs within its own ``with`` or ``try``."""
        return [ast.Try(self.block(body), [], [], [_flush()])] if body else []

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        e = self.expressions
        match node:
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Global() | ast.Nonlocal():
                return [node]
            case ast.Return(value):
                return [changed(node, value=value and e.lazy(value))]
            case ast.Expr(value):
                return [changed(node, value=self._for_effect(value))]
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                if isinstance(target, ast.Name):
                    new = e.lazy(value) if e.is_holder(target) else e.real(value)
                    return [_assign(target.id, new)]
                return [ast.Assign([e.unwrapped(target)], e.final(value))]
            case ast.AugAssign():
                return self._augmented(node)
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                branches = {"body": self.block(body), "orelse": self.block(orelse)}
                return [changed(node, test=e.test(test), **branches)]
            case ast.For(target, iterable, body, orelse) if _are_only_names(target):
                branches = {"body": self.block(body), "orelse": self.block(orelse)}
                return [changed(node, iter=e.iterable(iterable), **branches)]
            case ast.Assert(test, message):
                return [changed(node, test=e.test(test), msg=message and e.as_written(message))]
            case ast.With(items, body):
                items = list(map(e.unwrapped, items))
                return [_flush(), changed(node, items=items, body=self._enclosed(body))]
            case ast.Try():
                handlers = [
                    changed(h, type=h.type and e.unwrapped(h.type), body=self._enclosed(h.body))
                    for h in node.handlers
                ]
                blocks = map(self._enclosed, (node.body, node.orelse, node.finalbody))
                return [_flush(), ast.Try(next(blocks), handlers, *blocks)]
            case ast.FunctionDef(name) if name in self.local_functions:
                # Defined under its own name first, which is the one that errors show.
                alias = _assign(e.local_functions[name], ast.Name(name, ast.Load()))
                return [changed(self.local_functions[name], name=name), alias, e.unwrapped(node)]
            case ast.Delete(targets) if all(map(_are_only_names, targets)):
                return [node]
            case ast.Assign() | ast.AnnAssign() | ast.Delete() | ast.Raise() | ast.FunctionDef():
                return [_flush(), e.unwrapped(node)]
            case ast.Import() | ast.ImportFrom():
                return [_flush(), node]
        raise NotDerivable(f"it has a statement that is not understood, on line {node.lineno}")

    def _for_effect(self, node: ast.expr) -> ast.expr:
        """For a call whose result is dropped, such as ``y.relu_()``. It does not share `y`."""
        new = self.expressions.lazy(node)
        if isinstance(node, ast.Call):
            for lent in (getattr(node.func, "value", node), *node.args[:1]):
                if self.expressions.is_holder(lent):
                    new = helper("take_back", lent, helper("is_shared", lent), new)
        return new

    def _augmented(self, node: ast.AugAssign) -> list[ast.stmt]:
        e, target = self.expressions, node.target
        if not (isinstance(target, ast.Name) and e.is_holder(target)):
            return [_flush(), changed(node, target=e.unwrapped(target), value=e.final(node.value))]
        if not isinstance(node.op, ast.Add):
            return [_reassign(target.id, "real"), changed(node, value=e.final(node.value))]
        total: ast.expr = ast.Name(target.id, ast.Load())
        total = total if target in e.last_reads else helper("share", total)
        return [_assign(target.id, helper("add", total, e.lazy(node.value), ast.Constant(True)))]


def _are_only_names(target: ast.expr) -> bool:
    return not any(isinstance(node, ast.Attribute | ast.Subscript) for node in ast.walk(target))
