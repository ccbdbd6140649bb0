"""Replaces norm -> adds -> activation, and LRN, with our operators in Dynamo's graph.

GroupNorm and InstanceNorm may first have a scale and a shift for each sample. The fused operator
runs where the last add or product was, or else where the norm was. So the norm may run later than
it was written, and the activation earlier.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import Argument, Target

from .._core import activations
from .._core.checks import FLOAT_DTYPES
from . import effects, eligibility, nodes
from .effects import Accesses, may_overlap, memories
from .nodes import BatchNormArguments, GroupNormArguments, NormArguments, argument, target, tensor


@dataclass
class _Chain:
    """The nodes that one call of our operator replaces."""

    members: list[Node]
    place: Node
    addends: list[Node] = field(default_factory=list)
    activation: tuple[str | None, Argument] = (None, activations.DEFAULT_SLOPE)
    scale: Node | None = None
    shift: Node | None = None

    def through(self, node: Node, **changes: Any) -> "_Chain":
        return replace(self, members=[*self.members, node], place=node, **changes)


def fuse(graph: Graph) -> None:
    accesses = Accesses(graph)
    ours = {node for node in graph.nodes if nodes.is_ours(node)}
    for node in list(graph.nodes):
        call = eligibility.batch_norm(node)
        if call and _treats_statistics_alike(node, call, accesses, ours):
            if _replace_norm(_chain_from(node, call, accesses), call, accesses):
                ours.add(node)
        elif group_call := eligibility.group_norm(node):
            if not accesses.may_change_before_backward(node, group_call.weight):
                _replace_norm(_chain_from(node, group_call, accesses), group_call, accesses)
        elif lrn_call := eligibility.lrn(node):
            _replace(_Chain([node], node), accesses, nodes.LRN.default, *lrn_call)


def _treats_statistics_alike(
    norm: Node, call: BatchNormArguments, accesses: Accesses, ours: set[Node]
) -> bool:
    statistics = call.running_mean, call.running_var
    if (
        call.training
    ):  # Stock's update advances no version. Ours may, so nobody may have saved them.
        return all(user in ours for user in accesses.users(*statistics) if user < norm)
    # Stock's backward reads them again, and ours keeps a copy.
    return not accesses.may_change_before_backward(norm, *statistics)


def _modulated(chain: _Chain) -> _Chain:
    """With a scale and then a shift for each sample, where those follow."""
    for name, operand_of in ("scale", nodes.factor), ("shift", nodes.addend):
        reader = _only_reader(chain.place)
        if reader is None or (operand := operand_of(reader, chain.place)) is None:
            continue
        if _is_for_cells(operand, chain.members[0]) and _can_wait(chain, reader, operand):
            chain = chain.through(reader, **{name: operand})
    return chain


def _is_for_cells(operand: Node, norm: Node) -> bool:
    values, ours = tensor(operand), tensor(norm)
    if values is None or ours is None or values.device != ours.device:
        return False
    shape = (*ours.shape[:2], *[1] * (ours.dim() - 2))
    return values.dtype in FLOAT_DTYPES and nodes.always_equal(values.shape, shape)


def _chain_from(norm: Node, call: NormArguments, accesses: Accesses) -> _Chain:
    chain = _Chain([norm], norm)
    # A scale's gradient needs the bias, and the partitioner would drop our copy of it.
    if not (isinstance(call, BatchNormArguments) or accesses.writers_after(norm, call.bias)):
        chain = _modulated(chain)
    reader = _only_reader(chain.place)
    while reader is not None and (addend := nodes.addend(reader, chain.place)) is not None:
        if not (_are_alike(tensor(norm), tensor(addend)) and _can_wait(chain, reader, addend)):
            break
        chain = chain.through(reader, addends=[*chain.addends, addend])
        reader = _only_reader(reader)
    if reader is None or (found := nodes.activation(reader)) is None:
        return chain
    name, slope, _ = found
    if (
        not (isinstance(slope, Node) and slope >= chain.place)
        and (_can_take_slopes(norm, reader, slope) if name == "prelu" else nodes.is_number(slope))
        and _are_alike(tensor(norm), tensor(reader))
        and (name in activations.GATED or _can_save_addends(chain, call, accesses))
    ):
        chain.members.append(reader)
        chain.activation = name, slope
    return chain


def _between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def _only_reader(node: Node) -> Node | None:
    """The one node that sees `node`'s value, if it runs in the same grad and autocast modes."""
    reader = min(node.users, default=None)
    if reader is None or not all(map(effects.is_understood, [*_between(node, reader), reader])):
        return None
    if effects.is_in_place(reader) and argument(reader, 0, "input") is node:
        # From here on, both name the same tensor.
        node.replace_all_uses_with(reader, delete_user_cb=lambda user: user is not reader)
    return reader if len(node.users) == 1 else None


def _are_alike(first: Tensor | None, second: Tensor | None) -> bool:
    return (
        (first is not None and second is not None)
        and (first.dtype, first.device) == (second.dtype, second.device)
        and nodes.always_equal(first.shape, second.shape)
    )


def _can_wait(chain: _Chain, step: Node, operand: Node) -> bool:
    """Whether `step`'s result is like the norm's, and all before it can wait until then."""
    norm = chain.members[0]
    ours, result = tensor(norm), tensor(step)
    if ours is None or result is None or not _are_alike(ours, result):
        return False
    if not nodes.always_equal(ours.stride(), result.stride()):
        return False
    operands, statistics = memories(norm.all_input_nodes), effects.written(norm)
    operands |= memories([*chain.addends, chain.scale, chain.shift])
    return not may_overlap(statistics, memories([operand])) and not any(
        may_overlap(effects.written(node), operands)
        or may_overlap(memories(node.all_input_nodes), statistics)
        for node in _between(chain.place, step)
    )


def _can_take_slopes(norm: Node, prelu: Node, slopes: Argument) -> bool:
    """Whether their dtype is one that we take, and they can be read as early as at `norm`."""
    ours, values = tensor(norm), tensor(slopes)
    if ours is None or values is None or slopes is norm:
        return False
    return values.dtype in (ours.dtype, torch.promote_types(ours.dtype, torch.float32)) and not any(
        may_overlap(effects.written(node), memories([slopes]))
        for node in (norm, *_between(norm, prelu))
    )


def _can_save_addends(chain: _Chain, call: NormArguments, accesses: Accesses) -> bool:
    """Without bits, backward needs the parameters and the residual as they were in forward."""
    if not nodes.needs_gradient(chain.members[-1]):
        return True
    residual = chain.addends[0] if len(chain.addends) == 1 else None  # A sum of them is ours.
    if accesses.writers_after(chain.place, call.weight, call.bias, chain.shift, residual):
        return False
    if residual is None or not accesses.is_seen_outside(residual):
        return True
    # A write after the graph has run is then an error already.
    return any(
        target(user) in (torch.conv2d, *nodes.OUR_BATCH_NORM)
        and argument(user, 0, "input") is residual
        and nodes.needs_gradient(user)
        for user in residual.users
    )


def _replace_norm(chain: _Chain, call: NormArguments, accesses: Accesses) -> bool:
    name, slope = chain.activation
    residual = next(iter(chain.addends), None)
    for other in chain.addends[1:]:
        total = tensor(residual) + tensor(other)  # type: ignore[operator]
        residual = nodes.insert(chain.place, total, operator.add, residual, other)
    epilogue = (0.0, residual, slope) if name == "prelu" else (slope, residual, None)
    rest = *call[1:], name, *epilogue
    if isinstance(call, BatchNormArguments):
        return _replace(chain, accesses, nodes.BATCH_NORM.default, call.input, *rest)
    ours = nodes.GROUP_NORM if isinstance(call, GroupNormArguments) else nodes.INSTANCE_NORM
    return _replace(chain, accesses, ours.default, call.input, *rest, chain.scale, chain.shift)


def _replace(
    chain: _Chain, accesses: Accesses, operator: Target, input: Argument, *rest: Argument
) -> bool:
    """Our result is like its input, and a later view() may rely on stock's strides."""
    source, result = tensor(input), tensor(chain.members[-1])
    assert isinstance(input, Node) and source is not None and result is not None
    layout = nodes.layout_of(result)
    if layout is None and not nodes.always_equal(source.stride(), result.stride()):
        return False
    needs_copy = layout != nodes.layout_of(source)
    if needs_copy and accesses.may_change_before_backward(chain.members[0], input):
        return False
    if source.dtype != result.dtype:  # Autocast widens stock's LRN, and on CUDA its GroupNorm.
        input = nodes.insert(chain.place, source.to(result.dtype), "to", input, result.dtype)
    if layout is not None and needs_copy:
        input = nodes.insert_copy(chain.place, input, result, layout)
    replacement = nodes.insert(chain.place, result, operator, input, *rest)
    for node in reversed(chain.members):
        node.replace_all_uses_with(replacement)
        node.graph.erase_node(node)
    return True
