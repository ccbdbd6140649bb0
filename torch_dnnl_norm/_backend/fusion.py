"""Replaces each stock norm, and the calls that follow it, with one call of our operator.

These are steps 3 and 4 of NOTE [The compile backend].
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from .._core.activations import DEFAULT_SLOPE, Activation
from .._norm import modulation, saving
from . import effects, nodes, norm_calls
from .effects import Accesses, may_overlap, memories
from .nodes import argument, target, tensor
from .norm_calls import NormCall


@dataclass(frozen=True)
class _Chain:
    """A norm and the calls after it, which one call of our operator replaces."""

    call: NormCall
    members: tuple[Node, ...]  # The norm comes first, and each other reads the one before it.
    place: Node  # Where our operator will run: at the last member that is no activation.
    scale: Node | None = None
    shift: Node | None = None
    addends: tuple[Node, ...] = ()
    activation: Activation | None = None
    slope: Argument = DEFAULT_SLOPE
    activates_in_place: bool = False

    @property
    def norm(self) -> Node:
        return self.members[0]

    def through(self, node: Node) -> "_Chain":
        return replace(self, members=(*self.members, node), place=node)


def fuse(graph: Graph) -> None:
    accesses = Accesses(graph)
    ours = set(filter(norm_calls.is_ours, graph.nodes))
    for node in list(graph.nodes):
        call = norm_calls.replaceable(node)
        if call is None or not _treats_statistics_alike(node, call, accesses, ours):
            continue
        chain = _Chain(call, (node,), node)
        if call.kind.takes_modulation:
            chain = _with_shift(_with_scale(chain, accesses))
        if call.kind.takes_epilogue:
            chain = _with_activation(_with_addends(chain), accesses)
        if _replace(chain, accesses):
            ours.add(node)  # `accesses` still knows the call by this node.


def _treats_statistics_alike(
    norm: Node, call: NormCall, accesses: Accesses, ours: set[Node]
) -> bool:
    """Whether no program could tell our use of the running statistics from stock's."""
    if not effects.written(norm).isdisjoint(memories([call.input, *call.parameters])):
        return False
    if not call.kind.saves_statistics:
        return True
    if call.may_update:
        # Stock updates them without advancing their version counters. A compiled update of ours may
        # advance those, and then a stock call that has saved the statistics raises in backward.
        return all(user in ours for user in accesses.users(*call.statistics) if user < norm)
    # Stock's backward would read their new values, and ours has a copy of the old ones.
    return not accesses.may_change_before_backward(norm, *call.statistics)


# Each of these gives back the chain as it was, unless it can safely grow.


def _with_scale(chain: _Chain, accesses: Accesses) -> _Chain:
    reader = _only_reader(chain.place)
    if reader is None or (scale := nodes.factor(reader, chain.place)) is None:
        return chain
    values, output = tensor(scale), tensor(chain.norm)
    if values is None or output is None or not modulation.is_scale(values, output):
        return chain
    longer = replace(chain.through(reader), scale=scale)
    return longer if _can_wait(chain, reader, scale) and _keeps_safely(longer, accesses) else chain


def _with_shift(chain: _Chain) -> _Chain:
    reader = _only_reader(chain.place)
    if reader is None or (shift := nodes.addend(reader, chain.place)) is None:
        return chain
    values, output = tensor(shift), tensor(chain.norm)
    if values is None or output is None or not _can_wait(chain, reader, shift):
        return chain
    fits = modulation.is_shift(values, output, follows_scale=chain.scale is not None)
    return replace(chain.through(reader), shift=shift) if fits else chain


def _with_addends(chain: _Chain) -> _Chain:
    while (reader := _only_reader(chain.place)) and (addend := nodes.addend(reader, chain.place)):
        if not (_are_alike(chain.norm, addend) and _can_wait(chain, reader, addend)):
            break
        chain = replace(chain.through(reader), addends=(*chain.addends, addend))
    return chain


def _with_activation(chain: _Chain, accesses: Accesses) -> _Chain:
    reader = _only_reader(chain.place)
    if reader is None or (found := nodes.activation(reader)) is None:
        return chain
    name, slope, in_place = found
    if isinstance(slope, Node) and slope >= chain.place:  # It does not exist yet at that place.
        return chain
    takes_slope = (
        _can_take_slopes(chain, reader, slope) if name == "prelu" else nodes.is_number(slope)
    )
    if not (takes_slope and _are_alike(chain.norm, reader)):
        return chain
    members = *chain.members, reader
    longer = replace(
        chain, members=members, activation=name, slope=slope, activates_in_place=in_place
    )
    return longer if _keeps_safely(longer, accesses) else chain


# Whether forward computes the same.


def _between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def _only_reader(node: Node) -> Node | None:
    """The one node that sees `node`'s value, if it runs in the same grad and autocast modes."""
    reader = min(node.users, default=None)
    if reader is None or not all(map(effects.is_understood, [*_between(node, reader), reader])):
        return None
    if effects.is_in_place(reader) and argument(reader, 0, "input") is node:
        # Later users of `node` see what `reader` wrote, so they may as well name `reader`.
        node.replace_all_uses_with(reader, delete_user_cb=lambda user: user is not reader)
    return reader if len(node.users) == 1 else None


def _are_alike(first: Node, second: Node) -> bool:
    """Whether their tensors have one shape, dtype and device."""
    one, other = tensor(first), tensor(second)
    if one is None or other is None or (one.dtype, one.device) != (other.dtype, other.device):
        return False
    return nodes.always_equal(one.shape, other.shape)


def _can_wait(chain: _Chain, step: Node, operand: Node) -> bool:
    """Whether the chain can run as late as `step`, which combines its result with `operand`.

    The step's result must be laid out as the norm's. Nothing on the way may write to what the chain
    reads, or use the running statistics that it has yet to update.
    """
    output, result = tensor(chain.norm), tensor(step)
    if output is None or result is None or not _are_alike(chain.norm, step):
        return False
    if not nodes.always_equal(output.stride(), result.stride()):
        return False
    read = memories([*chain.norm.all_input_nodes, *chain.addends, chain.scale, chain.shift])
    updated = effects.written(chain.norm)
    return not may_overlap(updated, memories([operand])) and not any(
        may_overlap(effects.written(node), read)
        or may_overlap(memories(node.all_input_nodes), updated)
        for node in _between(chain.place, step)
    )


def _can_take_slopes(chain: _Chain, prelu: Node, slopes: Argument) -> bool:
    """Whether our operator takes their dtype, and nothing writes to them from the norm on."""
    output, values = tensor(chain.norm), tensor(slopes)
    if output is None or values is None or slopes is chain.norm:
        return False
    if values.dtype not in (output.dtype, torch.promote_types(output.dtype, torch.float32)):
        return False
    earlier = chain.norm, *_between(chain.norm, prelu)
    return not any(may_overlap(effects.written(node), memories([slopes])) for node in earlier)


# Whether backward computes the same.


def _keeps_safely(chain: _Chain, accesses: Accesses) -> bool:
    """Whether all that our backward would read stays as it is, and takes no more than stock's."""
    if not nodes.needs_gradient(chain.members[-1]):
        return True
    call = chain.call
    copies_weight = chain.scale is not None or saving.rebuilds_argument(chain.activation)
    if copies_weight and accesses.writers_after(chain.place, call.weight):
        return False  # Stock's backward would read the new weight, and ours the old one.
    extras = saving.extras(
        chain.activation,
        in_place=chain.activates_in_place,
        has_residual=bool(chain.addends),
        scale_needs_grad=chain.scale is not None and nodes.needs_gradient(chain.scale),
        stock_has_input=saving.stock_saves_input(
            nodes.example_tensor(call.input), tensor(call.weight)
        ),
    )
    kept = [call.input] if extras.input else []
    if extras.residual and len(chain.addends) == 1:  # The sum of several is a tensor of our own.
        kept += chain.addends
    return not extras.outweigh_stock and all(_stays(each, chain.place, accesses) for each in kept)


def _stays(operand: Argument, place: Node, accesses: Accesses) -> bool:
    """Whether neither the graph nor its caller may overwrite `operand` after `place`."""
    if not isinstance(operand, Node) or accesses.writers_after(place, operand):
        return False
    if accesses.is_seen_outside(operand):
        return any(_is_saved_by(user, operand) for user in operand.users)
    # A compiler drops a copy that changes nothing, and then keeps its source instead.
    return all(_stays(each, place, accesses) for each in effects.possible_sources(operand))


def _is_saved_by(user: Node, operand: Node) -> bool:
    """Whether the backward of `user` reads `operand` anyway, so no program may overwrite it."""
    if argument(user, 0, "input") is not operand or not nodes.needs_gradient(user):
        return False
    if norm_calls.is_ours(user) and (call := norm_calls.norm_call(user)) is not None:
        return saving.needs_grad(tensor(call.weight))
    input, output = tensor(operand), tensor(user)
    if target(user) is not torch.conv2d or input is None or output is None:
        return False
    is_cast = input.dtype != output.dtype  # Under autocast. Then the convolution saves the cast.
    return not is_cast and saving.needs_grad(tensor(argument(user, 1, "weight")))


# The rewrite.


def _replace(chain: _Chain, accesses: Accesses) -> bool:
    """Returns False, and changes nothing, if our result could not have stock's strides.

    A later view() may rely on those. Our operator gives its result its input's dtype and strides,
    so the input is cast or copied where stock's result differs.
    """
    input, place = chain.call.input, chain.place
    source, result = tensor(input), tensor(chain.members[-1])
    assert isinstance(input, Node) and source is not None and result is not None
    layout = nodes.layout_of(result)
    if layout is None and not nodes.always_equal(source.stride(), result.stride()):
        return False
    needs_copy = layout != nodes.layout_of(source)
    if needs_copy and accesses.may_change_before_backward(chain.norm, input):
        return False
    if source.dtype != result.dtype:  # Autocast widens stock's LRN, and on CUDA its GroupNorm.
        input = nodes.insert(place, source.to(result.dtype), "to", input, result.dtype)
    if layout is not None and needs_copy:
        input = nodes.insert_copy(place, input, result, layout)

    kind = chain.call.kind
    arguments = list((chain.call.arguments | {"input": input}).values())
    if kind.takes_epilogue:
        slope, slopes = (0.0, chain.slope) if chain.activation == "prelu" else (chain.slope, None)
        arguments += chain.activation, slope, _sum_of_addends(chain), slopes
    if kind.takes_modulation:
        arguments += (_for_each_cell(each, input, place) for each in (chain.scale, chain.shift))
    replacement = nodes.insert(place, result, kind.operator, *arguments)
    for node in reversed(chain.members):
        node.replace_all_uses_with(replacement)
        node.graph.erase_node(node)
    return True


def _sum_of_addends(chain: _Chain) -> Node | None:
    total = next(iter(chain.addends), None)
    for addend in chain.addends[1:]:
        example = nodes.example_tensor(total) + nodes.example_tensor(addend)
        total = nodes.insert(chain.place, example, operator.add, total, addend)
    return total


def _for_each_cell(operand: Node | None, input: Node, place: Node) -> Node | None:
    """A scale or a shift with the first two axes of `input`, as our operators take it."""
    if operand is None:
        return None
    values, x = nodes.example_tensor(operand), nodes.example_tensor(input)
    if values.dim() == x.dim() and nodes.always_equal(values.shape[:2], x.shape[:2]):
        return operand
    samples = nodes.insert(place, x.size(0), "size", input, 0)
    channels = nodes.insert(place, x.size(1), "size", input, 1)
    rows = values.reshape(-1, x.size(1))
    flat = nodes.insert(place, rows, "reshape", operand, -1, channels)
    return nodes.insert(place, rows.expand(x.size(0), -1), "expand", flat, samples, -1)
