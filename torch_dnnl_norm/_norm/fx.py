"""What a layer needs to know while torch.fx traces it."""

from torch import nn
from torch.fx import Proxy, Tracer


def path_of(layer: nn.Module, input: Proxy) -> str | None:
    """The name of `layer` in the module that is being traced."""
    return input.tracer.path_of_module(layer) if isinstance(input.tracer, Tracer) else None
