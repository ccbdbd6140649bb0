"""What we know about one stock class, and the check that its library still agrees."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import nn

from .site import Runner, Site

_UNIMPORTANT = ("annotation", "returns", "decorator_list", "type_comment", "type_params", "kind")


@dataclass(frozen=True, eq=False)
class Adapter:
    """How to convert the modules of exactly one class."""

    # Replacements by name, each called as (module, input). One that returns NotImplemented, before
    # it has had any effect, leaves the call to the stock method.
    methods: Mapping[str, Callable[[Any, Any], Any]]
    # The fingerprints of the stock methods that were restated. Without one, the method must be
    # torch.nn's own.
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    # The sites that `methods` run.
    sites: Callable[[Any], Iterable[Site]] | None = None
    # For a plain BatchNorm layer: how a site runs it.
    runner: Runner | None = None
    is_norm: bool = False
    # A class that has `methods`, to derive from in place of the stock one.
    base: type | None = None

    def applies_to(self, module: nn.Module) -> bool:
        return self.is_norm or any(True for _ in self.sites_of(module))

    def sites_of(self, module: nn.Module) -> Iterable[Site]:
        try:
            return list(self.sites(module)) if self.sites else ()
        except AttributeError:  # Surgery removed a part of the block.
            return ()

    def mismatch(self, stock: type) -> str | None:
        """Why `stock` is not the class that this adapter was written for."""
        for name in self.methods:
            method = getattr(stock, name, None)
            code = getattr(method, "__code__", None)
            if code is None:
                known = False
            elif name not in self.fingerprints:
                known = method.__globals__["__name__"].startswith("torch.nn.")  # type: ignore[union-attr]
            elif (found := fingerprint(code)) is None:
                return f"the source of {stock.__name__}.{name} is not available to check"
            else:
                known = found == self.fingerprints[name]
            if not known:
                return f"{stock.__name__}.{name} has changed since its adapter was written"
        return None


@functools.cache
def fingerprint(code: CodeType) -> str | None:
    """A hash of a function that ignores comments, annotations and the names of its variables."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return None
    variables = {name: f"${index}" for index, name in enumerate(code.co_varnames)}
    return hashlib.sha256(" ".join(_words(tree, variables)).encode()).hexdigest()[:12]


def _words(node: Any, variables: Mapping[str, str]) -> Iterator[str]:
    # ast.dump and ast.unparse both differ between releases of Python.
    if isinstance(node, list):
        for item in node:
            yield from _words(item, variables)
        yield ";"
    elif isinstance(node, ast.Name | ast.arg):
        name = node.id if isinstance(node, ast.Name) else node.arg
        yield variables.get(name, name)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        yield type(node).__name__
        for name, child in ast.iter_fields(node):
            if name not in _UNIMPORTANT:
                yield from _words(child, variables)
