"""What a node may do besides computing its result.

Only the calls listed here are understood. Any other may change the grad mode, and may write to each
tensor that it is given, through any alias and without advancing a version counter.
"""

import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from torch.fx import Graph, Node

from .._core import activations
from . import nodes
from .nodes import argument, target

# Stands for the memory of a tensor that we cannot see into, such as a subclass. It may be any.
_ANYWHERE = None
Memory = UntypedStorage | None
# These give a tensor other memory. All but the first are `x.data = y`.
_MOVES = ("set_", "set_data", "_set_data", "shallow_copy_data_")
_MOVED = "dnnl_norm_moved"


def _spellings(names: str) -> frozenset[object]:
    """The functions and tensor methods of these names. A method's target is its name."""
    spaces = torch, F, operator
    functions = (getattr(space, name, name) for name in names.split() for space in spaces)
    return frozenset([*names.split(), *functions])


_NORMS = frozenset([F.batch_norm, torch.batch_norm, *nodes.OUR_BATCH_NORM])
_ACTIVATIONS = [spelling.callee for _, spelling in activations.SPELLINGS]
# These take any strides. They return a new tensor, or their first argument itself.
_ANY_LAYOUT = frozenset(
    [*_NORMS, *nodes.OUR_GROUP_NORM, *nodes.OUR_INSTANCE_NORM, *nodes.OUR_LRN, *_ACTIVATIONS]
) | _spellings(
    "add add_ iadd sub mul mul_ imul truediv cat concat mean conv2d local_response_norm "
    "max_pool2d avg_pool2d adaptive_avg_pool2d interpolate pad dropout dropout2d "
    "sigmoid hardsigmoid"
)
# These write to nothing. Their results may be views, or depend on the strides.
_READERS = frozenset([getattr]) | _spellings(
    "view view_as reshape reshape_as flatten unflatten permute transpose movedim t squeeze "
    "unsqueeze expand expand_as getitem narrow select chunk split unbind contiguous clone detach "
    "to type_as float double half bfloat16 stride is_contiguous item new_empty new_zeros "
    "zeros_like ones_like stack repeat flip roll unfold pixel_shuffle pixel_unshuffle "
    "neg abs div floordiv mod pow square sqrt rsqrt exp log sin cos tanh clamp where softplus "
    "eq ne lt le gt ge sum var std amax amin max min argmax cumsum softmax log_softmax "
    "linear matmul bmm einsum conv1d conv3d conv_transpose2d layer_norm group_norm "
    "instance_norm conv_transpose3d "
    "max_pool1d max_pool3d avg_pool1d avg_pool3d adaptive_max_pool2d adaptive_avg_pool1d "
    "adaptive_avg_pool3d grid_sample scaled_dot_product_attention cross_entropy mse_loss"
)
_METADATA = frozenset("size shape dim ndim numel dtype device layout is_cpu is_cuda".split())  # noqa: SIM905


def takes_any_layout(node: Node) -> bool:
    return target(node) in _ANY_LAYOUT and "out" not in node.kwargs


def reads_only_metadata(node: Node) -> bool:
    """Whether `node` asks a tensor for something that depends on neither data nor strides."""
    asked = node.args[1] if target(node) is getattr else target(node)
    return asked in _METADATA or asked in nodes.ACCEPTS


def is_understood(node: Node) -> bool:
    """Whether `node` changes no mode, and writes at most to what `_written_operands` names."""
    if node.op in ("placeholder", "get_attr", "output") or reads_only_metadata(node):
        return True
    return takes_any_layout(node) or (target(node) in _READERS and "out" not in node.kwargs)


def is_in_place(node: Node) -> bool:
    """Whether `node`, which is understood, overwrites its first argument."""
    if nodes.name(node).endswith("_") or target(node) in (operator.iadd, operator.imul):
        return True
    position = _position_of_inplace(target(node))
    return position is not None and bool(argument(node, position, "inplace"))


@functools.cache
def _position_of_inplace(function: object) -> int | None:
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    return names.index("inplace") if "inplace" in names else None


def _written_operands(node: Node) -> list[object]:
    if not is_understood(node):
        return [*node.all_input_nodes]
    if target(node) in _NORMS:
        call = nodes.norm_arguments(node, nodes.BatchNormArguments)
        return [] if call.training is False else [call.running_mean, call.running_var]
    if target(node) in nodes.INSTANCE_NORMS:
        instance = nodes.norm_arguments(node, nodes.InstanceNormArguments)
        return [] if instance.use_input_stats is False else [*instance[1:3]]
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
        """Whether `node`'s backward could tell one of `operands` from a copy of it."""
        return nodes.needs_gradient(node) and bool(self.writers_after(node, *operands))

    def is_seen_outside(self, operand: Node) -> bool:
        """Whether the graph's caller has an alias of `operand`, and so may write to it later."""
        return may_overlap(memories([operand]), self._seen_outside)


def distrust_reshaped(every_node: list[Node]) -> None:
    """Marks the tensors whose shape, strides or storage a node may change in place.

    Dynamo keeps one fake tensor for all their nodes, and it shows only their final state.
    """
    reshaped, moved = set(), set()
    for node in every_node:
        name, changed = nodes.name(node), id(nodes.example(argument(node, 0, "input")))
        if name in _MOVES:
            moved.add(changed)
        if name in _MOVES or not (is_understood(node) or _keeps_geometry(name)):
            reshaped.add(changed)
    for node in every_node:
        if isinstance(value := nodes.example(node), Tensor) and id(value) in reshaped:
            nodes.distrust(node)
            if id(value) in moved:
                node.meta[_MOVED] = True


@functools.cache
def _keeps_geometry(name: str) -> bool:
    if not name.endswith("_") or name.startswith("__"):
        return True
    operator = getattr(torch.ops.aten, name, None)
    return operator is not None and not any(
        torch.Tag.inplace_view in getattr(operator, overload).tags
        for overload in operator.overloads()
    )
