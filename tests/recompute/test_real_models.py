"""Small models from public libraries keep every bit under `recompute`, and hold less."""

import contextlib
import copy
import functools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from benchmarks import zoo
from benchmarks.memory import allocations

from support.ranks import Ranks

transformers = pytest.importorskip("transformers")
same_bits = partial(assert_close, rtol=0, atol=0)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}


def tokens():
    return (torch.randint(50, (4, 48)),)


def images(side=32):
    return (torch.randn(2, 3, side, side),)


def bert():
    return transformers.BertModel(transformers.BertConfig(intermediate_size=128, **SIZES)), tokens()


def gpt2():
    config = transformers.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **SIZES)
    return transformers.GPT2Model(config), tokens()


def llama_with_lora(kind="LlamaModel"):
    sizes = {"intermediate_size": 96, "num_key_value_heads": 1, **SIZES}
    model = getattr(transformers, kind)(transformers.LlamaConfig(use_cache=False, **sizes))
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        r=2, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False
    )
    return peft.get_peft_model(model, lora), tokens()


def swin():
    timm = pytest.importorskip("timm")
    sizes = {"embed_dim": 16, "depths": (2, 2), "num_heads": (2, 2), "window_size": 4}
    return timm.models.SwinTransformer(32, 2, num_classes=5, **sizes), images()


def convnext():
    timm = pytest.importorskip("timm")
    sizes = {"depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32), "ls_init_value": 0.5}
    return timm.models.ConvNeXt(num_classes=5, drop_path_rate=0.2, **sizes), images(96)


def unet():
    diffusers = pytest.importorskip("diffusers")
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    sizes = {"block_out_channels": (16, 16), "layers_per_block": 1, "norm_num_groups": 4}
    return diffusers.UNet2DModel(dropout=0.1, **blocks, **sizes), (
        *images(16),
        torch.tensor([3, 7]),
    )


def squeezenet_with_frozen_layers():
    model = pytest.importorskip("torchvision").models.squeezenet1_1(num_classes=5)
    model.features[3:9].requires_grad_(False)
    return model, images(48)


# Each with the largest share of stock's memory that it may hold.
MODELS = {
    bert: 0.45,
    gpt2: 0.45,
    llama_with_lora: 0.5,
    swin: 0.65,
    convnext: 0.5,
    unet: 0.5,
    squeezenet_with_frozen_layers: 0.6,
}
each_model = pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)


@functools.cache
def built(make):
    torch.manual_seed(0)
    model, inputs = make()
    return model.train(), inputs


def loss_of(model, inputs, block):
    torch.manual_seed(0)
    with block():
        return zoo.loss(model(*inputs)).float()


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def gradients(loss, model, **options):
    return torch.autograd.grad(loss, trained(model), materialize_grads=True, **options)


def plain(model, forward):
    return (loss := forward()), gradients(loss, model), torch.get_rng_state()


def under_autocast(model, forward):
    with torch.autocast("cpu"):
        loss = forward()
    return loss, gradients(loss, model)


def twice(model, forward):
    return gradients(loss := forward(), model, retain_graph=True), gradients(loss, model)


def with_a_gradient_penalty(model, forward):
    # Fused attention has no second derivative.
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        first = gradients(forward(), model, create_graph=True)
    return gradients(sum(each.square().sum() for each in first), model)


def with_checkpoints(model, forward):
    lists = (each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
    block = next(each[-1] for each in lists if len(each) > 1)
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return plain(model, forward)


@each_model
@pytest.mark.parametrize(
    "step", [plain, under_autocast, twice, with_a_gradient_penalty, with_checkpoints]
)
def test_same_bits(make, step):
    original, inputs = built(make)
    results = []
    for block in (contextlib.nullcontext, dn.recompute):
        model = copy.deepcopy(original)
        results.append(step(model, partial(loss_of, model, inputs, block)))
    same_bits(*results)


@each_model
def test_holds_less_and_peaks_lower(make):
    model, inputs = built(make)
    model = copy.deepcopy(model)
    loss_of(model, inputs, contextlib.nullcontext).backward()  # So that the gradients exist.
    (stock_held, stock_peak), (held, peak) = (
        allocations(partial(loss_of, model, inputs, block), "cpu")
        for block in (contextlib.nullcontext, dn.recompute)
    )
    assert held < MODELS[make] * stock_held and peak < stock_peak


def on_ranks(device, wrapper):
    from torch.distributed.fsdp import fully_shard

    original, (ids,) = built(llama_with_lora if wrapper == "ddp" else gpt2)
    results, held = [], []
    for block in (contextlib.nullcontext, dn.recompute):
        wrapped = model = copy.deepcopy(original)
        if wrapper == "ddp":
            wrapped = nn.parallel.DistributedDataParallel(model)
        else:
            mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
            for module in (*model.h, model):
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
        forward = partial(loss_of, wrapped, (ids.roll(dist.get_rank(), 1),), block)
        forward().backward(), forward().backward()
        held.append(allocations(forward, device)[0])
        results.append([p.grad if wrapper == "ddp" else p.grad.to_local() for p in trained(model)])
    same_bits(*results)
    return held[1] / held[0]


def test_ddp_and_fsdp2(tmp_path):
    ranks = Ranks(2, "cpu", tmp_path)
    try:
        for wrapper in ("ddp", "fsdp2"):
            assert max(ranks.run(on_ranks, wrapper)) < 0.6
    finally:
        ranks.stop()


def test_hugging_faces_trainer(tmp_path):
    original, (ids,) = llama_with_lora("LlamaForCausalLM")
    data = [{"input_ids": row, "labels": row} for row in ids]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    results, held = [], []
    for recomputes in (False, True):
        model = dn.convert(copy.deepcopy(original), recompute=recomputes)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        results.append((trainer.train().training_loss, trained(model)))
        batch = {"input_ids": ids, "labels": ids}
        held.append(allocations(partial(trainer.compute_loss, model, batch), "cpu")[0])
    same_bits(*results)
    assert held[1] < 0.6 * held[0]
