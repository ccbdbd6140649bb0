"""Makes Inductor's choice of channels-last before autograd, where our operators can follow it.

Inductor runs convolutions channels-last, but hands a custom operator the strides that it had in
eager mode. In a planar model, that would copy each of our inputs, outputs and gradients. This is
step 5 of NOTE [The compile backend].
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from . import effects, nodes, norm_calls
from .nodes import argument, target, tensor

_SWITCHED = "dnnl_norm_channels_last"


@dataclass
class _Switched:
    """A tensor that may become channels-last, because a convolution before it does."""

    in_eager_mode: Tensor  # Its example, with the strides that the program expects.
    # Its producer, then the nodes that return it again, such as those that work in place.
    names: list[Node]
    # The nodes that need the old strides.
    readers: list[Node] = field(default_factory=list)

    def restore_strides(self, layout: torch.memory_format, accesses: effects.Accesses) -> None:
        """Gives the readers a copy in `layout`, which must not miss any write to the tensor."""
        source, *later = self.names
        writers = accesses.writers_after(source, source)
        last = max(writers, default=source)
        if set(writers) <= set(later) and self._can_copy_after(last):
            source, readers = last, self.readers
        else:  # No later place is safe, so copy at once, and have writers too use only the copy.
            readers, later = list(source.users), []
        copy = nodes.insert_copy(source.next, source, self.in_eager_mode, layout)
        for reader in readers:
            for name in (self.names[0], *later):
                reader.replace_input_with(name, copy)

    def _can_copy_after(self, last_write: Node) -> bool:
        """Whether no reader comes earlier, and the copy would be in the producer's grad mode."""
        node = self.names[0]
        while node is not last_write and effects.is_understood(node):
            node = node.next
        return node is last_write and self.readers[0] > last_write


def prefer_channels_last(graph: Graph) -> None:
    """Runs planar convolutions channels-last, with all that follows and accepts any strides.

    Other nodes, and the outputs, get a copy with the strides that they had.
    """
    _drop_idle_copies(graph)
    switched, accesses = _follow_convolutions(graph), effects.Accesses(graph)
    read = [each for node, each in switched.items() if node is each.names[0] and each.readers]
    layouts = [layout for each in read if (layout := nodes.layout_of(each.in_eager_mode))]
    if len(layouts) < len(read):  # Some reader expects strides that no memory format gives.
        return
    # Backward would read our copy of the input, and so miss a write that stock's backward sees.
    convolutions = [
        node
        for node in filter(_is_planar_convolution, switched)
        if not accesses.may_change_before_backward(node, argument(node, 0, "input"))
    ]
    for each, layout in zip(read, layouts, strict=True):
        each.restore_strides(layout, accesses)
    for node in switched:
        node.meta[_SWITCHED] = True
    for node in convolutions:
        if isinstance(input := argument(node, 0, "input"), Node):
            like = nodes.example(input)
            arranged = nodes.insert(node, like, "to", input, memory_format=torch.channels_last)
            node.replace_input_with(input, arranged)


def _drop_idle_copies(graph: Graph) -> None:
    """Removes each contiguous() that does nothing in eager mode. Now it would copy."""
    for node in graph.find_nodes(op="call_method", target="contiguous"):
        input = node.all_input_nodes[0]
        if tensor(node) is not None and effects.memories([node]) == effects.memories([input]):
            node.replace_all_uses_with(input)
            graph.erase_node(node)


def _follow_convolutions(graph: Graph) -> dict[Node, _Switched]:
    """Each node whose result turns channels-last if the planar convolutions do."""
    switched: dict[Node, _Switched] = {}
    for node in graph.nodes:
        if effects.reads_only_metadata(node):
            continue
        operands = [each for each in node.all_input_nodes if each in switched]
        result = tensor(node) if effects.takes_any_layout(node) else None
        if result is None:
            for operand in operands:
                switched[operand].readers.append(node)
            continue
        memory = effects.memories([node])
        same = next((n for n in node.all_input_nodes if effects.memories([n]) == memory), None)
        if same in switched:
            switched[node] = switched[same]
            switched[node].names.append(node)
        elif same is None and (operands or _is_planar_convolution(node)):
            switched[node] = _Switched(result, [node])
    return switched


def _is_planar_convolution(node: Node) -> bool:
    if target(node) is not torch.conv2d or (output := _image(node)) is None:
        return False
    if not output.is_contiguous():
        return False
    if output.device.type == "cpu":
        return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return output.device.type == "cuda" and output.element_size() == 2  # For the tensor cores.


def _image(node: object) -> Tensor | None:
    value = tensor(node)
    return value if value is not None and value.dim() == 4 else None


def _is_channels_last(node: Node, image: Tensor) -> bool:
    return _SWITCHED in node.meta or nodes.layout_of(image) == torch.channels_last


def pool_channels_last(graph: Graph) -> None:
    """Restates global average pools so that their gradients are channels-last, as their inputs are.

    Stock's gradient is planar, and our backward would have to transpose it.
    """
    for node in graph.find_nodes(op="call_function", target=F.adaptive_avg_pool2d):
        input, size = argument(node, 0, "input"), argument(node, 1, "output_size")
        image, result = _image(input), tensor(node)
        if image is None or result is None or image.dtype != result.dtype:
            continue
        if (
            size in (1, (1, 1), [1, 1])
            and isinstance(input, Node)
            and _is_channels_last(input, image)
        ):
            pixels = nodes.insert(node, image.permute(0, 2, 3, 1), "permute", input, 0, 2, 3, 1)
            means = nodes.insert(node, result.permute(0, 2, 3, 1), "mean", pixels, (1, 2), True)
            view = nodes.insert(node, result, "permute", means, 0, 3, 1, 2)
            # Autograd forbids some writes to a view, and stock's result is none. So copy it.
            layout = nodes.layout_of(result) if _SWITCHED not in node.meta else None
            copy = nodes.insert_copy(node, view, result, layout or torch.channels_last)
            node.replace_all_uses_with(copy)
            graph.erase_node(node)


def inductor_options(graph: Graph) -> dict[str, object]:
    """Holds Inductor's convolutions to the layout that most of our operators have."""
    images = {
        n: image for n in graph.nodes if norm_calls.is_ours(n) and (image := _image(n)) is not None
    }
    if not images:
        return {}
    planar = [n for n, image in images.items() if image.is_contiguous() and _SWITCHED not in n.meta]
    if 2 * len(planar) > len(images):
        return {"layout_optimization": False}
    # Unless it is forced, Inductor leaves backward planar, and copies around each depthwise
    # convolution there.
    return {"force_layout_optimization": True}
