"""What a node may do besides computing its result, and which nodes share memory.

A call is "understood" if the table of stock operators has it, or it is a norm or an activation. Any
other may change the grad mode, and may write to each tensor that it is given, through any alias and
without advancing a version counter.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Graph, Node

from .._batch_norm import ops as batch_norm_ops
from .._core import activations, torch_private
from .._core.stock_operators import aten
from .._core.stock_operators.calls import FACTS, METADATA, Effect, Facts, place_of_inplace
from .._group_norm import ops as group_norm_ops
from .._norm.ops import COPY
from . import nodes, norm_calls
from .nodes import argument, target

# The storage of a fake tensor stands for the memory of the real one. A tensor that we cannot see
# into, such as a subclass, has this in its place, which may overlap any other.
_ANYWHERE = None
Memory = UntypedStorage | None
_MOVED = "dnnl_norm_moved"

_FACTS = FACTS | {getattr: Facts(Effect.READS), COPY: Facts(Effect.MAKES, any_layout=True)}
_FACTS |= {
    each.callee: Facts(Effect.WRITES if each.in_place else Effect.MAKES, any_layout=True)
    for _, each in activations.SPELLINGS
}
# A converted model asks these whether the kernels take a call. They read no data.
_QUESTIONS = batch_norm_ops.ACCEPTS, group_norm_ops.ACCEPTS


def _facts(node: Node) -> Facts | None:
    if "out" in node.kwargs:
        return None
    if norm_calls.is_ours(node):
        return Facts(Effect.MAKES, any_layout=True)
    if (kind := norm_calls.stock_kind(node)) is not None:
        return Facts(Effect.MAKES, any_layout=kind.follows_layout)
    return _FACTS.get(target(node))


def takes_any_layout(node: Node) -> bool:
    facts = _facts(node)
    return facts is not None and facts.any_layout


def possible_sources(node: Node) -> list[Node]:
    """The operands whose values `node`'s result may simply be: as a view, in place or as a copy."""
    facts = _facts(node)
    if facts is not None and facts.may_only_copy:
        return [each for each in node.all_input_nodes if memories([each])]
    return [each for each in node.all_input_nodes if memories([each]) & memories([node])]


def reads_only_metadata(node: Node) -> bool:
    """Whether `node` asks a tensor for something that depends on neither data nor strides."""
    asked = node.args[1] if target(node) is getattr else target(node)
    return asked in METADATA or asked in _QUESTIONS


def is_understood(node: Node) -> bool:
    """Whether `node` changes no mode, and writes at most to what `_written_operands` names."""
    if node.op in ("placeholder", "get_attr", "output") or reads_only_metadata(node):
        return True
    return _facts(node) is not None


def is_in_place(node: Node) -> bool:
    """Whether `node`, which is understood, overwrites its first argument."""
    if (facts := _facts(node)) is not None and facts.effect is Effect.WRITES:
        return True
    place = place_of_inplace(target(node))
    return place is not None and bool(argument(node, place, "inplace"))


def _written_operands(node: Node) -> Iterable[object]:
    if not is_understood(node):
        return node.all_input_nodes
    if (call := norm_calls.norm_call(node)) is not None:
        return call.statistics if call.may_update else []
    return [argument(node, 0, "input")] if is_in_place(node) else []


def memories(operands: Iterable[object]) -> set[Memory]:
    """The memory behind these nodes. Tensors that are aliases have the same."""
    return {m for each in operands if isinstance(each, Node) for m in _memories_of_node(each)}


def _memories_of_node(node: Node) -> Iterator[Memory]:
    result = nodes.example(node)
    for value in result if isinstance(result, tuple | list) else [result]:
        if nodes.is_plain(value) and _MOVED not in node.meta:
            yield value.untyped_storage()
        elif isinstance(value, Tensor | tuple | list | dict):
            yield _ANYWHERE


def written(node: Node) -> set[Memory]:
    """The memory that `node` may write to."""
    return memories(_written_operands(node))


def may_overlap(first: set[Memory], second: set[Memory]) -> bool:
    return bool(first and second and (_ANYWHERE in first | second or first & second))


class Accesses:
    """Which nodes of a graph are given each memory, and which of them may write to it."""

    def __init__(self, graph: Graph) -> None:
        self._users: dict[Memory, list[Node]] = defaultdict(list)
        self._writers: dict[Memory, list[Node]] = defaultdict(list)
        inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
        self._seen_outside = memories([*inputs, *graph.output_node().all_input_nodes])
        for node in graph.nodes:
            if not reads_only_metadata(node):
                for memory in memories(node.all_input_nodes):
                    self._users[memory].append(node)
            for memory in written(node):
                self._writers[memory].append(node)

    def users(self, *operands: object) -> list[Node]:
        """The nodes that are given an alias of any of `operands`."""
        return [node for memory in memories(operands) for node in self._users[memory]]

    def writers_after(self, place: Node, *operands: object) -> list[Node]:
        """The nodes after `place` that may write to any of `operands`."""
        found = memories(operands)
        found |= {_ANYWHERE} if found else set()
        return [node for memory in found for node in self._writers[memory] if node > place]

    def may_change_before_backward(self, node: Node, *operands: object) -> bool:
        """Whether `node` has a backward, and a later node may write to one of `operands`."""
        return nodes.needs_gradient(node) and bool(self.writers_after(node, *operands))

    def is_seen_outside(self, operand: Node) -> bool:
        """Whether the graph's caller has an alias of `operand`, and so may write to it later."""
        return may_overlap(memories([operand]), self._seen_outside)


def distrust_reshaped(every_node: list[Node]) -> None:
    """Marks the tensors whose shape, strides or storage a node may change in place.

    Dynamo keeps one fake tensor for all the nodes that return such a tensor. It shows the state
    after the last change, which is wrong for the nodes before that.
    """
    reshaped, moved = set(), set()
    for node in every_node:
        name, changed = nodes.name(node), id(nodes.example(argument(node, 0, "input")))
        if name in torch_private.STORAGE_SETTERS:
            moved.add(changed)
        if name in torch_private.STORAGE_SETTERS or not (
            is_understood(node) or _keeps_geometry(name)
        ):
            reshaped.add(changed)
    for node in every_node:
        if isinstance(value := nodes.example(node), Tensor) and id(value) in reshaped:
            nodes.distrust(node)
            if id(value) in moved:
                node.meta[_MOVED] = True


@functools.cache
def _keeps_geometry(name: str) -> bool:
    """Whether a call of this name leaves the shape and the strides of its first operand alone."""
    if not name.endswith("_") or name.startswith("__"):
        return True
    operator = getattr(torch.ops.aten, name, None)
    return operator is not None and not any(
        aten.reshapes_in_place(getattr(operator, overload)) for overload in operator.overloads()
    )
