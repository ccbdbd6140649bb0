"""Models with GroupNorm or InstanceNorm: how much of each fuses, and its memory and step time."""

import importlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import memory, reach
from .models import LAYOUTS

MEASURED = ["UNet", "DynUNet", "UNet2DModel", "UNet2DModel, scale-shift"]


class WithArguments(nn.Module):
    """Gives a model its other inputs, such as a time step."""

    def __init__(self, model: nn.Module, *arguments: Tensor) -> None:
        super().__init__()
        self.model = model
        self.arguments = arguments

    def forward(self, x: Tensor) -> Any:
        return self.model(x, *(each.to(x) for each in self.arguments))


def _monai(name: str, *arguments: Any, **options: Any) -> nn.Module:
    return getattr(importlib.import_module("monai.networks.nets"), name)(*arguments, **options)


def _diffusers(name: str, *inputs: Tensor, **options: Any) -> nn.Module:
    return WithArguments(getattr(importlib.import_module("diffusers"), name)(**options), *inputs)


def _timm(name: str) -> nn.Module:
    return importlib.import_module("timm").create_model(name)


def _bit() -> nn.Module:
    transformers = importlib.import_module("transformers")
    return transformers.BitModel(transformers.BitConfig(depths=[1, 2, 2, 1]))


def _denoiser(**options: Any) -> nn.Module:
    return _diffusers(
        "UNet2DModel",
        torch.tensor(500),
        block_out_channels=(64, 128, 256),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        **options,
    )


def _conditional_denoiser() -> nn.Module:
    inputs = torch.tensor(500), torch.randn(2, 7, 32)
    options = {"block_out_channels": (32, 64, 64, 64), "cross_attention_dim": 32, "in_channels": 3}
    return _diffusers("UNet2DConditionModel", *inputs, **options)


def _autoencoder() -> nn.Module:
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    return _diffusers("AutoencoderKL", block_out_channels=(32, 64), **blocks)


def _medical_denoiser() -> nn.Module:
    levels = {"channels": (32, 64), "attention_levels": (False, True), "num_res_blocks": 1}
    model = _monai("DiffusionModelUNet", 2, 3, 3, **levels)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()  # Some start at zero, and so would the output.
    return WithArguments(model, torch.tensor([5, 500]))


def _dynunet(**options: Any) -> nn.Module:
    return _monai("DynUNet", 3, 1, 2, [3] * 4, [1, 2, 2, 2], [2, 2, 2], **options)


_VOLUME, _IMAGE = (2, 1, 64, 64, 64), (2, 3, 64, 64)
# How to build each, and its input's shape.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "UNet": (
        partial(_monai, "UNet", 3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2),
        _VOLUME,
    ),
    "DynUNet": (_dynunet, _VOLUME),
    "DynUNet, residual": (partial(_dynunet, res_block=True), _VOLUME),
    "BasicUNet": (partial(_monai, "BasicUNet"), _VOLUME),
    "SegResNet": (partial(_monai, "SegResNet"), _VOLUME),
    "DiffusionModelUNet": (_medical_denoiser, _IMAGE),
    "UNet2DModel": (_denoiser, _IMAGE),
    "UNet2DModel, scale-shift": (partial(_denoiser, resnet_time_scale_shift="scale_shift"), _IMAGE),
    "UNet2DConditionModel": (_conditional_denoiser, _IMAGE),
    "AutoencoderKL": (_autoencoder, _IMAGE),
    "resnet50_gn": (partial(_timm, "resnet50_gn"), _IMAGE),
    "resnetv2_50d_gn": (partial(_timm, "resnetv2_50d_gn"), _IMAGE),
    "efficientnet_b0_gn": (partial(_timm, "efficientnet_b0_gn"), _IMAGE),
    "Bit": (_bit, _IMAGE),
}


def models(names: list[str], side: int | None = None) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """With an input each, whose sides may be cut to `side`."""
    for name in names:
        torch.manual_seed(0)
        build, shape = MODELS[name]
        yield name, build().train(), torch.randn(*shape[:2], *(side or n for n in shape[2:]))


def run_reach(args: Namespace) -> dict:
    return reach.measure(models(args.only or list(MODELS), side=32))


def run(args: Namespace) -> dict:
    results = {}
    for name, model, x in models(args.only or MEASURED):
        for layout, order in LAYOUTS.items():
            order = torch.channels_last_3d if x.dim() == 5 and layout == "NHWC" else order
            x = x.to(args.device, memory_format=order)
            forwards = memory.variants(model.to(args.device, memory_format=order), x)
            results[f"{name}, {layout}"] = memory.measure(forwards, args)
    memory.print_figures("Float32 forward and backward at batch 2.", results)
    return results
