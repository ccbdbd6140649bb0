"""The models on which `recompute` is measured beyond BatchNorm's, each with its input."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

_TOKENS = 256


class Workload(NamedTuple):
    model: nn.Module
    input: Tensor
    block: str | None  # The name of the class that checkpointing would wrap.


def _images(name: str, batch: int, side: int, block: str) -> Workload:
    from torchvision.models import get_model

    return Workload(get_model(name), torch.randn(batch, 3, side, side), block)


def _timm(name: str, block: str) -> Workload:
    import timm

    return Workload(timm.create_model(name), torch.randn(4, 3, 224, 224), block)


def _text(model: nn.Module, batch: int, block: str) -> Workload:
    return Workload(model, torch.randint(1000, (batch, _TOKENS)), block)


def _bert() -> Workload:
    from transformers import BertConfig, BertModel

    config = BertConfig(
        num_hidden_layers=4, hidden_size=384, num_attention_heads=6, intermediate_size=1536
    )
    return _text(BertModel(config), 8, "BertLayer")


def _gpt2() -> Workload:
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(n_layer=4, n_embd=384, n_head=6, use_cache=False)
    return _text(GPT2Model(config), 8, "GPT2Block")


def _llama_with_lora() -> Workload:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        num_hidden_layers=6,
        hidden_size=576,
        num_attention_heads=9,
        num_key_value_heads=3,
        intermediate_size=1536,
        use_cache=False,
    )
    lora = LoraConfig(target_modules="all-linear", lora_dropout=0.05)
    return _text(get_peft_model(LlamaModel(config), lora), 4, "LlamaDecoderLayer")


def _swin_unetr() -> Workload:
    """A three-dimensional U-Net whose encoder has windowed attention."""
    from monai.networks.nets import SwinUNETR

    model = SwinUNETR(in_channels=1, out_channels=2, feature_size=24)
    return Workload(model, torch.randn(1, 1, 64, 64, 64), "SwinTransformerBlock")


class UnrolledLSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(width, width)

    def forward(self, sequence: Tensor) -> Tensor:
        state = self.cell(sequence[0])
        for x in sequence[1:]:
            state = self.cell(x, state)
        return state[0]


BUILDERS: dict[str, Callable[[], Workload]] = {
    "vit_small": partial(_timm, "vit_small_patch16_224", "Block"),
    "convnext_tiny": partial(_timm, "convnext_tiny", "ConvNeXtBlock"),
    "swin_tiny": partial(_timm, "swin_tiny_patch4_window7_224", "SwinTransformerBlock"),
    "bert": _bert,
    "gpt2": _gpt2,
    "llama_lora": _llama_with_lora,
    "resnet18": partial(_images, "resnet18", 8, 224, "BasicBlock"),
    "swin_unetr": _swin_unetr,
    # Steps so small that the cost of watching each operator shows.
    "mobilenet_v2_small": partial(_images, "mobilenet_v2", 2, 64, "InvertedResidual"),
    "lstm": lambda: Workload(UnrolledLSTM(128), torch.randn(50, 16, 128), None),
}


def build(name: str) -> Workload:
    torch.manual_seed(0)
    workload = BUILDERS[name]()
    workload.model.train()
    return workload
