"""Reads and inserts the nodes of a joint graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from .._core import torch_private
from .._core.stock_operators import aten as table

aten = torch.ops.aten
_WRONG_STRIDES = "dnnl_norm_wrong_strides"  # A key of `Node.meta`.


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_checkpointed(node: Node) -> bool:
    """Whether the user's activation checkpointing has already decided about it."""
    return "recompute" in node.meta


def run_in_backward(node: Node) -> Node:
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return node


def run_only_in_forward(node: Node) -> Node:
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return node


def value_of(node: Node) -> Tensor | None:
    """The fake tensor that `node` gives, unless that is sparse or its size depends on data."""
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        return None
    return None if None in map(hint, (*value.shape, *value.stride())) else value


def hint(size: int | SymInt) -> Any:
    """Its value in the call that was traced, or None if it depends on data. It adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def bytes_of(node: Node) -> int:
    value = value_of(node)
    return 0 if value is None else hint(value.numel()) * value.element_size()


def overload_of(node: Node) -> torch_private.Overload | None:
    """None for any other target, such as a Python function or a higher-order operator."""
    target: Any = node.target
    return target if hasattr(target, "overloadpacket") else None


def is_constant(node: Node) -> bool:
    return node.target in (aten.full.default, aten.scalar_tensor.default)


def is_elementwise(node: Node) -> bool:
    return is_constant(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())


def arguments(call: Node) -> dict[str, Any]:
    """Those that are given, by name. A functional wrapper has the operator as its first."""
    wrapped = call.args[0] if call.args and callable(call.args[0]) else None
    names = torch_private.argument_names(wrapped or call.target)
    return dict(zip(names, () if wrapped else call.args, strict=False)) | call.kwargs


def call_of(node: Node) -> tuple[Node, int]:
    """The call that made `node`, and which of its results `node` is."""
    args: Any = node.args
    return args if node.target is operator.getitem else (node, 0)


def result(call: Node, index: int) -> Node:
    """The node for one result of a call that has several."""
    found = (user for user in call.users if user.target is operator.getitem)
    existing = next((user for user in found if user.args[1] == index), None)
    return existing or insert(call, operator.getitem, call, index)


def viewed(node: Node) -> Node | None:
    """The node whose memory `node` is a view of, if it is one."""
    if node.target is operator.getitem:
        is_view = viewed(node.all_input_nodes[0]) is not None
    else:
        overload = overload_of(node)
        is_view = overload is not None and table.is_view(overload)
    return node.all_input_nodes[0] if is_view else None


def base_of(node: Node) -> Node:
    while (source := viewed(node)) is not None:
        node = source
    return node


def _memory_order(value: Tensor) -> list[int]:
    """The axes, from the one whose elements are adjacent."""
    strides = [hint(stride) for stride in value.stride()]
    return sorted(range(value.dim()), key=strides.__getitem__)


def distrust_wrong_strides(graph: Graph) -> None:
    """The CPU's GroupNorm keeps channels-last, but is traced as if it did not.

    A tensor that is made with the traced strides would send backward to other kernels, which round
    differently. So nothing that follows such a GroupNorm counts as dense.
    """
    for node in graph.nodes:
        inputs = node.all_input_nodes
        input = value_of(inputs[0]) if node.target is aten.native_group_norm.default else None
        is_wrong = input is not None and input.is_cpu and hint(input.stride()[-1]) != 1
        if is_wrong or any(_WRONG_STRIDES in each.meta for each in inputs):
            node.meta[_WRONG_STRIDES] = True


def is_dense(node: Node) -> bool:
    if (value := value_of(node)) is None or _WRONG_STRIDES in node.meta:
        return False
    expected = 1
    for axis in _memory_order(value):
        if hint(value.size(axis)) != 1 and hint(value.stride(axis)) != expected:
            return False
        expected *= hint(value.size(axis))
    return True


def flattened(node: Node) -> Node:
    """Its elements in the traced memory order. The real tensor's strides may turn out otherwise."""
    permuted = insert(node, aten.permute.default, node, _memory_order(node.meta["val"])[::-1])
    return insert(node, aten.reshape.default, permuted, [-1])


def sizes_of(node: Node) -> list[Any]:
    """As arguments for another node: an int for each static size, and a node for each other."""
    return [
        size if isinstance(size, int) else insert(node, aten.sym_size.int, node, axis)
        for axis, size in enumerate(node.meta["val"].shape)
    ]


def geometry_of(node: Node) -> tuple[list[Any], list[Any]]:
    """The sizes and strides of a dense tensor, as arguments for another node."""
    value, sizes = node.meta["val"], sizes_of(node)
    strides = list(value.stride())
    product: int | Node = 1
    for axis in _memory_order(value):
        # Asking the tensor would give the strides that Inductor chooses later, not the traced ones.
        if not isinstance(strides[axis], int):
            strides[axis] = product
        if isinstance(product, int) and isinstance(sizes[axis], int):
            product *= sizes[axis]
        else:
            product = insert(node, operator.mul, product, sizes[axis])
    return sizes, strides


def insert(origin: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Adds a call on behalf of the forward node `origin`, as early as its arguments allow."""
    inputs = [origin.graph.find_nodes(op="placeholder")[-1]]  # All placeholders come first.
    map_arg((args, kwargs), inputs.append)
    with origin.graph.inserting_after(max(inputs)):
        node = origin.graph.call_function(target, args, kwargs)
    node.stack_trace = origin.stack_trace
    fake_args, fake_kwargs = map_arg((args, kwargs), lambda each: each.meta["val"])
    with torch_private.tracing_context().fake_mode:
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    node.meta["partitioner_tag"] = "is_forward"
    # Inductor gives a custom operator its tensors with these strides.
    node.meta["eager_input_vals"] = fake_args, fake_kwargs
    return node


def with_inputs(node: Node, replace: Callable[[Node], Node]) -> Node:
    """The same call on other inputs. If they are not others, it is `node` itself."""
    args, kwargs = map_arg((node.args, node.kwargs), replace)
    if (args, kwargs) == (node.args, node.kwargs):
        return node  # The partitioner would merge a duplicate with it again.
    target: Any = node.target
    return insert(node, target, *args, **kwargs)
