"""Writes our layers into a torch.fx graph as standard operators and stock modules."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Graph, Proxy, Tracer

from . import _reference


def path_of(layer: nn.Module, input: Proxy) -> str | None:
    """The name of `layer` in the module that is being traced."""
    return input.tracer.path_of_module(layer) if isinstance(input.tracer, Tracer) else None


def batch_norm(
    layer: Any,
    input: Any,
    residual: Any = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    frozen: bool = False,
) -> Any:
    """A BatchNorm layer that reads its mode and buffers when the graph runs, not now."""
    create = input.tracer.create_proxy
    path = path_of(layer, input)

    def attribute(name: str) -> Any:
        if path is None:
            return getattr(layer, name)
        if name != "training" and getattr(layer, name) is None:
            return None
        return create("get_attr", f"{path}.{name}" if path else name, (), {})

    mean, var = attribute("running_mean"), attribute("running_var")
    counter, momentum = attribute("num_batches_tracked"), layer.momentum or 0.0
    training = False if frozen else True if mean is None else attribute("training")
    if counter is not None and not frozen and layer.track_running_stats:
        count = create("call_method", "add_", (counter, training * 1), {})
        if layer.momentum is None:
            momentum = 1.0 / count.clamp(min=1).item()
        else:  # Dead-code elimination would drop a count that nothing reads.
            momentum = create("call_function", operator.getitem, ((momentum, count), 0), {})
    elif mean is not None and not frozen:
        momentum = 0.0
    z = F.batch_norm(input, mean, var, layer.weight, layer.bias, training, momentum, layer.eps)
    if isinstance(residual, Proxy) and residual.node.op == "placeholder" and residual.node.args:
        # An optional argument of the traced module, which may turn out to be None.
        residual = create("call_method", "get", ({None: 0}, residual, residual), {})
    if residual is not None:
        z = (z + residual).type_as(z)
    return _reference.activate(z, activation, negative_slope)


def lrn(
    input: Any, size: int, alpha: float, beta: float, k: float, within: bool, convention: str
) -> Any:
    """The reference, for an input whose dtype and rank are not known yet."""
    x = input * input.new_ones(1, dtype=torch.float32)  # At least single precision.
    if within:  # Spatial axes of length 1 add nothing to a window. More than three raise.
        squares = (x * x).reshape((x.shape + (1, 1))[:5])  # noqa: RUF005
        total = _reference.window_sums(squares, 2, 5, size, convention).reshape(x.shape)
        mean = total / size ** (x.dim() - 2)
    else:
        mean = _reference.window_sums(x * x, 1, 2, size, convention) / size
    return (x * (k + alpha * mean).pow(-beta)).type_as(input)


def call_as(stock: type, layer: nn.Module, input: Proxy) -> Proxy:
    """Calls `layer` as a leaf, which the GraphModule will hold as an instance of `stock`."""
    graph = input.tracer.graph
    path = path_of(layer, input)
    assert path is not None

    def install(current: Any) -> "_StockLeaves":
        leaves = current if isinstance(current, _StockLeaves) else _StockLeaves(graph, current)
        leaves.classes[path] = type(layer), stock
        return leaves

    graph.on_generate_code(install)
    return input.tracer.create_proxy("call_module", path, (input,), {})


class _StockLeaves:
    """Gives a GraphModule stock twins of converted layers, with the same parameters and buffers.

    Code generation is the only point at which torch.fx shows us the module that it has built.
    """

    def __init__(self, graph: Graph, previous: Callable[[list[str]], list[str]] | None) -> None:
        self.graph = graph
        self.previous = previous
        self.classes: dict[str, tuple[type, type]] = {}

    def __reduce__(self) -> Any:
        # A copy or pickle of the graph comes with its twins, and keeps only the earlier hook.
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
                twin: Any = object.__new__(stock)
                vars(twin).update(vars(layer))
                setattr(parent, name, twin)
        return self.previous(body) if self.previous else body
