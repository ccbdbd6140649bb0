"""Corrects the fake tensors that Dynamo computed from a stock GroupNorm.

Dynamo takes its output to be planar, but on the CPU it keeps channels-last, in eager mode and under
Inductor alike. So the strides of later results may be wrong too, and which of them are aliases. We
give the GroupNorm its true strides, and run each call that depends on it again, on fake tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .._kinds import GROUP_NORM
from .._norm.layout import suggested_format
from . import effects, nodes, norm_calls
from .nodes import argument, example, target, tensor


def correct_group_norms(module: GraphModule) -> bool:
    """Returns False if the strides of some result stay unknown."""
    try:
        _Corrections().apply(module.graph)
    except _UnknownStridesError:
        return False
    return True


class _UnknownStridesError(Exception):
    pass


class _Corrections:
    def __init__(self) -> None:
        self.corrected: set[Node] = set()  # The nodes that have a new example.
        self.outdated: set[effects.Memory] = set()  # The storages of their old examples.

    def apply(self, graph: Graph) -> None:
        for node in graph.nodes:
            if norm_calls.stock_kind(node) is GROUP_NORM:
                self._group_norm(node)
            elif nodes.name(node) == nodes.CHECKPOINT:
                self._checkpoint(node)
            elif (body := nodes.subgraph(node)) is not None:
                if any(nodes.name(user) != nodes.CHECKPOINT for user in node.users):
                    self._expect_no_correction(body.graph)
            elif target(node) and not self.corrected.isdisjoint(node.all_input_nodes):
                self._reader(node)

    def _replace(self, node: Node, value: object) -> None:
        self.outdated |= effects.memories([node])
        self.corrected.add(node)
        node.meta["example_value"] = value

    def _group_norm(self, node: Node) -> None:
        input, output = tensor(argument(node, 0, "input")), example(node)
        if input is None or not isinstance(output, Tensor) or not input.is_cpu:
            return
        with torch.enable_grad():
            true = output.clone(memory_format=suggested_format(input))
        if not nodes.always_equal(true.stride(), output.stride()):
            if tensor(node) is None:
                raise _UnknownStridesError
            self._replace(node, true)

    def _checkpoint(self, node: Node) -> None:
        """Carries the corrections into a checkpoint's subgraph, and out again."""
        region, *operands = node.args
        body = nodes.subgraph(region) if isinstance(region, Node) else None
        assert body is not None
        graph = body.graph
        for inner, outer in zip(graph.find_nodes(op="placeholder"), operands, strict=True):
            if outer in self.corrected:
                self._replace(inner, example(outer))
        self.apply(graph)
        if not self.corrected.isdisjoint(graph.output_node().all_input_nodes):
            self._replace(node, _examples(graph.output_node().args[0]))

    def _expect_no_correction(self, graph: Graph) -> None:
        """For any other subgraph, out of which a correction cannot be carried."""
        count = len(self.corrected)
        self.apply(graph)
        if len(self.corrected) > count:
            raise _UnknownStridesError

    def _reader(self, node: Node) -> None:
        """Corrects a call that is given a corrected tensor, if its result changes."""
        old, first = example(node), argument(node, 0, "input")
        results = [each for each in _as_sequence(old) if isinstance(each, Tensor)]
        if not results or (old is example(first) and first not in self.corrected):
            return
        if (isinstance(old, Tensor) and tensor(node) is None) or any(
            each.op == "get_attr" for each in node.all_input_nodes
        ):
            raise _UnknownStridesError
        new = _run_again(node, results[0])
        is_the_same = (
            isinstance(old, Tensor)
            and nodes.always_equal(old.stride(), new.stride())
            and old.untyped_storage() not in self.outdated
            and new.untyped_storage() not in effects.memories(node.all_input_nodes)
        )
        if not is_the_same:
            self._replace(node, new)


def _examples(arguments: Any) -> Any:
    return map_arg(arguments, lambda node: node.meta.get("example_value"))


def _as_sequence(value: object) -> Sequence[object]:
    return value if isinstance(value, tuple | list) else [value]


def _run_again(node: Node, old: Any) -> Any:
    """Runs `node` on the present examples, in the modes in which Dynamo ran it.

    The graph does not record those. `old` is the first result that Dynamo got, and its dtype and
    requires_grad tell what they were.
    """
    args, kwargs = _examples((node.args, node.kwargs))
    called = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    for casts in (False, True) if old.element_size() == 2 else (False,):
        autocast = torch.autocast("cpu", old.dtype if casts else None, casts, cache_enabled=False)
        try:
            with old.fake_mode, autocast, torch.set_grad_enabled(old.requires_grad):
                new = called(*args, **kwargs)
        except (RuntimeError, ValueError):
            continue
        if next(each for each in _as_sequence(new) if isinstance(each, Tensor)).dtype == old.dtype:
            return new
    raise _UnknownStridesError
