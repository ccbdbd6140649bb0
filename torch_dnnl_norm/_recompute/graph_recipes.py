"""The ways in which a compiled backward pass can get a forward value that was not stored."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._core import torch_private
from .._core.stock_operators import aten as table
from .._kinds import NORM_KINDS
from .._norm import ops
from . import compact
from . import graph_nodes as nodes
from .graph_nodes import aten, insert, run_in_backward
from .products import is_worth_rebuilding

# Gives the node that backward reads in place of a forward node.
Twin = Callable[[Node], Node]
_OUR_NORMS = {overload for kind in NORM_KINDS for overload in kind.kernel_operators}
_POOLED_AXES: dict[object, int] = {
    aten.max_pool2d_with_indices.default: 2,
    aten.max_pool3d_with_indices.default: 3,
}


class Recipe(abc.ABC):
    """How to rebuild `node`. In forward, `call` made it, alone or with other results."""

    packed_bytes = 0  # What it stores beside its operands.

    def __init__(self, node: Node) -> None:
        self.node = node
        self.call, _ = nodes.call_of(node)

    def operands(self) -> list[Node]:
        return []

    @abc.abstractmethod
    def rebuild(self, twin: Twin) -> Node:
        """Inserts the nodes that compute the value in backward, and returns the last."""


class _SameCall(Recipe):
    def operands(self) -> list[Node]:
        return self.call.all_input_nodes

    def rebuild(self, twin: Twin) -> Node:
        call = run_in_backward(nodes.with_inputs(self.call, twin))
        return call if self.call is self.node else run_in_backward(nodes.result(call, 0))


class _OurNorm(Recipe):
    """Applies the statistics that forward found, so it takes one pass and updates nothing."""

    def _arguments(self) -> dict[str, Any]:
        given = nodes.arguments(self.call)
        return {n: given[n] for n in torch_private.argument_names(ops.APPLY) if n in given}

    def operands(self) -> list[Node]:
        return [each for each in self._arguments().values() if isinstance(each, Node)]

    def rebuild(self, twin: Twin) -> Node:
        arguments = map_arg(self._arguments(), twin)
        if "stats" not in arguments:
            arguments = {"stats": nodes.result(self.call, 1), **arguments}
        call = run_in_backward(insert(self.node, ops.APPLY, **arguments))
        return run_in_backward(nodes.result(call, 0))


class _Dropout(Recipe):
    """On the CPU, dropout's backward does the same arithmetic as its forward."""

    def operands(self) -> list[Node]:
        return [self.call.all_input_nodes[0], nodes.result(self.call, 1)]

    def rebuild(self, twin: Twin) -> Node:
        input, mask = map(twin, self.operands())
        scale = 1 / (1 - nodes.arguments(self.call)["p"])
        masked = run_in_backward(insert(self.node, aten.mul.Tensor, input, mask))
        return run_in_backward(insert(self.node, aten.mul.Tensor, masked, scale))


class Bits(Recipe):
    """For zeros and ones. With `signs_as`, it gives ones of that dtype where ReLU would pass."""

    def __init__(self, node: Node, signs_as: torch.dtype | None = None) -> None:
        super().__init__(node)
        self.signs_as = signs_as
        self.packed_bytes = (nodes.hint(node.meta["val"].numel()) + 7) // 8

    def rebuild(self, twin: Twin) -> Node:
        node, dtype = self.node, self.signs_as or self.node.meta["val"].dtype
        flat = nodes.flattened(nodes.run_only_in_forward(node))
        bits = insert(node, compact.PACK_BITS, flat, self.signs_as is not None)
        geometry = nodes.geometry_of(node)
        return run_in_backward(insert(node, compact.UNPACK_BITS, bits, *geometry, dtype, 1))


class _PoolIndices(Recipe):
    def __init__(self, node: Node, window: compact.PoolWindow) -> None:
        super().__init__(node)
        self.window, self.packed_bytes = window, nodes.hint(node.meta["val"].numel())

    def rebuild(self, twin: Twin) -> Node:
        sizes = nodes.sizes_of(self.call.all_input_nodes[0])[-len(self.window.kernel) :]
        window = self.window._replace(input_sizes=sizes)
        places = insert(self.node, compact.PACK_POOL_INDICES, self.node, *window)
        return run_in_backward(insert(self.node, compact.UNPACK_POOL_INDICES, places, *window))


def can_pack_bits(node: Node) -> bool:
    is_made_here = node.op == "call_function" and not nodes.is_checkpointed(node)
    return is_made_here and nodes.is_dense(node) and node.meta["val"].dtype in compact.BIT_DTYPES


def recipe_for(node: Node, convolutions: bool) -> Recipe | None:
    """None unless `node` can be rebuilt cheaply, with the same bits."""
    value = nodes.value_of(node)
    if node.op != "call_function" or value is None or nodes.is_checkpointed(node):
        return None
    call, index = nodes.call_of(node)
    overload = nodes.overload_of(call)
    is_drawn_mask = overload is not None and table.draws_a_mask(overload)
    if (value.dtype is torch.bool or is_drawn_mask) and can_pack_bits(node):
        return Bits(node)
    if any(map(_has_unknown_size, call.all_input_nodes)):
        return None
    if index == 1 and call.target in _POOLED_AXES:
        return _pool_indices(node, call)
    if index != 0:
        return None
    if call.target in ops.FORWARDS or (call.args and call.args[0] in ops.FORWARDS):
        return _OurNorm(node) if nodes.arguments(call).get("for_backward", True) else None
    if call.target is aten.native_dropout.default:
        _, p, is_training = call.args
        is_exact = value.is_cpu and is_training is not False and isinstance(p, float) and p < 1
        return _Dropout(node) if is_exact else None
    if overload is None or torch_private.declared_writes(overload):
        return None
    cheap = table.cheapness(overload)
    if cheap is table.Cheap.PRODUCT:
        return _SameCall(node) if convolutions and _is_cheap_product(call) else None
    is_cheap = cheap is not None or overload in _OUR_NORMS or nodes.is_constant(node)
    return _SameCall(node) if is_cheap else None


def _is_cheap_product(call: Node) -> bool:
    overload: Any = call.target
    factors: list[Any] = [call.args[place] for place in table.factors_of(overload)]
    input, weight, output = (
        [nodes.hint(size) for size in each.meta["val"].shape] for each in (*factors, call)
    )
    is_transposed = nodes.arguments(call).get("transposed", False)
    device = call.meta["val"].device
    return is_worth_rebuilding(overload, input, weight, output, is_transposed, device)


def _has_unknown_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor) and nodes.value_of(node) is None


def _pool_indices(node: Node, call: Node) -> Recipe | None:
    if len(call.all_input_nodes) > 1:  # The window's size is dynamic.
        return None
    input, *lists = list(nodes.arguments(call).values())[:5]  # The rest is `ceil_mode`.
    window = compact.pool_window(input.meta["val"], _POOLED_AXES[call.target], *lists)
    return None if window is None else _PoolIndices(node, window)


def uninitialized_like(node: Node) -> Node:
    value = node.meta["val"]
    options = {"dtype": value.dtype, "device": value.device}
    empty = insert(node, aten.empty_strided.default, *nodes.geometry_of(node), **options)
    return run_in_backward(empty)
