"""Varied public architectures with random weights, and one written by hand."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

TORCHVISION = [
    *("resnet50", "resnext50_32x4d", "densenet121", "mobilenet_v2", "mobilenet_v3_large"),
    *("efficientnet_b0", "efficientnet_v2_s", "shufflenet_v2_x1_0", "mnasnet1_0", "vgg11_bn"),
    *("regnet_y_400mf", "googlenet", "maxvit_t", "lraspp_mobilenet_v3_large"),
]
TIMM = [
    *("resnet26d", "seresnet18", "res2net50_26w_4s", "resnest14d", "resnetv2_50", "dla34"),
    *("hrnet_w18_small", "repvgg_a0", "ghostnet_100", "rexnet_100", "cspdarknet53", "xception41"),
    *("ese_vovnet19b_dw", "mobilenetv4_conv_small", "mobileone_s0", "fastvit_t8", "hgnetv2_b0"),
    *("efficientvit_b0", "tf_efficientnet_lite0", "dpn68", "selecsls42b", "legacy_xception"),
]
TRANSFORMERS = [
    *("ResNet", "RegNet", "MobileNetV1", "MobileNetV2", "MobileViT", "MobileViTV2"),
    *("EfficientNet", "SwiftFormer"),
]
ULTRALYTICS = ["yolov5n", "yolov8n", "yolov9t", "yolov10n", "yolo11n", "yolov8n-seg"]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride != 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        out = F.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += self.shortcut(x)
        return F.relu(out)


class ResNet20(nn.Module):
    """As tutorials write it, for images of 32 x 32."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        widths = [16] * 4 + [32] * 3 + [64] * 3
        self.blocks = nn.Sequential(*(Block(i, o, o // i) for i, o in pairwise(widths)))
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        out = self.blocks(F.relu(self.bn(self.conv(x))))
        return self.linear(out.mean((2, 3)))


def _torchvision(name: str) -> nn.Module:
    from torchvision.models import get_model

    options = {"googlenet": {"init_weights": False}, "lraspp": {"weights_backbone": None}}
    return get_model(name, **options.get(name.split("_")[0], {}))


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def _transformers(name: str) -> nn.Module:
    import transformers

    smaller = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    config = getattr(transformers, f"{name}Config")(**(smaller if name == "EfficientNet" else {}))
    return getattr(transformers, f"{name}Model")(config)


def _ultralytics(name: str) -> nn.Module:
    os.environ["YOLO_OFFLINE"] = "1"
    from ultralytics.nn import tasks

    kind = tasks.SegmentationModel if name.endswith("-seg") else tasks.DetectionModel
    return kind(f"{name}.yaml", verbose=False)


@cache
def builders() -> dict[str, Callable[[], nn.Module]]:
    """Those of the libraries that are installed. Ultralytics, under the AGPL, is optional."""
    libraries = {
        "torchvision": (_torchvision, TORCHVISION),
        "timm": (_timm, TIMM),
        "transformers": (_transformers, TRANSFORMERS),
        "ultralytics": (_ultralytics, ULTRALYTICS),
    }
    found: dict[str, Callable[[], nn.Module]] = {"resnet20": ResNet20}
    for library, (make, names) in libraries.items():
        if importlib.util.find_spec(library) is None:
            print(f"{library} is not installed, so its models are left out")
        else:
            found |= {name: partial(make, name) for name in names}
    return found


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    return builders()[name]().train()


def models(names: list[str] | None) -> Iterator[tuple[str, nn.Module]]:
    """Each of `names` that is at hand, or else all."""
    available = builders()
    for name in names or available:
        if name in available:
            yield name, build(name)


def outputs(result: Any) -> list[Tensor]:
    return [y for y in tree_leaves(result) if isinstance(y, Tensor) and y.is_floating_point()]


def loss(result: Any) -> Tensor:
    return torch.stack([y.square().mean() for y in outputs(result)]).sum()
