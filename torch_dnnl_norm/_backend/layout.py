"""Makes Inductor's choice of channels-last before autograd, where our operators can follow it.

Inductor runs convolutions channels-last, but hands a custom operator the strides that it had in
eager mode. In a planar model, that would copy each of our inputs, outputs and gradients.
"""

import operator
from collections import Counter
from typing import Any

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
    *(F.dropout, F.dropout2d, "size", "dim"),
}


def prefer_channels_last(graph: Graph) -> None:
    """Runs planar convolutions channels-last, with all that follows and accepts any strides.

    Other nodes, and the outputs, get a copy with the strides that they had. If such a copy could
    miss an in-place change, the graph stays as it is.
    """
    convolutions: list[Node] = []
    changed: set[Node] = set()
    copies: list[tuple[Node, Node]] = []
    writes: Counter[Any] = Counter()
    for node in graph.nodes:
        operands = [operand for operand in node.all_input_nodes if operand in changed]
        if (target(node) in _ANY_LAYOUT or nodes.is_activation(node)) and "out" not in node.kwargs:
            if _is_planar_convolution(node):
                convolutions.append(node)
                changed.add(node)
            elif operands and nodes.is_plain(value(node)):
                first = next(iter(node.all_input_nodes))
                if first in changed or nodes.storage(first) != nodes.storage(node):
                    changed.add(node)
            writes[nodes.storage(node)] += nodes.is_in_place(node)
            continue
        for operand in operands:
            # The fake tensor has been through the whole graph, so its version counts all writes.
            tensor = value(operand)
            if tensor.is_inference() or tensor._version != writes[nodes.storage(operand)]:
                return
            if nodes.layout_of(operand) is None:
                return
            copies.append((node, operand))

    restored: dict[Any, Node] = {}
    for reader, operand in copies:
        if (key := nodes.storage(operand)) not in restored:
            layout = nodes.layout_of(operand)
            restored[key] = nodes.insert(
                reader, operand, "contiguous", operand, memory_format=layout
            )
        reader.replace_input_with(operand, restored[key])
    for node in convolutions:
        input = argument(node, 0, "input")
        arranged = nodes.insert(node, input, "to", input, memory_format=torch.channels_last)
        node.replace_input_with(input, arranged)
    for node in changed:
        node.meta["dnnl_norm_channels_last"] = True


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


def keeps_planar_layers(graph: Graph) -> bool:
    """Whether most of our operators' images are still planar."""
    images = [
        node
        for node in graph.nodes
        if target(node) in OUR_OPERATORS and nodes.is_plain(value(node)) and value(node).dim() == 4
    ]
    planar = [n for n in images if _is_planar(n) and "dnnl_norm_channels_last" not in n.meta]
    return 2 * len(planar) > len(images)
