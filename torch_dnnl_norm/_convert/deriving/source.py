"""Finds the syntax tree of running code, and proves that it is that code's."""

import __future__

import ast
import contextlib
import functools
import linecache
import re
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.Lambda
_UNNAMED = "<a model's source>"


class NotDerivable(Exception):
    """Says why a function must run as written."""


class Source(NamedTuple):
    definition: Definition
    class_name: str | None  # Of the class that mangles its private names.


def compile_like(code: CodeType, statements: list[ast.stmt]) -> CodeType:
    """Compiles `statements` as if they stood in `code`'s file."""
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with _quiet(code.co_filename):
        return compile(ast.Module(statements, []), code.co_filename, "exec", flags, True)


@contextlib.contextmanager
def _quiet(file: str) -> Iterator[None]:
    """Hides the compiler's warnings about `file`, which the user saw on import.

    `catch_warnings` replaces the filters of the whole process, so threads would corrupt them.
    """
    filters: Any = warnings.filters
    module = re.compile(re.escape(file.removesuffix(".py")))
    filters.insert(0, ours := ("ignore", None, Warning, module, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # Another thread has reset them.
            filters.remove(ours)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def find_source(code: CodeType, namespace: dict[str, Any]) -> Source:
    try:
        return _find_in_cache(code, namespace)
    except NotDerivable:  # The cached text may be older than a reload.
        linecache.checkcache(code.co_filename)
        return _find_in_cache(code, namespace)


def _find_in_cache(code: CodeType, namespace: dict[str, Any]) -> Source:
    text = "".join(linecache.getlines(code.co_filename, namespace))
    if not text:
        raise NotDerivable("its source is not available")
    statements = _parse(text)
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    for statement in statements:
        if not first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            continue
        found = list(_definitions(statement, code, None))
        if len(found) > 1:
            raise NotDerivable("it shares its line with another function")
        # A method call compiles differently on a name that was imported in the same unit. That is
        # the whole file for a module, and a single statement in a notebook.
        for unit in ([*imports, statement], [statement], statements):
            if found and code in nested_code(compile_like(code, unit)):
                return found[0]
    raise NotDerivable("its source differs from the code that is running")


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> list[ast.stmt]:
    try:
        with _quiet(_UNNAMED):
            return ast.parse(text, _UNNAMED).body
    except (SyntaxError, ValueError):
        return []


def _definitions(node: ast.AST, code: CodeType, class_name: str | None) -> Iterator[Source]:
    if isinstance(node, Definition) and first_line(node) == code.co_firstlineno:  # noqa: SIM102
        if getattr(node, "name", "<lambda>") == code.co_name:
            yield Source(node, class_name)
    inner_name = node.name if isinstance(node, ast.ClassDef) else class_name
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt) or (
            first_line(child) <= code.co_firstlineno <= (child.end_lineno or 0)
        ):
            yield from _definitions(child, code, inner_name)
