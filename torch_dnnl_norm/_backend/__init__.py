"""``torch.compile(model, backend="dnnl_norm")``: our operators first, then Inductor.

NOTE [The compile backend]

Dynamo hands a backend an FX graph of the calls that the program made, before autograd has seen
them. Each node carries an example: a fake tensor with the sizes, strides and storage of its result.
We rewrite that graph, and pass it on to Inductor. For a residual block, this

    y = torch.conv2d(x, w)
    z = F.batch_norm(y, mean, var, weight, bias, True, 0.1, 1e-5)
    z += x
    return F.relu(z)

becomes

    y = torch.conv2d(x.to(memory_format=torch.channels_last), w)
    z = dnnl_norm.batch_norm(y, mean, var, weight, bias, True, 0.1, 1e-5, "relu", 0.01, x, None)
    return z.clone(memory_format=torch.contiguous_format)

The graph still has the program's views, writes in place and changes of mode. So each rewrite needs
proof that it keeps the program's meaning, and without proof the calls stay as they are.

1. `effects` says what each node may write to. Two nodes are aliases if their examples share a
   storage. A call that it does not know may write to all that it is given, and change any mode.
2. Some examples are wrong. `effects.distrust_reshaped` marks those of tensors that change shape in
   place, and `examples` corrects the strides that Dynamo records after a stock GroupNorm.
3. `norm_calls` finds each stock norm that our operator accepts. From there `fusion` follows the one
   reader of each result, through a scale, a shift, adds and an activation. The fused call runs
   where the last add or product was, so the norm may run later than it was written. Above, nothing
   may write to `y` or read `mean` between the norm and the add.
4. The fused call's backward may read tensors that stock's would not: with SiLU in place of ReLU
   above, it would read `x`. `fusion` takes such a step only if no one may overwrite that tensor.
5. Inductor would run the convolutions channels-last, and copy around each operator of ours. So
   `layout` makes that choice first, in the graph, and restores the strides where they could show.
6. Inductor compiles the rest. It calls our operators as they are, forward and backward.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch.fx import GraphModule

from .._core import library, routing, torch_private
from . import effects, nodes, norm_calls, registration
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
            # fallback_random promises eager mode's dropout masks, and those depend on the layout.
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
        fuse(part.graph)
        if not any(map(norm_calls.is_ours, part.graph.nodes)):
            continue
        if choose_layout and part is module:
            prefer_channels_last(part.graph)
        pool_channels_last(part.graph)
        part.graph.lint()
        part.recompile()


def _regions(module: GraphModule) -> Iterator[GraphModule]:
    """The graph, and each subgraph that we may rewrite too."""
    yield module
    for node in module.graph.find_nodes(op="get_attr"):
        part = nodes.subgraph(node)
        if part is not None and all(nodes.name(u) in _PLAIN_REGIONS for u in node.users):
            yield from _regions(part)


def register(version: str) -> None:
    registration.register("dnnl_norm", backend)
    # Inductor's caches look a graph up by our public operators, but the code that they store calls
    # our private ones. So code that another version of this package has stored must not be found.
    registration.add_to_cache_keys("dnnl_norm", f"{version}+{library.OPERATORS_CHECKSUM}")
