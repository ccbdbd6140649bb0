"""Tells in a few steps that nobody has hooked or patched a module, as is nearly always so.

It only confirms what the rules would find step by step, which on a small input would cost more than
fusing saves. What it can look up once, it has.
"""

from typing import Any, NamedTuple

from torch import nn

from ..._core import torch_private
from ..._core.library import load_short_cut
from ..._core.torch_private import CALL, COMPILED_CALL, CONVOLVE
from ..._overlay import Method
from .callees import KNOWN, Callee, Derivation, describe, reliances
from .purity import place_of_method

_is_as_expected = load_short_cut("is_as_expected")


class Expectation(NamedTuple):
    """csrc/python/modules.cpp reads these by their places."""

    of_class: tuple[tuple[str, Any], ...]
    absent: tuple[str, ...]  # From the module's `__dict__`.
    empty: tuple[str, ...] = torch_private.HOOKS  # In the module's `__dict__`.
    global_hooks: tuple[Any, ...] = torch_private.GLOBAL_HOOKS
    functions: tuple[tuple[dict[str, Any], str, Any], ...] = ()


_OF_MODULES = Expectation(
    tuple((name, getattr(nn.Module, name)) for name in ("__call__", CALL, "__getattribute__")),
    (CALL, COMPILED_CALL),
)


def _of_layer(cls: type[nn.Module]) -> Expectation:
    relied_on = reliances(cls.forward)
    methods = [(name, stock) for space, name, stock in relied_on if type(space) is not dict]
    return Expectation(
        (*_OF_MODULES.of_class, ("forward", cls.forward), *methods),
        (*_OF_MODULES.absent, "forward", CONVOLVE),
        functions=tuple(each for each in relied_on if type(each[0]) is dict),
    )


_STOCK_LAYERS = {
    cls: (_of_layer(cls), (cls.forward, KNOWN[cls.forward]))
    for cls in vars(nn).values()
    if isinstance(cls, type) and issubclass(cls, nn.Module) and cls.forward in KNOWN
}


def untouched_forward(module: Any) -> tuple[Any, Callee] | None:
    """What a stock layer or a converted block would run, and what is known of that."""
    if (layer := _STOCK_LAYERS.get(cls := type(module))) is not None:
        return layer[1] if _is_as_expected(module, layer[0]) else None
    own = module.__dict__
    entry = own.get("forward")
    if type(entry) is not Method or entry.owner is not getattr(own, "owner", None):
        return None
    if entry.name != "forward" or not getattr(own.get(Derivation.key), "entries", None):
        return None
    if not _is_as_expected(module, _OF_MODULES) or place_of_method(cls, "forward") is None:
        return None
    known = describe(cls.forward)
    return (cls.forward, known) if known.may_derive else None
