"""Rewrites AOTAutograd's joint graph, so that backward rebuilds what the policy would not store.

NOTE [Rebuilding in the joint graph]

The joint graph has the nodes of both passes, and the partitioner later saves each forward value
that a backward node needs. Take ``conv(dropout(norm(x)))``, in which the convolution's backward
reads dropout's output.

1. For each value that backward reads, `policy.plan` decides whether to store it or to rebuild it
   from its operands. Here it stores `x`, which the norm's backward reads anyway, and dropout's mask
   as bits. graph_recipes.py has the ways to rebuild.
2. Each rebuilt value gets a twin: a node that computes it from what is stored, and that the
   partitioner must run in backward. The backward nodes read the twin. A node whose operands are all
   stored is its own twin.
3. The caller may overwrite the graph's inputs and outputs before backward, unless backward reads
   them anyway. Such a value is exposed. If a rebuild needs one, both passes read a copy of it.
4. A backward node that reads only the signs of a value gets them from bits, and one that reads only
   its shape gets uninitialized memory.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from .._core import torch_private
from .._core.stock_operators import aten as table
from .._norm import ops
from . import graph_nodes as nodes
from . import policy
from .graph_nodes import aten
from .graph_recipes import Bits, Recipe, can_pack_bits, recipe_for, uninitialized_like
from .policy import Burden, Candidate

_MOST_PASSING_VALUES = 8  # For each value that the policy counts.


class _Need(enum.Enum):
    SHAPE = enum.auto()
    SIGNS = enum.auto()
    VALUES = enum.auto()


class _Read(NamedTuple):
    """A backward node's use of a forward value. Its argument is that value, or a view of it."""

    reader: Node
    argument: Node
    need: _Need


def rebuild_in_backward(module: GraphModule, convolutions: bool) -> None:
    nodes.distrust_wrong_strides(module.graph)
    reads = _backward_reads(module.graph)
    plan = _Plan(module.graph, reads, convolutions)
    twins = _Twins(plan)
    for value in reads:
        for reader, argument, need in reads[value]:
            if need is not _Need.SHAPE:
                reader.replace_input_with(argument, twins.of(argument))
            elif not plan.stores(value):
                reader.replace_input_with(argument, uninitialized_like(argument))
    module.recompile()


def _backward_reads(graph: Graph) -> dict[Node, list[_Read]]:
    """By the forward value that owns the memory, in the graph's order."""
    return {
        node: reads
        for node in graph.nodes
        if not nodes.is_backward(node) and nodes.viewed(node) is None
        if nodes.value_of(node) is not None and not nodes.is_checkpointed(node)
        if (reads := list(_reads_of(node)))
    }


def _reads_of(node: Node) -> Iterator[_Read]:
    for user in node.users:
        if nodes.viewed(user) is node:
            yield from _reads_of(user)
        elif nodes.is_backward(user) and user.op != "output" and user.target not in _SIZE_QUERIES:
            yield _Read(user, node, _need(user, node))


_SIZE_QUERIES = aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default


def _need(reader: Node, argument: Node) -> _Need:
    # A backward operator takes the gradient first, and then the forward's input or result.
    places = [place for place, each in enumerate(reader.args) if each is argument]
    if places == [1] and nodes.is_dense(argument) and _reads_only_shape_of_input(reader):
        return _Need.SHAPE
    # ReLU's backward, as ATen has it and as Inductor decomposes it.
    is_whole = reader.target is aten.threshold_backward.default and places == [1]
    is_decomposed = reader.target is aten.le.Scalar
    return _Need.SIGNS if (is_whole or is_decomposed) and reader.args[-1] == 0 else _Need.VALUES


def _reads_only_shape_of_input(reader: Node) -> bool:
    overload = nodes.overload_of(reader)
    if overload is None or (forward := table.forward_of(overload)) is None:
        return False
    given = nodes.arguments(reader)
    is_frozen = "output_mask" in given and not given["output_mask"][1] and not given.get("train")
    input_name = torch_private.argument_names(overload)[1]
    return table.backward_reads(forward, input_name, is_frozen) is table.Read.SHAPE


def _exposed_values(graph: Graph, reads: dict[Node, list[_Read]]) -> set[Node]:
    def origin(node: Node) -> Node:
        """Inductor may drop a clone, whose source then takes its place."""
        node = nodes.base_of(node)
        return origin(node.all_input_nodes[0]) if node.target is aten.clone.default else node

    # The graph's writes to its inputs come last, as copies.
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    given = (node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
    returned = (each for node in (graph.output_node(), *writes) for each in node.all_input_nodes)
    reachable = {origin(node) for node in (*given, *returned)}
    written = {nodes.base_of(write.all_input_nodes[0]) for write in writes}
    return {
        node for node in graph.nodes if origin(node) in reachable and node not in reads
    } | written


class _Plan:
    """What the policy has decided for the values of one graph."""

    def __init__(self, graph: Graph, reads: dict[Node, list[_Read]], convolutions: bool) -> None:
        self.reads, self.convolutions = reads, convolutions
        self.exposed = _exposed_values(graph, reads)
        self.burdens: dict[Node, Burden] = {}  # Of the values that are stored or rebuilt.
        self.recipes: dict[Node, Recipe] = {}  # Of those that are rebuilt.
        needs = {value: {read.need for read in reads[value]} for value in reads}
        self.read_in_full = {value for value in reads if _Need.VALUES in needs[value]}
        for value in reads:
            if value in self.read_in_full:
                self._adopt(policy.plan(_Value(value, self)))
        # Later values go first, since rebuilding one may need more than the signs of another.
        for value in reversed(reads):
            if _Need.SIGNS in needs[value] and value not in self.burdens:
                self._keep_signs(value)

    def stores(self, value: Node) -> bool:
        return value in self.burdens and value not in self.recipes

    def recipe_if_passing(self, value: Node) -> Recipe | None:
        """A passing value is one link of a pointwise chain, such as a decomposed LayerNorm.

        Storing it would gain nothing over storing the link before it. Inductor never writes it to
        memory, and other backends free it at once. So the policy need not count it.
        """
        if value in self.burdens or value in self.reads or not nodes.is_elementwise(value):
            return None
        size = nodes.bytes_of(value)
        large_operands = [each for each in value.all_input_nodes if 2 * nodes.bytes_of(each) > size]
        large_users = [each for each in value.users if 2 * nodes.bytes_of(each) >= size]
        before = sum(nodes.bytes_of(each) for each in large_operands if not nodes.is_constant(each))
        is_link = before <= size and len(large_users) == 1
        return recipe_for(value, self.convolutions) if is_link else None

    def _adopt(self, plan: policy.Plan) -> None:
        for step in plan.steps.values():
            if isinstance(value := step.candidate, _Value):
                self.burdens[value.node] = step.rebuilt or Burden()
                self.recipes.pop(value.node, None)
                if step.rebuilt is not None:
                    self.recipes |= value.recipes

    def _keep_signs(self, value: Node) -> None:
        plan = policy.plan(_Value(value, self))
        if plan.new_bytes and can_pack_bits(value):
            self.recipes[value] = Bits(value, signs_as=self._dtype_for_signs(value))
        else:
            self._adopt(plan)

    def _dtype_for_signs(self, value: Node) -> torch.dtype:
        """A comparison with zero takes a bool as well, which is a quarter of the bytes to write."""
        readers = (read.reader for read in self.reads[value] if read.need is _Need.SIGNS)
        only_compares = all(reader.target is aten.le.Scalar for reader in readers)
        return torch.bool if only_compares else value.meta["val"].dtype


class _Value(Candidate):
    def __init__(self, node: Node, plan: _Plan) -> None:
        self.key = self.node = nodes.base_of(node)
        self.size, self.plan = nodes.bytes_of(self.node), plan
        self.recipes: dict[Node, Recipe] = {}  # Its own, and those of its passing operands.

    def burden(self) -> Burden | None:
        return self.plan.burdens.get(self.node) if self.size else Burden()

    def operands(self) -> Sequence[Candidate] | None:
        recipe = recipe_for(self.node, self.plan.convolutions)
        return None if recipe is None else list(self._operands_of(recipe))

    def _operands_of(self, recipe: Recipe) -> Iterator[Candidate]:
        self.recipes[recipe.node] = recipe
        if recipe.packed_bytes:
            yield _Packed(recipe.packed_bytes)
        for operand in map(nodes.base_of, recipe.operands()):
            has_room = len(self.recipes) <= _MOST_PASSING_VALUES
            if has_room and (inner := self.plan.recipe_if_passing(operand)) is not None:
                yield from self._operands_of(inner)
            else:
                yield _Value(operand, self.plan)

    def joins(self) -> bool:
        return self.node.target is aten.cat.default

    def can_be_stored(self) -> bool:
        if self.node not in self.plan.exposed or self.node in self.plan.read_in_full:
            return True
        # Views are taken again of the copy, so it must have the same place for each element.
        return nodes.is_dense(self.node) and not _has_absolute_view(self.node)


def _has_absolute_view(node: Node) -> bool:
    views = (user for user in node.users if nodes.viewed(user) is node)
    return any(view.target is aten.as_strided.default or _has_absolute_view(view) for view in views)


class _Packed(Candidate):
    """The bits or bytes that a value is packed into."""

    def __init__(self, size: int) -> None:
        self.key, self.size = self, size

    def burden(self) -> None:
        return None

    def operands(self) -> None:
        return None

    def joins(self) -> bool:
        return False


class _Twins:
    """Inserts the nodes that a plan calls for, as they are first needed."""

    def __init__(self, plan: _Plan) -> None:
        self.plan = plan
        self.twins: dict[Node, Node] = {}
        self.copies: dict[Node, Node] = {}

    def of(self, node: Node) -> Node:
        """What backward reads in place of `node`."""
        if nodes.base_of(node) not in self.plan.recipes:
            return node
        if node not in self.twins:
            if (recipe := self.plan.recipes.get(node)) is None:  # It is a view.
                self.twins[node] = nodes.run_in_backward(nodes.with_inputs(node, self.of))
            else:
                self._secure_operands(recipe)
                self.twins[node] = recipe.rebuild(self.of)
        return self.twins[node]

    def _secure_operands(self, recipe: Recipe) -> None:
        for operand in recipe.operands():
            value = nodes.base_of(operand)
            if not self.plan.stores(value):
                continue
            if value in self.plan.exposed:
                # The partitioner would move a copy that only backward reads to backward.
                recipe.call.replace_input_with(operand, self._copy_of(operand))
            elif value not in self.plan.read_in_full and not nodes.is_checkpointed(value):
                # The partitioner might otherwise save an exposed value, and rebuild this from it.
                nodes.run_only_in_forward(value)

    def _copy_of(self, node: Node) -> Node:
        if node not in self.copies:
            if (source := nodes.viewed(node)) is None:
                self.copies[node] = nodes.run_only_in_forward(nodes.insert(node, ops.COPY, node))
            else:
                copy = self._copy_of(source)
                self.copies[node] = nodes.with_inputs(node, lambda n: copy if n is source else n)
        return self.copies[node]
