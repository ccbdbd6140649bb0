"""Reads the nodes of Dynamo's graph, in each of the ways that Python can spell them."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

# A method's target is its name, so one table serves functions and methods.
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    **dict.fromkeys((F.leaky_relu, F.leaky_relu_), "leaky_relu"),
    **dict.fromkeys((F.relu6, F.hardtanh, F.hardtanh_), "relu6"),
    F.silu: "silu",
    F.hardswish: "hardswish",
}
_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")
_IN_PLACE = (
    *(torch.relu_, "relu_", F.leaky_relu_, F.hardtanh_),
    *(operator.iadd, "add_", operator.imul, "mul_"),
)
_INPLACE_POSITION = {
    F.relu: 1,
    F.relu6: 1,
    F.silu: 1,
    F.hardswish: 1,
    F.leaky_relu: 2,
    F.hardtanh: 3,
}
_VALUES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple, list)
_METADATA = (
    "size",
    "shape",
    "dim",
    "ndim",
    "numel",
    "dtype",
    "device",
    "layout",
    "is_cpu",
    "is_cuda",
)


def target(node: Node) -> Any:
    """The function that `node` calls, or the name of the method."""
    return node.target if node.op in ("call_function", "call_method") else None


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def value(node: Any) -> Any:
    """The fake tensor or symbolic number that Dynamo computed for `node`."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def storage(node: Any) -> int | None:
    """Equal for nodes whose tensors share memory."""
    tensor = value(node)
    return tensor.untyped_storage()._cdata if is_plain(tensor) else None


def is_plain(tensor: Any) -> bool:
    """False for subclasses, sparse tensors and the wrappers of functorch."""
    return type(tensor) is torch._subclasses.FakeTensor and tensor.layout is torch.strided


def may_change_mode(node: Node) -> bool:
    """A node without a value is there for its effect, such as entering no_grad or autocast."""
    return target(node) is not getattr and not isinstance(value(node), _VALUES)


def reads_only_metadata(node: Node) -> bool:
    """Whether `node` asks a tensor for something that depends on neither data nor strides."""
    return (node.args[1] if target(node) is getattr else target(node)) in _METADATA


def is_in_place(node: Node) -> bool:
    """Whether `node` is an add, product or activation that overwrites its first argument."""
    position = _INPLACE_POSITION.get(target(node))
    return target(node) in _IN_PLACE or bool(position and argument(node, position, "inplace"))


def is_activation(node: Node) -> bool:
    return target(node) in _ACTIVATIONS


def activation(node: Node) -> tuple[str, float] | None:
    """The activation and slope that `node` applies to its first argument, if we have them."""
    name, slope = _ACTIVATIONS.get(target(node)), 0.01
    if target(node) in (F.hardtanh, F.hardtanh_):
        limits = argument(node, 1, "min_val"), argument(node, 2, "max_val")
        name = name if limits == (0, 6) else None
    elif name == "leaky_relu":
        slope = argument(node, 1, "negative_slope", slope)
    return (name, slope) if name and is_number(slope) else None


def addend(node: Node, operand: Node) -> Node | None:
    """What `node` adds to `operand`, if it is a plain add that overwrites nothing else."""
    if target(node) not in _ADDS or len(node.args) != 2 or node.kwargs:
        return None
    left, right = node.args
    other = right if left is operand else None if is_in_place(node) else left
    return other if isinstance(other, Node) and other is not operand else None


def is_number(number: Any) -> bool:
    """Whether `number` is finite, and known before the graph runs."""
    number = value(number)
    if isinstance(number, torch.SymFloat | torch.SymInt):
        return bool(number.node.has_hint())
    return isinstance(number, int | float) and abs(number) < float("inf")


def insert(before: Node, like: Any, function: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a call to a function or method, which takes its metadata from the node `like`."""
    kind = "call_method" if isinstance(function, str) else "call_function"
    with before.graph.inserting_before(before):
        node = before.graph.create_node(kind, function, args, kwargs)
    node.meta.update(before.meta, example_value=value(like))
    return node


def layout_of(node: Node) -> torch.memory_format | None:
    """The memory format that `node` has in eager mode, if it has one."""
    tensor = value(node)
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    for layout in (torch.contiguous_format, channels_last):
        if layout is not None and tensor.is_contiguous(memory_format=layout):
            return layout
    return None
