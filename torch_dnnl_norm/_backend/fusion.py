"""Replaces BatchNorm -> add -> activation, and LRN, with our operators in Dynamo's graph."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx import Graph, Node

from .._core.checks import FLOAT_DTYPES
from .._core.library import HAS_CUDA, ops
from . import nodes
from .nodes import argument, target, value

OUR_OPERATORS = (ops.batch_norm, ops.batch_norm.default, ops.lrn, ops.lrn.default)
STOCK_OPERATORS = (F.batch_norm, torch.batch_norm, F.local_response_norm)

_BATCH_NORM_DEFAULTS = {
    **dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias")),
    **{"training": False, "momentum": 0.1, "eps": 1e-5},
}
_NATIVE_ORDER = ("input", "weight", "bias", "running_mean", "running_var", "training")
_LRN_DEFAULTS = {"input": None, "size": None, "alpha": 1e-4, "beta": 0.75, "k": 1.0}
# Where these functions live differs between releases of torch.
_TRANSFORMS = ("enter_dual_level", "make_dual", "increment_nesting")


def is_replaceable(graph: Graph) -> bool:
    """Whether `graph` has norm layers for us. Ours run under neither functorch nor forward AD."""
    targets = {target(node) for node in graph.nodes}
    names = [getattr(function, "__name__", "") for function in targets]
    if forward_ad._current_level >= 0 or any(name.endswith(_TRANSFORMS) for name in names):
        return False
    return not targets.isdisjoint(OUR_OPERATORS) or any(
        _batch_norm_arguments(node) or _lrn_arguments(node) for node in graph.nodes
    )


def fuse(graph: Graph) -> None:
    for node in list(graph.nodes):
        if arguments := _batch_norm_arguments(node):
            _fuse_batch_norm(node, arguments)
        elif arguments := _lrn_arguments(node):
            _replace_lrn(node, arguments)


def _bind(node: Node, order: Any, defaults: dict[str, Any]) -> list[Any]:
    bound = {name: argument(node, index, name, defaults[name]) for index, name in enumerate(order)}
    return [bound[name] for name in defaults]


def _has_kernels(input: Any) -> bool:
    tensor = value(input)
    return (
        nodes.is_plain(tensor)
        and tensor.dtype in FLOAT_DTYPES
        and (tensor.device.type == "cpu" or (tensor.device.type == "cuda" and HAS_CUDA))
    )


def _batch_norm_arguments(node: Node) -> list[Any] | None:
    """The arguments in our order, if `node` is a BatchNorm that our operator accepts."""
    if target(node) is F.batch_norm:
        arguments = _bind(node, _BATCH_NORM_DEFAULTS, _BATCH_NORM_DEFAULTS)
    elif target(node) is torch.batch_norm:
        arguments = _bind(node, (*_NATIVE_ORDER, "momentum", "eps"), _BATCH_NORM_DEFAULTS)
    else:
        return None
    input, mean, var, weight, bias, training, momentum, eps = arguments
    if not (_has_kernels(input) and nodes.is_number(momentum) and nodes.is_number(eps)):
        return None
    dtype = value(input).dtype
    dtypes = dtype, torch.promote_types(dtype, torch.float32)
    vectors = [value(vector) for vector in (mean, var, weight, bias) if vector is not None]
    accepted = (
        isinstance(training, bool)
        and value(node).dtype == dtype
        and all(nodes.is_plain(v) and v.dim() == 1 and v.dtype in dtypes for v in vectors)
        and not any(v is not None and value(v).requires_grad for v in (mean, var))
    )
    return arguments if accepted else None


def _lrn_arguments(node: Node) -> list[Any] | None:
    if target(node) is not F.local_response_norm:
        return None
    arguments = input, size, *scalars = _bind(node, _LRN_DEFAULTS, _LRN_DEFAULTS)
    accepted = _has_kernels(input) and isinstance(size, int) and all(map(nodes.is_number, scalars))
    return arguments if accepted else None


def _replace_lrn(node: Node, arguments: list[Any]) -> None:
    input, *rest = arguments
    if value(node).dtype != value(input).dtype:  # Autocast widens some of stock's steps.
        input = nodes.insert(node, input, "to", input, value(node).dtype)
    input = _arranged_like(node, input, node)
    _replace([node], nodes.insert(node, node, ops.lrn.default, input, *rest))


def _fuse_batch_norm(norm: Node, arguments: list[Any]) -> None:
    chain, residual, place = [norm], None, norm
    activation: tuple[str | None, Any] = None, 0.01
    reader = _only_reader(norm)
    if reader is not None and (addend := nodes.addend(reader, norm)) and _can_add(norm, reader):
        chain, residual, place = [norm, reader], addend, reader
        reader = _only_reader(reader)
    found = None if reader is None else nodes.activation(reader)
    if reader is not None and found and not (isinstance(found[1], Node) and found[1] > place):
        chain, activation = [*chain, reader], found
    input = _arranged_like(norm, arguments[0], place)
    call = ops.batch_norm.default, input, *arguments[1:], *activation, residual
    _replace(chain, nodes.insert(place, chain[-1], *call))


def _only_reader(node: Node) -> Node | None:
    """The one node that sees `node`'s value, if it runs in the same grad and autocast modes."""
    reader = node.next
    while reader not in node.users:
        if nodes.may_change_mode(reader):
            return None
        reader = reader.next
    if nodes.is_in_place(reader) and argument(reader, 0, "input") is node:
        # From here on, both name the same tensor.
        node.replace_all_uses_with(reader, delete_user_cb=lambda user: user is not reader)
    return reader if len(node.users) == 1 else None


def _can_add(norm: Node, add: Node) -> bool:
    """Whether `add` neither broadcasts nor promotes, and `norm` can wait until then."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    ours, theirs, total = value(norm), value(nodes.addend(add, norm)), value(add)
    if not (nodes.is_plain(theirs) and (theirs.dtype, theirs.device) == (ours.dtype, ours.device)):
        return False
    if not statically_known_true(sym_eq(tuple(ours.shape), tuple(theirs.shape))):
        return False
    if not statically_known_true(sym_eq(ours.stride(), total.stride())):
        return False
    operands = {nodes.storage(operand) for operand in norm.all_input_nodes} - {None}
    between = norm.next
    while between is not add:
        if any(nodes.storage(operand) in operands for operand in between.all_input_nodes):
            return False
        between = between.next
    return True


def _arranged_like(output: Node, input: Node, place: Node) -> Node:
    """Our output takes its input's strides, and a later view() may rely on stock's."""
    layout = nodes.layout_of(output)
    if layout is None or layout == nodes.layout_of(input):
        return input
    return nodes.insert(place, output, "contiguous", input, memory_format=layout)


def _replace(chain: list[Node], replacement: Node) -> None:
    for node in reversed(chain):
        node.replace_all_uses_with(replacement)
        node.graph.erase_node(node)
