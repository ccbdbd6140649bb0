"""``torch.compile(model, backend="dnnl_norm")``: our operators first, then Inductor.

A rewrite needs proof that it keeps the program's meaning, from what `effects` knows of each node.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch.fx import Graph, GraphModule

from .._core import library, routing, torch_private
from .._recompute import MARKER
from . import effects, nodes, registration
from .examples import correct_group_norms
from .fusion import fuse
from .layout import inductor_options, pool_channels_last, prefer_channels_last

# Higher-order operators that run their subgraphs as written. Others may transform them.
_PLAIN_REGIONS = (nodes.CHECKPOINT, "invoke_subgraph", "cond")
# The names of the nodes that begin functorch's transforms and forward-mode AD end with these.
_TRANSFORMS = ("enter_dual_level", "make_dual", "increment_nesting")


def backend(
    module: GraphModule,
    example_inputs: Sequence[object],
    mode: str | None = None,
    options: dict[str, object] | None = None,
) -> Callable[..., object]:
    """Compiles one of Dynamo's graphs. `mode` and `options` are Inductor's."""
    config, inductor = torch_private.inductor_config, torch_private.Inductor(mode, options, None)
    with config.patch(inductor.config):
        # Freezing folds BatchNorm into the convolution before it, which no kernel can beat.
        if not (config.freezing and not torch.is_grad_enabled()):
            # With fallback_random, dropout must draw eager mode's mask, which follows the layout.
            rewrite(module, config.layout_optimization and not config.fallback_random)
    inductor.config = inductor_options(module.graph) | inductor.config
    return inductor(module, example_inputs)


def rewrite(module: GraphModule, choose_layout: bool = True) -> None:
    """Puts our operators into `module` and its subgraphs, in place."""
    every_node = [
        node
        for part in module.modules()
        if isinstance(part, GraphModule)
        for node in part.graph.nodes
    ]
    if routing.is_transformed() or any(nodes.name(n).endswith(_TRANSFORMS) for n in every_node):
        return
    effects.distrust_reshaped(every_node)
    if not correct_group_norms(module):
        return
    for part in dict.fromkeys(_regions(module)):
        _gather_markers(part.graph)
        fuse(part.graph)
        if not any(map(nodes.is_ours, part.graph.nodes)):
            continue
        if choose_layout and part is module:
            prefer_channels_last(part.graph)
        pool_channels_last(part.graph)
        part.graph.lint()
        part.recompile()


def _gather_markers(graph: Graph) -> None:
    """One at the start says all that a recompute block's do, and comes between no two calls."""
    markers = graph.find_nodes(op="call_function", target=MARKER)
    for marker in markers[1:]:
        graph.erase_node(marker)
    if markers:
        first = next(node for node in graph.nodes if node.op != "placeholder")
        if first is not markers[0]:
            first.prepend(markers[0])


def _regions(module: GraphModule) -> Iterator[GraphModule]:
    yield module
    for node in module.graph.find_nodes(op="get_attr"):
        part = nodes.subgraph(node)
        if part is not None and all(nodes.name(u) in _PLAIN_REGIONS for u in node.users):
            yield from _regions(part)


def register(version: str) -> None:
    registration.register("dnnl_norm", backend)
    # The caches look a graph up by our public operators, but store calls of the private ones.
    registration.add_to_cache_keys("dnnl_norm", f"{version}+{library.OPERATORS_CHECKSUM}")
