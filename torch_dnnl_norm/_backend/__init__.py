"""``torch.compile(model, backend="dnnl_norm")``: our operators first, then Inductor."""

import sys
from typing import Any

import torch
from torch.fx import GraphModule

from .fusion import fuse, is_replaceable
from .layout import inductor_options, pool_channels_last, prefer_channels_last

_NAME = "dnnl_norm"


def backend(
    module: GraphModule,
    example_inputs: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Compiles one of Dynamo's graphs. `mode` and `options` are Inductor's."""
    from torch._inductor import config

    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    with config.patch(inductor.config):
        # Freezing folds BatchNorm into the convolution before it, which no kernel can beat.
        if not (config.freezing and not torch.is_grad_enabled()):
            rewrite(module, config.layout_optimization)
    inductor.config = inductor_options(module.graph) | inductor.config
    return inductor(module, example_inputs)


def rewrite(module: GraphModule, choose_layout: bool = True) -> None:
    """Puts our operators into `module` and its subgraphs, in place."""
    for part in module.modules():
        if not isinstance(part, GraphModule) or not is_replaceable(part.graph):
            continue
        if choose_layout and part is module:
            prefer_channels_last(part.graph)
        fuse(part.graph)
        pool_channels_last(part.graph)
        part.graph.lint()
        part.recompile()


def register() -> None:
    """Makes the name work without the entry point, as in a checkout, if Dynamo is loaded."""
    registry = sys.modules.get("torch._dynamo.backends.registry")
    # If Dynamo already lists the name, it may be loading the entry point right now.
    if registry is not None and _NAME not in registry._BACKENDS:
        registry.register_backend(backend, name=_NAME)
