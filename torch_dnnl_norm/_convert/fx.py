"""Has torch.fx keep a converted layer as a leaf of its stock class."""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Graph, Proxy

from .._batch_norm.fx import trace_layer
from .._core.torch_private import BatchNormBase, InstanceNormBase, is_hooked
from .._group_norm.fx import trace_layer as trace_groups
from .._norm.fx import path_of
from .._overlay import change_setting, copy_settings, has_foreign
from .running.derivation import Derivation


def is_leaf(cls: type) -> bool:
    """Whether torch.fx records a call of such a module, and does not trace into it."""
    return cls.__module__.startswith("torch.nn.") and not issubclass(cls, nn.Sequential)


def hide_from_fx(cls: type) -> dict[str, Any]:
    """The attributes that have torch.fx call a layer. It would keep a leaf itself in its result."""
    return {"__module__": __name__} if is_leaf(cls) else {}


def trace_leaf(layer: nn.Module, input: Proxy) -> Proxy | None:
    """What torch.fx would have recorded for a stock layer. None to trace its forward."""
    if not is_leaf(type(layer)):
        return None
    # The tracer has already recorded any hooks, which a call to the module would run again.
    path = path_of(layer, input)
    if path and not is_hooked(layer) and not has_foreign(layer, "forward"):
        return _call_as_stock(path, input)
    if isinstance(layer, InstanceNormBase):
        return trace_groups(layer, input)
    return trace_layer(layer, input) if isinstance(layer, BatchNormBase) else None


def _call_as_stock(path: str, input: Proxy) -> Proxy:
    """Calls a layer as a leaf, of which the GraphModule will hold a stock copy."""
    graph = input.tracer.graph

    def install(current: Any) -> "_StockLeaves":
        leaves = current if isinstance(current, _StockLeaves) else _StockLeaves(graph, current)
        leaves.paths.add(path)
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
        self.paths: set[str] = set()

    def __reduce__(self) -> Any:
        # A copy or pickle of the graph comes with its copies, and keeps only the earlier hook.
        return operator.getitem, ((self.previous,), 0)

    def __call__(self, body: list[str]) -> list[str]:
        owner = self.graph.owning_module
        for path in self.paths:
            *prefix, name = path.split(".")
            parent: Any = owner
            for step in prefix:
                parent = getattr(parent, step, None)
            layer = getattr(parent, name, None)
            # Any other parent is shared with the original model, which must stay as it is.
            if layer is None or not (parent is owner or type(parent) is nn.Module):
                continue
            if Derivation.of(layer) is not None:
                leaf: Any = object.__new__(type(layer))
                vars(leaf).update(vars(layer))
                copy_settings(layer, leaf)
                change_setting(leaf, Derivation, None)  # type: ignore[type-abstract]
                setattr(parent, name, leaf)
        return self.previous(body) if self.previous else body
