"""Has torch.fx keep a converted layer as a leaf of its stock class."""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Graph, Proxy

from .._batch_norm.fx import path_of, trace_layer
from .._core.torch_private import BatchNormBase, is_hooked


def trace_leaf(stock: type, layer: nn.Module, input: Proxy) -> Proxy | None:
    """What torch.fx would have recorded for a `stock` layer. None to trace its forward."""
    # The tracer has already recorded any hooks, which a call to the module would run again.
    if (path := path_of(layer, input)) and not is_hooked(layer) and "forward" not in vars(layer):
        return _call_as(stock, layer, path, input)
    return trace_layer(layer, input) if isinstance(layer, BatchNormBase) else None


def _call_as(stock: type, layer: nn.Module, path: str, input: Proxy) -> Proxy:
    """Calls `layer` as a leaf, which the GraphModule will hold as an instance of `stock`."""
    graph = input.tracer.graph

    def install(current: Any) -> "_StockLeaves":
        leaves = current if isinstance(current, _StockLeaves) else _StockLeaves(graph, current)
        leaves.classes[path] = type(layer), stock
        return leaves

    graph.on_generate_code(install)
    return input.tracer.create_proxy("call_module", path, (input,), {})


class _StockLeaves:
    """Gives a GraphModule stock copies of converted layers, with the same parameters and buffers.

    Code generation is the only point at which torch.fx shows us the module that it has built.
    """

    def __init__(self, graph: Graph, previous: Callable[[list[str]], list[str]] | None) -> None:
        self.graph = graph
        self.previous = previous
        self.classes: dict[str, tuple[type, type]] = {}

    def __reduce__(self) -> Any:
        # A copy or pickle of the graph comes with its copies, and keeps only the earlier hook.
        return operator.getitem, ((self.previous,), 0)

    def __call__(self, body: list[str]) -> list[str]:
        owner = self.graph.owning_module
        for path, (converted, stock) in self.classes.items():
            *prefix, name = path.split(".")
            parent: Any = owner
            for step in prefix:
                parent = getattr(parent, step, None)
            layer = getattr(parent, name, None)
            # Any other parent is shared with the original model, which must stay as it is.
            if type(layer) is converted and (parent is owner or type(parent) is nn.Module):
                leaf: Any = object.__new__(stock)
                vars(leaf).update(vars(layer))
                setattr(parent, name, leaf)
        return self.previous(body) if self.previous else body
