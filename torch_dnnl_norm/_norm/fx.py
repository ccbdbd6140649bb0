"""What a layer needs to know while torch.fx traces it."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Proxy, Tracer


def path_of(layer: nn.Module, input: Proxy) -> str | None:
    """The name of `layer` in the module that is being traced."""
    return input.tracer.path_of_module(layer) if isinstance(input.tracer, Tracer) else None


def attribute(layer: nn.Module, name: str, input: Proxy) -> Any:
    """As the graph will find it when it runs."""
    path = path_of(layer, input)
    if path is None or getattr(layer, name) is None:
        return getattr(layer, name)
    return input.tracer.create_proxy("get_attr", f"{path}.{name}" if path else name, (), {})


def or_else(argument: Any, neutral: Callable[[], Any]) -> Any:
    """For an optional argument of the traced module, which may turn out to be None."""
    if not (
        isinstance(argument, Proxy) and argument.node.op == "placeholder" and argument.node.args
    ):
        return argument
    return argument.tracer.create_proxy(
        "call_method", "get", ({None: neutral()}, argument, argument), {}
    )
