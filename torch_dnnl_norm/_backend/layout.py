"""Makes Inductor's choice of channels-last before autograd, where our operators can follow it.

Inductor runs convolutions channels-last, but hands a custom operator the strides that it had in
eager mode. In a planar model, that would copy each of our inputs, outputs and gradients.
"""

import operator
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from . import nodes
from .fusion import OUR_OPERATORS, STOCK_OPERATORS
from .nodes import argument, target, value

# These take any strides, and return either a new tensor or their first argument itself.
_ANY_LAYOUT = {
    *(*OUR_OPERATORS, *STOCK_OPERATORS, torch.conv2d, torch.cat, torch.concat, F.interpolate),
    *(F.max_pool2d, torch.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.pad),
    *(operator.add, operator.iadd, torch.add, "add", "add_", operator.sub),
    *(operator.mul, operator.imul, torch.mul, "mul", "mul_", operator.truediv),
    *(torch.sigmoid, F.sigmoid, "sigmoid", F.hardsigmoid, F.gelu, torch.mean, "mean"),
    *(F.dropout, F.dropout2d),
}
_SWITCHED = "dnnl_norm_channels_last"


@dataclass
class _Switched:
    """A tensor that becomes channels-last. Nodes that work in place share one."""

    producer: Node
    writes: int = 0
    in_same_mode: bool = True
    # The nodes that need the old strides, each with the operand through which it reads.
    readers: list[tuple[Node, Node]] = field(default_factory=list)
    can_copy_late: bool = True

    def add_reader(self, reader: Node, operand: Node) -> None:
        self.readers.append((reader, operand))
        # The fake tensor has been through the whole graph, so its version counts all writes.
        tensor = value(operand)
        is_final = not tensor.is_inference() and tensor._version == self.writes
        self.can_copy_late &= is_final and self.in_same_mode

    def restore_strides(self) -> None:
        if not self.readers:
            return
        readers, (place, source) = self.readers, self.readers[0]
        if not self.can_copy_late:  # It would miss a write, or be cut off from autograd.
            place, source = self.producer.next, self.producer
            readers = [(user, source) for user in source.users]
        layout = nodes.layout_of(source)
        copy = nodes.insert(place, source, "contiguous", source, memory_format=layout)
        for reader, operand in readers:
            reader.replace_input_with(operand, copy)


def prefer_channels_last(graph: Graph) -> None:
    """Runs planar convolutions channels-last, with all that follows and accepts any strides.

    Other nodes, and the outputs, get a copy with the strides that they had.
    """
    switched = _follow_convolutions(graph)
    tensors = [tensor for node, tensor in switched.items() if node is tensor.producer]
    if any(tensor.readers and nodes.layout_of(tensor.producer) is None for tensor in tensors):
        return
    for tensor in tensors:
        tensor.restore_strides()
    for node in switched:
        node.meta[_SWITCHED] = True
        if _is_planar_convolution(node):
            input = argument(node, 0, "input")
            arranged = nodes.insert(node, input, "to", input, memory_format=torch.channels_last)
            node.replace_input_with(input, arranged)


def pool_channels_last(graph: Graph) -> None:
    """Restates global average pools so that their gradients are channels-last, as their inputs are.

    Stock's gradient is planar, and our backward would have to transpose it.
    """
    for node in list(graph.nodes):
        if target(node) is not F.adaptive_avg_pool2d:
            continue
        input, size = argument(node, 0, "input"), argument(node, 1, "output_size")
        if size not in (1, (1, 1), [1, 1]) or not nodes.is_plain(value(input)):
            continue
        if value(input).dtype != value(node).dtype or value(input).dim() != 4:
            continue
        if _SWITCHED in input.meta or nodes.layout_of(input) == torch.channels_last:
            pixels = nodes.insert(node, input, "permute", input, 0, 2, 3, 1)
            means = nodes.insert(node, node, "mean", pixels, (1, 2), keepdim=True)
            node.replace_all_uses_with(nodes.insert(node, node, "permute", means, 0, 3, 1, 2))
            graph.erase_node(node)


def _follow_convolutions(graph: Graph) -> dict[Node, _Switched]:
    switched: dict[Node, _Switched] = {}
    for node in graph.nodes:
        if nodes.reads_only_metadata(node):
            continue
        operands = [each for each in node.all_input_nodes if each in switched]
        takes_any = target(node) in _ANY_LAYOUT or nodes.is_activation(node)
        if not takes_any or "out" in node.kwargs:
            for operand in operands:
                switched[operand].add_reader(node, operand)
            if nodes.may_change_mode(node):
                for tensor in switched.values():
                    tensor.in_same_mode = False
        elif (key := nodes.storage(node)) is not None:
            same = next((each for each in node.all_input_nodes if nodes.storage(each) == key), None)
            if same in switched:
                switched[node] = switched[same]
                switched[node].writes += nodes.is_in_place(node)
            elif same is None and (operands or _is_planar_convolution(node)):
                switched[node] = _Switched(node)
    return switched


def _is_planar_convolution(node: Node) -> bool:
    if target(node) is not torch.conv2d or not _is_planar(node):
        return False
    output = value(node)
    if output.device.type == "cpu":
        return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return output.device.type == "cuda" and output.element_size() == 2  # For the tensor cores.


def _is_planar(node: Node) -> bool:
    tensor = value(node)
    return nodes.is_plain(tensor) and tensor.dim() == 4 and tensor.is_contiguous()


def inductor_options(graph: Graph) -> dict[str, bool]:
    """Holds Inductor's convolutions to the layout that most of our operators have."""
    images = [
        node
        for node in graph.nodes
        if target(node) in OUR_OPERATORS and nodes.is_plain(value(node)) and value(node).dim() == 4
    ]
    if not images:
        return {}
    planar = [node for node in images if _is_planar(node) and _SWITCHED not in node.meta]
    if 2 * len(planar) > len(images):
        return {"layout_optimization": False}
    # Unless forced, it is off in backward, which then copies around each depthwise convolution.
    return {"force_layout_optimization": True}
