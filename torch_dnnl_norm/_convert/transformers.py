"""Adapters for the ResNet of Hugging Face's transformers."""

from typing import Any

from torch import Tensor

from .._core.routing import uses_kernels
from .adapter import Adapter
from .classes import adapter_in_use
from .site import Site
from .torch_nn import plain_layers, run_layers


def _conv_layer_sites(layer: Any) -> tuple[Site, ...]:
    return (Site(layer.normalization, layer.activation),)


def _conv_layer_forward(layer: Any, x: Tensor) -> Tensor:
    return _conv_layer_sites(layer)[0].run(layer.convolution(x))


def _block_sites(block: Any) -> list[Site]:
    """The block's add and activation follow the norm of its last convolution layer."""
    return [
        Site(
            *(last.normalization, block.activation, (last.activation,), (block.layer, last)),
            adds=True,
            shortcut=block.shortcut,
        )
        for last in plain_layers(block.layer)[-1:]
        if adapter_in_use(last) is _CONV_LAYER
    ]


def _block_forward(block: Any, x: Tensor) -> Tensor:
    sites = _block_sites(block)
    if not sites:
        return NotImplemented
    site, residual = sites[0], x
    fuses = site.obstacle() is None and uses_kernels(x)
    if site.shortcut_always_first():
        residual, site.shortcut = block.shortcut(x), None
        if not fuses:
            return block.activation(block.layer(x).add_(residual))
    elif not fuses:
        return NotImplemented
    layers = plain_layers(block.layer)
    return site.run(layers[-1].convolution(run_layers(layers[:-1], x)), residual)


_CONV_LAYER = Adapter(
    {"forward": _conv_layer_forward}, {"forward": "93fe7e9bebae"}, _conv_layer_sites
)
_BLOCK = Adapter({"forward": _block_forward}, {"forward": "7c56ae596e6d"}, _block_sites)

ADAPTERS = {
    "transformers.models.resnet.modeling_resnet.ResNetConvLayer": _CONV_LAYER,
    "transformers.models.resnet.modeling_resnet.ResNetBasicLayer": _BLOCK,
    "transformers.models.resnet.modeling_resnet.ResNetBottleNeckLayer": _BLOCK,
}
