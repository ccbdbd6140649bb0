"""Adapters for torchvision."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from .._core.routing import uses_kernels
from .adapter import Adapter
from .site import Site
from .torch_nn import SEQUENTIAL, plain_layers, run_layers


def _run_frozen(
    layer: Any, x: Tensor, residual: Tensor | None, activation: Any, slope: float
) -> Tensor:
    mean, var, weight, bias = layer.running_mean, layer.running_var, layer.weight, layer.bias
    dtype = weight.dtype
    # Stock is plain arithmetic, which broadcasts, promotes and differentiates anything.
    if (
        x.dim() != 4
        or x.size(1) != weight.numel()
        or not (mean.dtype == var.dtype == bias.dtype == dtype)
        or torch.promote_types(x.dtype, dtype) != dtype
        or mean.requires_grad
        or var.requires_grad
    ):
        return NotImplemented
    return functional.batch_norm(
        *(x.to(dtype), mean, var, weight, bias, False, 0.0, layer.eps),
        activation=activation,
        negative_slope=slope,
        residual=residual,
    )


def _frozen_forward(layer: Any, x: Any) -> Any:
    return _run_frozen(layer, x, None, None, 0.01) if uses_kernels(x) else NotImplemented


def _basic_block_sites(block: Any) -> tuple[Site, ...]:
    relu = block.relu
    return Site(block.bn1, relu), Site(block.bn2, relu, adds=True, shortcut=block.downsample)


def _basic_block_forward(block: Any, x: Tensor) -> Tensor:
    first, last = _basic_block_sites(block)
    return last.run(block.conv2(first.run(block.conv1(x))), x)


def _bottleneck_sites(block: Any) -> tuple[Site, ...]:
    relu = block.relu
    last = Site(block.bn3, relu, adds=True, shortcut=block.downsample)
    return Site(block.bn1, relu), Site(block.bn2, relu), last


def _bottleneck_forward(block: Any, x: Tensor) -> Tensor:
    first, second, last = _bottleneck_sites(block)
    out = first.run(block.conv1(x))
    out = second.run(block.conv2(out))
    return last.run(block.conv3(out), x)


def _resnet_sites(net: Any) -> tuple[Site, ...]:
    return (Site(net.bn1, net.relu),)


def _resnet_forward(net: Any, x: Tensor) -> Tensor:
    x = _resnet_sites(net)[0].run(net.conv1(x))
    for stage in (net.maxpool, net.layer1, net.layer2, net.layer3, net.layer4, net.avgpool):
        x = stage(x)
    return net.fc(torch.flatten(x, 1))


def _dense_layer_sites(layer: Any) -> tuple[Site, ...]:
    return Site(layer.norm1, layer.relu1), Site(layer.norm2, layer.relu2)


def _dense_layer_bottleneck(layer: Any, inputs: list[Tensor]) -> Tensor:
    return layer.conv1(_dense_layer_sites(layer)[0].run(torch.cat(inputs, 1)))


def _dense_layer_forward(layer: Any, inputs: Any) -> Tensor:
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs
    checkpoints = layer.memory_efficient and layer.any_requires_grad(inputs)
    x = layer.call_checkpoint_bottleneck(inputs) if checkpoints else layer.bn_function(inputs)
    x = layer.conv2(_dense_layer_sites(layer)[1].run(x))
    return F.dropout(x, p=layer.drop_rate, training=layer.training) if layer.drop_rate > 0 else x


def _densenet_sites(net: Any) -> list[Site]:
    return [Site(last, None, inside=(net.features,)) for last in plain_layers(net.features)[-1:]]


def _densenet_forward(net: Any, x: Tensor) -> Tensor:
    sites = _densenet_sites(net)
    if not sites or sites[0].obstacle() is not None or not uses_kernels(x):
        return NotImplemented
    x = sites[0].run(run_layers(plain_layers(net.features)[:-1], x))
    return net.classifier(torch.flatten(F.adaptive_avg_pool2d(x, (1, 1)), 1))


def _basic_conv_sites(block: Any) -> tuple[Site, ...]:
    return (Site(block.bn, None),)


def _basic_conv_forward(block: Any, x: Tensor) -> Tensor:
    return _basic_conv_sites(block)[0].run(block.conv(x))


_BASIC_CONV = Adapter(
    {"forward": _basic_conv_forward}, {"forward": "2dc5dc12fc95"}, _basic_conv_sites
)

ADAPTERS = {
    "torchvision.ops.misc.FrozenBatchNorm2d": Adapter(
        {"forward": _frozen_forward}, {"forward": "8aeffc7e79e7"}, runner=_run_frozen, is_norm=True
    ),
    "torchvision.models.resnet.BasicBlock": Adapter(
        {"forward": _basic_block_forward}, {"forward": "5eda73b68d00"}, _basic_block_sites
    ),
    "torchvision.models.resnet.Bottleneck": Adapter(
        {"forward": _bottleneck_forward}, {"forward": "7abe22ac2407"}, _bottleneck_sites
    ),
    "torchvision.models.resnet.ResNet": Adapter(
        {"_forward_impl": _resnet_forward}, {"_forward_impl": "c569301cd2ea"}, _resnet_sites
    ),
    "torchvision.models.densenet._DenseLayer": Adapter(
        {"forward": _dense_layer_forward, "bn_function": _dense_layer_bottleneck},
        {"forward": "ef6bcb508fb4", "bn_function": "d67c6c8f4033"},
        _dense_layer_sites,
    ),
    "torchvision.models.densenet.DenseNet": Adapter(
        {"forward": _densenet_forward}, {"forward": "9e5123d5bd6a"}, _densenet_sites
    ),
    "torchvision.models.googlenet.BasicConv2d": _BASIC_CONV,
    "torchvision.models.inception.BasicConv2d": _BASIC_CONV,
    "torchvision.ops.misc.ConvNormActivation": SEQUENTIAL,
    "torchvision.ops.misc.Conv2dNormActivation": SEQUENTIAL,
    "torchvision.ops.misc.Conv3dNormActivation": SEQUENTIAL,
    "torchvision.ops.misc.MLP": SEQUENTIAL,
    "torchvision.models.densenet._Transition": SEQUENTIAL,
    "torchvision.models.regnet.SimpleStemIN": SEQUENTIAL,
    "torchvision.models.segmentation.deeplabv3.ASPPConv": SEQUENTIAL,
    "torchvision.models.segmentation.deeplabv3.DeepLabHead": SEQUENTIAL,
    "torchvision.models.segmentation.fcn.FCNHead": SEQUENTIAL,
}
