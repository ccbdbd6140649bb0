"""Finds the reads after which a variable is never read again."""

import ast
from collections import Counter
from typing import NamedTuple

Names = frozenset[str]

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Context managers that let every exception through.
_NEVER_SUPPRESS = {
    *("no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast"),
    *("record_function", "nullcontext", "flags"),
}


class _Exits(NamedTuple):
    """What is read later, for each way to leave a statement early."""

    on_break: Names = Names()
    on_continue: Names = Names()
    on_error: Names = Names()


def last_reads(body: list[ast.stmt]) -> set[ast.Name]:
    """Each is also the only read of its variable that its statement makes."""
    analysis = _Analysis()
    analysis.block(body, Names(), _Exits())
    return analysis.last


def names_in(*nodes: ast.AST) -> Names:
    return Names(n.id for node in nodes for n in ast.walk(node) if isinstance(n, ast.Name))


def _count_reads(node: ast.AST) -> Counter[str]:
    """The most times that one evaluation of `node` can read each name, where 2 means many."""
    if isinstance(node, ast.Name):
        return Counter([node.id] * isinstance(node.ctx, ast.Load))
    if isinstance(node, COMPREHENSIONS):
        return Counter(dict.fromkeys(names_in(node), 2))
    if isinstance(node, ast.IfExp):
        return _count_reads(node.test) + (_count_reads(node.body) | _count_reads(node.orelse))
    return sum(map(_count_reads, ast.iter_child_nodes(node)), Counter())


def _may_suppress(item: ast.withitem) -> bool:
    maker = getattr(item.context_expr, "func", None)
    return getattr(maker, "attr", getattr(maker, "id", None)) not in _NEVER_SUPPRESS


class _Analysis:
    """Walks backward. Each method takes the names that are read later, and adds its own."""

    def __init__(self) -> None:
        self.last: set[ast.Name] = set()

    def block(self, body: list[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(body):
            live = self._statement(statement, live, exits) | exits.on_error
        return live

    def _statement(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        match node:
            case ast.Break():
                return exits.on_break
            case ast.Continue():
                return exits.on_continue
            case ast.If(test, body, orelse):
                branches = self.block(body, live, exits) | self.block(orelse, live, exits)
                return branches | names_in(test)
            case ast.For() | ast.While():
                return self._loop(node, live, exits)
            case ast.With(items, body):
                if any(map(_may_suppress, items)):
                    exits = exits._replace(on_error=exits.on_error | live)
                return self.block(body, live, exits) | names_in(*items)
            case ast.Try(body, handlers, orelse, finalbody):
                # An error can lead from anywhere in it to a handler, and on from there.
                later = names_in(*handlers, *finalbody).union(live, *exits)
                exits = exits._replace(on_error=later)
                for handler in handlers:
                    self.block(handler.body, later, exits)
                self.block(finalbody, later, exits)
                return self.block([*body, *orelse], later, exits)
            case ast.Return():
                return self._simple(node, Names(), exits)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), value=ast.expr()):
                return self._simple(node, live - {name}, exits)
            case ast.AugAssign(ast.Name(name) as target, value=value):
                after = self._simple(node, live | {name}, exits)
                self._mark(target, name not in names_in(value) | exits.on_error)
                return after
            case ast.Assign() | ast.Expr():
                return self._simple(node, live, exits)
        return live | names_in(node)

    def _loop(self, node: ast.For | ast.While, live: Names, exits: _Exits) -> Names:
        header = names_in(node.test) if isinstance(node, ast.While) else names_in(node.target)
        at_start, before = self.block(node.orelse, live, exits) | header, None
        while at_start != before:
            before = at_start
            at_start |= self.block(node.body, at_start, _Exits(live, at_start, exits.on_error))
        return at_start | names_in(node.iter) if isinstance(node, ast.For) else at_start

    def _simple(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        reads = _count_reads(node)
        for name in ast.walk(node):
            if isinstance(name, ast.Name):
                is_dead = name.id not in live and name.id not in exits.on_error
                self._mark(name, is_dead and reads[name.id] == 1)
        return live.union(reads)

    def _mark(self, name: ast.Name, is_last: bool) -> None:
        (self.last.add if is_last else self.last.discard)(name)  # A loop's final pass decides.
