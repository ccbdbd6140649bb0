"""Reads the nodes of Dynamo's graph, in each of the ways that Python can spell them."""

import math
import operator
from typing import TypeGuard

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, Target

from .._core import activations, torch_private
from .._core.additions import addition
from .._norm.layout import CHANNELS_LAST

CHECKPOINT = "tag_activation_checkpoint"  # The higher-order operator for a checkpoint.
_PRODUCTS = (operator.mul, torch.mul, "mul")
_DISTRUSTED = "dnnl_norm_distrusted"


def target(node: Node) -> Target | None:
    """The function that `node` calls, or the name of the method."""
    return node.target if node.op in ("call_function", "call_method") else None


def name(node: Node) -> str:
    """The name of what `node` calls, without an operator's overload."""
    called = target(node)
    return (called if isinstance(called, str) else getattr(called, "__name__", "")).split(".")[0]


def subgraph(node: Node) -> GraphModule | None:
    """The body that `node` fetches for a higher-order operator."""
    owner = node.graph.owning_module
    found = getattr(owner, str(node.target), None) if node.op == "get_attr" else None
    return found if isinstance(found, GraphModule) else None


def argument(node: Node, position: int, name: str, default: Argument = None) -> Argument:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def activation(node: Node) -> activations.Recognized | None:
    """The activation that `node` applies to its first argument, if we have it."""
    keywords = {name: value for name, value in node.kwargs.items() if name != "input"}
    return activations.recognize(target(node), node.args[1:], keywords)


def addend(node: Node, operand: Node) -> Node | None:
    """What `node` adds to `operand`, if it is a plain add that overwrites nothing else."""
    if (found := addition(target(node), node.args, node.kwargs)) is None:
        return None
    other = found.right if found.left is operand else None if found.in_place else found.left
    return other if isinstance(other, Node) and other is not operand else None


def factor(node: Node, operand: Node) -> Node | None:
    """What `node` multiplies `operand` by, if it is a plain product."""
    if target(node) not in _PRODUCTS or len(node.args) != 2 or node.kwargs:
        return None
    other = node.args[node.args[0] is operand]
    return other if isinstance(other, Node) and other is not operand else None


def example(node: object) -> object:
    """The fake tensor or symbolic number that Dynamo computed for `node`, or a constant itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def example_tensor(node: object) -> Tensor:
    """The same, for a node that is known to give a tensor."""
    value = example(node)
    assert isinstance(value, Tensor)
    return value


def is_plain(value: object) -> TypeGuard[Tensor]:
    """False for subclasses, sparse tensors and the wrappers of functorch."""
    return (
        isinstance(value, Tensor)
        and type(value) is torch_private.FakeTensor
        and value.layout is torch.strided
    )


def distrust(node: Node) -> None:
    """Notes that the fake tensor of `node` may not show the sizes and strides that it has there."""
    node.meta[_DISTRUSTED] = True


def needs_gradient(node: Node) -> bool:
    """True, too, for a result that is not a single tensor."""
    value = example(node)
    return not isinstance(value, Tensor) or value.requires_grad


def tensor(node: object) -> Tensor | None:
    """`node`'s fake tensor, if it is plain, and its sizes and strides are those of this node."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols  # Loads SymPy.

    value = example(node)
    if not isinstance(node, Node) or not is_plain(value) or _DISTRUSTED in node.meta:
        return None
    return None if has_free_unbacked_symbols(value) else value


def always_equal(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes or strides are the same for every input of the graph."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(tuple(first), tuple(second)))


def is_number(node: object) -> bool:
    """Whether `node` is a finite number that is known before the graph runs."""
    number = example(node)
    if isinstance(number, torch.SymFloat | torch.SymInt):
        return bool(number.node.has_hint())
    return isinstance(number, int | float) and math.isfinite(number)


def layout_of(value: Tensor) -> torch.memory_format | None:
    """The memory format of `value`, if it has one.

    With axes of length 1 it may have both, and then their strides decide that of later results.
    """
    channels_last = CHANNELS_LAST.get(value.dim())
    is_last = channels_last is not None and value.is_contiguous(memory_format=channels_last)
    if not value.is_contiguous():
        return channels_last if is_last else None
    if is_last and value.stride(1) == 1 and value.stride(-1) == value.size(1):
        return channels_last
    return torch.contiguous_format


def insert(
    before: Node, value: object, called: Target, *args: Argument, **kwargs: Argument
) -> Node:
    """Adds a call to a function or method, whose result in eager mode would be like `value`."""
    kind = "call_method" if isinstance(called, str) else "call_function"
    with before.graph.inserting_before(before):
        node = before.graph.create_node(kind, called, args, kwargs)
    # The rest of the metadata says where the node came from, such as its line and its stream.
    node.meta = {k: v for k, v in before.meta.items() if not k.startswith("dnnl_norm")}
    node.meta["example_value"] = value
    return node


def insert_copy(before: Node, source: Node, like: Tensor, layout: torch.memory_format) -> Node:
    """Adds a copy of `source` in `layout`.

    It is a clone, since contiguous() would leave the strides of axes of length 1 as they are.
    """
    return insert(before, torch.empty_like(like), "clone", source, memory_format=layout)
