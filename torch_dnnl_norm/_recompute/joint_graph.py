"""Has the backward half of AOTAutograd's joint graph rebuild what the policy would not store."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from .._core import torch_private
from .._norm import ops
from . import policy
from .policy import Burden, Candidate

aten = torch.ops.aten
_CHEAP = {
    *(aten.cat, aten.clone, aten.constant_pad_nd, aten.avg_pool2d, aten.avg_pool3d),
    *(aten.upsample_nearest2d, aten.upsample_nearest3d, aten.upsample_bilinear2d),
    *(getattr(aten, name) for name in ("_to_copy", "_unsafe_index", "_unsafe_view")),
    torch.ops.prims.convert_element_type,
}
_PRODUCTS = {aten.convolution: 0, aten.mm: 0, aten.addmm: 1}  # With the place of the input.


def rebuild_in_backward(module: GraphModule, convolutions: bool) -> None:
    planner = _Planner(convolutions)
    for node in list(module.graph.nodes):
        readers = [user for user in node.users if _is_backward(user)]
        if readers and not _is_backward(node) and isinstance(node.meta.get("val"), Tensor):
            twin = planner.keep(node)
            for reader in readers:
                reader.replace_input_with(node, twin)
    module.recompile()


def _is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward" and node.op != "output"


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _viewed(node: Node) -> Node | None:
    """The node whose memory `node` only looks at."""
    is_part = node.target is operator.getitem and _viewed(node.all_input_nodes[0]) is not None
    return node.all_input_nodes[0] if is_part or getattr(node.target, "is_view", False) else None


def _norm_call(node: Node) -> dict[str, Any] | None:
    """The arguments of `ops.APPLY` but the stats, if `node` is the output of one of our norms."""
    if node.target is not operator.getitem or node.args[1] != 0:
        return None
    call = node.all_input_nodes[0]
    # An operator that updates statistics is the first argument of a functional wrapper.
    is_wrapped = bool(call.args) and call.args[0] in ops.FORWARDS
    if not (is_wrapped or call.target in ops.FORWARDS):
        return None
    names = torch_private.argument_names(call.args[0] if is_wrapped else call.target)
    given = dict(zip(names, () if is_wrapped else call.args, strict=False)) | call.kwargs
    if not given.get("for_backward", True):
        return None
    return {name: given[name] for name in torch_private.argument_names(ops.APPLY) if name in given}


def _count(value: Any) -> int:
    """Of elements, for the sizes that the graph was traced with."""
    count = value.numel()
    return count if isinstance(count, int) else count.node.hint or 0


class _Planner:
    def __init__(self, convolutions: bool) -> None:
        self.convolutions = convolutions
        self.burdens: dict[Node, Burden] = {}  # Of the nodes that are kept.
        self.twins: dict[Node, Node] = {}  # What backward reads in place of each that is rebuilt.

    def keep(self, node: Node) -> Node:
        for step in policy.plan(_Result(node, self)).steps.values():
            kept: Any = step.candidate.key
            self.burdens[kept] = step.rebuilt or Burden()
            self.twins.pop(kept, None)
            if step.rebuilt is not None:
                self.twins[kept] = self._rebuild(kept)
        return self._twin(node)

    def _twin(self, node: Node) -> Node:
        if node in self.twins:
            return self.twins[node]
        viewed = _viewed(node)
        return node if viewed is None or self._twin(viewed) is viewed else self._rebuild(node)

    def _rebuild(self, node: Node) -> Node:
        if (norm := _norm_call(node)) is not None:
            call = node.all_input_nodes[0]
            if "stats" not in norm:
                norm["stats"] = _after(node, operator.getitem, (call, 1), call.meta["val"][1])
            arguments = map_arg(norm, self._twin)
            result = _after(node, ops.APPLY, (), None, arguments)
            result.meta["val"] = ops.APPLY(**map_arg(arguments, lambda each: each.meta["val"]))
            return _rebuilt(_after(node, operator.getitem, (_rebuilt(result), 0), node.meta["val"]))
        args, kwargs = map_arg((node.args, node.kwargs), self._twin)
        if (args, kwargs) == (node.args, node.kwargs):  # A copy would be merged with it again.
            return _rebuilt(node)
        return _rebuilt(_after(node, node.target, args, node.meta.get("val"), kwargs))

    def is_cheap(self, node: Node) -> bool:
        if node.op != "call_function" or "recompute" in node.meta:  # The user's checkpoint decides.
            return False
        if (place := _PRODUCTS.get(packet := _packet(node))) is None:
            tags = getattr(node.target, "tags", ())
            is_pure = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
            return is_pure or packet in _CHEAP or _norm_call(node) is not None
        operands: Any = node.args[place : place + 2]
        x, weight, output = (each.meta["val"] for each in (*operands, node))
        if packet is aten.convolution:  # The weight's first axis is the channels of one of them.
            work = _count(x if node.args[6] else output) * _count(weight[0])
        else:
            work = _count(x) * _count(weight[0])
        return self.convolutions and policy.is_cheap_convolution(_count(x), _count(output), work)


def _after(node: Node, target: Any, args: Any, value: Any, kwargs: Any = None) -> Node:
    """A call that follows `node` and the calls that were put after it before."""
    place = node
    while "dnnl_norm_twin" in place.next.meta:
        place = place.next
    with node.graph.inserting_after(place):
        new = node.graph.call_function(target, args, kwargs)
    new.meta = node.meta | {"val": value, "dnnl_norm_twin": True}
    new.meta.pop("recompute", None)
    return new


def _rebuilt(node: Node) -> Node:
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return node


class _Result(Candidate):
    def __init__(self, node: Node, planner: _Planner) -> None:
        while (viewed := _viewed(node)) is not None:
            node = viewed
        self.key = self.node = node
        value, self.planner = node.meta.get("val"), planner
        self.size = _count(value) * value.element_size() if isinstance(value, Tensor) else 0

    def burden(self) -> Burden | None:
        is_free = self.node.op != "call_function" or not self.size
        return Burden() if is_free else self.planner.burdens.get(self.node)

    def operands(self) -> Sequence[Candidate] | None:
        if not self.planner.is_cheap(self.node):
            return None
        norm = _norm_call(self.node)
        nodes = self.node.all_input_nodes if norm is None else norm.values()
        return [_Result(each, self.planner) for each in nodes if isinstance(each, Node)]

    def joins(self) -> bool:
        return _packet(self.node) is aten.cat
