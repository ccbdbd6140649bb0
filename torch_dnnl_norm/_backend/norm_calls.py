"""Finds the norms in Dynamo's graph, and says which stock ones our operators can replace."""

from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import Argument

from .._core import devices, torch_private
from .._core.checks import FLOAT_DTYPES
from .._kinds import NORM_KINDS, PARAMETERS, STATISTICS, NormKind
from . import nodes
from .nodes import target, tensor

# By the target of a node.
_STOCK: dict[object, NormKind] = {kind.function: kind for kind in NORM_KINDS}
_STOCK |= {kind.builtin: kind for kind in NORM_KINDS if kind.builtin is not None}
_OURS: dict[object, NormKind] = {kind.operator: kind for kind in NORM_KINDS}
_OURS |= {kind.operator.overloadpacket: kind for kind in NORM_KINDS}


class NormCall(NamedTuple):
    """A call of a norm, however it was spelled."""

    kind: NormKind
    arguments: dict[str, Argument]  # All those of the kind's function, in its order.

    @property
    def input(self) -> Argument:
        return self.arguments["input"]

    @property
    def weight(self) -> Argument:
        return self.arguments.get("weight")

    @property
    def parameters(self) -> list[Argument]:
        return [self.arguments.get(name) for name in PARAMETERS]

    @property
    def statistics(self) -> list[Argument]:
        return [self.arguments.get(name) for name in STATISTICS]

    @property
    def may_update(self) -> bool:
        """Whether it may write to its statistics."""
        flag = self.kind.updates_if
        return flag is not None and self.arguments[flag] is not False


def is_ours(node: Node) -> bool:
    return target(node) in _OURS


def stock_kind(node: Node) -> NormKind | None:
    return _STOCK.get(target(node))


def norm_call(node: Node) -> NormCall | None:
    """For stock's norms and for ours."""
    if (kind := stock_kind(node) or _OURS.get(target(node))) is None:
        return None
    names = list(kind.defaults)
    if node.target is kind.builtin:
        names = torch_private.argument_names(
            getattr(torch.ops.aten, kind.function.__name__).default
        )
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    arguments = {name: given.get(name, default) for name, default in kind.defaults.items()}
    return NormCall(kind, arguments)  # type: ignore[arg-type]


def replaceable(node: Node) -> NormCall | None:
    """The call, if `node` is a stock norm that our operator accepts, and computes alike."""
    if stock_kind(node) is None or (call := norm_call(node)) is None:
        return None
    input, output = tensor(call.input), tensor(node)
    if input is None or output is None or input.dtype not in FLOAT_DTYPES:
        return None
    if input.numel() == 0 or not devices.serves(input.device):  # Stock may return an empty input.
        return None
    settings = {name: value for name, value in call.arguments.items() if name != "input"}
    if not all(_is_known(call.kind, name, value) for name, value in settings.items()):
        return None
    # Autocast may have stock compute in a wider dtype than the input's.
    accepted = call.kind.accepts(input.to(output.dtype), *map(nodes.example, settings.values()))
    return call if accepted else None


def _is_known(kind: NormKind, name: str, value: Argument) -> bool:
    """Whether an argument is a plain tensor, or has a value that is fixed before the graph runs."""
    if name in (*STATISTICS, *PARAMETERS):
        return value is None or tensor(value) is not None
    if name == kind.updates_if:
        return isinstance(value, bool)
    return all(map(nodes.is_number, value if isinstance(value, tuple | list) else [value]))
