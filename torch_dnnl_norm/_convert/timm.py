"""Adapters for timm."""

from typing import Any

from torch import Tensor

from .._core.routing import uses_kernels
from .adapter import Adapter
from .site import OwnSite, Site
from .torch_nn import run_stock_layer


def _norm_act_sites(layer: Any) -> tuple[OwnSite, ...]:
    return (OwnSite(layer, layer.act, (layer.drop,)),)


def _norm_act_forward(layer: Any, x: Tensor) -> Tensor:
    if not uses_kernels(x) or x.dim() != 4:
        return NotImplemented
    return _norm_act_sites(layer)[0].run_with(run_stock_layer, x)


def _last_site(block: Any, norm: Any, act: Any) -> Site:
    return Site(norm, act, (block.se, block.drop_path), adds=True, shortcut=block.downsample)


def _basic_block_sites(block: Any) -> tuple[Site, ...]:
    first = Site(block.bn1, block.act1, (block.drop_block,))
    return first, _last_site(block, block.bn2, block.act2)


def _basic_block_forward(block: Any, x: Tensor) -> Tensor:
    first, last = _basic_block_sites(block)
    return last.run(block.conv2(block.aa(first.run(block.conv1(x)))), x)


def _bottleneck_sites(block: Any) -> tuple[Site, ...]:
    second = Site(block.bn2, block.act2, (block.drop_block,))
    return Site(block.bn1, block.act1), second, _last_site(block, block.bn3, block.act3)


def _bottleneck_forward(block: Any, x: Tensor) -> Tensor:
    first, second, last = _bottleneck_sites(block)
    out = second.run(block.conv2(first.run(block.conv1(x))))
    return last.run(block.conv3(block.aa(out)), x)


def _resnet_sites(net: Any) -> tuple[Site, ...]:
    return (Site(net.bn1, net.act1),)


def _resnet_features(net: Any, x: Tensor) -> Tensor:
    x = net.maxpool(_resnet_sites(net)[0].run(net.conv1(x)))
    stages = [net.layer1, net.layer2, net.layer3, net.layer4]
    if net.grad_checkpointing:
        from timm.models.resnet import checkpoint_seq

        return checkpoint_seq(stages, x, flatten=True)
    for stage in stages:
        x = stage(x)
    return x


ADAPTERS = {
    "timm.layers.norm_act.BatchNormAct2d": Adapter(
        {"forward": _norm_act_forward}, {"forward": "b5a97ecf9afc"}, _norm_act_sites, is_norm=True
    ),
    "timm.models.resnet.BasicBlock": Adapter(
        {"forward": _basic_block_forward}, {"forward": "e8e8cfc7afc9"}, _basic_block_sites
    ),
    "timm.models.resnet.Bottleneck": Adapter(
        {"forward": _bottleneck_forward}, {"forward": "79d01819a6a1"}, _bottleneck_sites
    ),
    "timm.models.resnet.ResNet": Adapter(
        {"forward_features": _resnet_features}, {"forward_features": "c7e52148766e"}, _resnet_sites
    ),
}
