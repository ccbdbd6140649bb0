"""Tells in a few steps that nobody has hooked or patched a module, as is nearly always so.

The rules would find the same step by step, but more slowly. Here everything that is expected of a
class is looked up once, and one call of C++ compares a module with that.
"""

from typing import Any, NamedTuple

from torch import nn

from ..._core import torch_private
from ..._core.library import load_short_cut
from ..._core.torch_private import CALL, COMPILED_CALL, CONVOLVE
from ..._overlay import Method
from .callees import KNOWN, Callee, Reliance, describe, reliances
from .derivation import Derivation
from .purity import place_of_method

is_as_expected = load_short_cut("is_as_expected")


class Expectation(NamedTuple):
    """What `is_as_expected` tests of a module. csrc/python/modules.cpp reads these in order."""

    of_class: tuple[tuple[str, object], ...]  # Attributes of its class, by name.
    absent: tuple[str, ...]  # From the module's `__dict__`.
    empty: tuple[str, ...] = torch_private.HOOKS  # In the module's `__dict__`.
    global_hooks: tuple[object, ...] = torch_private.GLOBAL_HOOKS
    functions: tuple[Reliance, ...] = ()  # Each namespace must be a plain dictionary.


STOCK_CALL = Expectation(
    tuple((name, getattr(nn.Module, name)) for name in ("__call__", CALL, "__getattribute__")),
    (CALL, COMPILED_CALL),
)


def _of_layer(cls: type[nn.Module]) -> Expectation:
    relied_on = reliances(cls.forward)
    methods = [(name, stock) for space, name, stock in relied_on if type(space) is not dict]
    return Expectation(
        (*STOCK_CALL.of_class, ("forward", cls.forward), *methods),
        (*STOCK_CALL.absent, "forward", CONVOLVE),
        functions=tuple(each for each in relied_on if type(each.namespace) is dict),
    )


_STOCK_LAYERS = {
    cls: (_of_layer(cls), (cls.forward, KNOWN[cls.forward]))
    for cls in vars(nn).values()
    if isinstance(cls, type) and issubclass(cls, nn.Module) and cls.forward in KNOWN
}


def untouched_forward(module: nn.Module) -> tuple[Any, Callee] | None:
    """What a stock layer or a converted block would run, and what is known of that."""
    if (layer := _STOCK_LAYERS.get(cls := type(module))) is not None:
        return layer[1] if is_as_expected(module, layer[0]) else None
    own = module.__dict__
    entry = own.get("forward")
    if type(entry) is not Method or entry.owner is not getattr(own, "owner", None):
        return None
    derivation = own.get(Derivation.key)
    if (
        entry.name != "forward"
        or derivation is None
        or derivation.recompute
        or not derivation.entries
    ):
        return None
    if not is_as_expected(module, STOCK_CALL) or place_of_method(cls, "forward") is None:
        return None
    known = describe(cls.forward)
    return (cls.forward, known) if known.may_derive else None
