"""Turns a rewritten function into code, once, and binds that to the original's surroundings."""

import ast
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .rewrite import rewrite
from .source import NotDerivable, compile_like, find_source, nested_code


class Derived(NamedTuple):
    tree: ast.FunctionDef
    code: CodeType
    cells: tuple[int, ...]  # Where each of its free variables is in the original's closure.


# By id, since equal code can come from different files. Holding the code keeps its id unique.
_DERIVED: dict[int, tuple[CodeType, Derived | str]] = {}


def derive(function: FunctionType) -> Derived | str:
    """The derived form of `function`'s code, or else why it has none."""
    code = function.__code__
    if (known := _DERIVED.get(id(code))) is None:
        try:
            known = code, _compile(code, function.__globals__)
        except (NotDerivable, SyntaxError) as reason:
            known = code, str(reason)
        except RecursionError:
            known = code, "it is nested too deeply"
        _DERIVED[id(code)] = known
    return known[1]


def derived_function(function: FunctionType) -> FunctionType | None:
    """The derived code as a function. A cache of these would keep closures' contents alive."""
    derived = derive(function)
    if isinstance(derived, str):
        return None
    cells: Any = function.__closure__
    closure = tuple(cells[index] for index in derived.cells) if derived.cells else None
    bound = FunctionType(derived.code, function.__globals__, None, function.__defaults__, closure)
    bound.__kwdefaults__, bound.__qualname__ = function.__kwdefaults__, function.__qualname__
    return bound


def _compile(original: CodeType, namespace: dict[str, Any]) -> Derived:
    definition, class_name = find_source(original, namespace)
    tree = rewrite(definition, original, class_name)
    # The class mangles private names, and the function supplies the free variables.
    free = ", ".join(original.co_freevars)
    scopes: Any = ast.parse(f"class {class_name or '_'}:\n def _({free}): pass").body
    scopes[0].body[0].body = [tree]
    code = next(c for c in nested_code(compile_like(original, scopes)) if c.co_name == tree.name)
    if not set(code.co_freevars) <= set(original.co_freevars):
        raise NotDerivable("it uses super() outside a class")
    cells = tuple(map(original.co_freevars.index, code.co_freevars))
    return Derived(tree, code.replace(co_name=original.co_name), cells)
