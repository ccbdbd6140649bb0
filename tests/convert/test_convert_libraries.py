"""convert on the models of torchvision, timm and transformers."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn
from benchmarks import reach, zoo

from support.model_checks import assert_same_step, compiled_calls, fused_calls, pair, randomize


def library(name):
    return pytest.importorskip(name, reason=f"{name} is not installed")


def images(channels=3, size=32):
    return torch.randn(3, channels, size, size, dtype=torch.float64)


def reported(model):
    return Counter((row.activation, row.residual) for row in dn.report(model) if row.converted)


def tv_resnet(block="BasicBlock", **options):
    resnet = library("torchvision").models.resnet
    width = 64 if block == "BasicBlock" else 4
    return resnet.ResNet(getattr(resnet, block), [1] * 4, 5, width_per_group=width, **options)


def tv_block(downsample=None):
    return library("torchvision").models.resnet.BasicBlock(4, 4, downsample=downsample)


def tv_densenet(**options):
    return library("torchvision").models.DenseNet(4, (2, 2), 8, 2, num_classes=5, **options)


def timm_resnet(block="BasicBlock", **options):
    resnet = library("timm").models.resnet
    return resnet.ResNet(getattr(resnet, block), (1,) * 4, 5, channels=(8, 8, 16, 16), **options)


def checkpointed(model):
    model.set_grad_checkpointing()
    return model


def hf_resnet(kind):
    transformers = library("transformers")
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2], layer_type=kind
    )
    return transformers.ResNetModel(config)


RELU, ADD_RELU, PLAIN, ADD = ("relu", False), ("relu", True), (None, False), (None, True)

MODELS = {
    "torchvision basic": (tv_resnet, {RELU: 5, ADD_RELU: 4, PLAIN: 3}),
    "torchvision bottleneck": (lambda: tv_resnet("Bottleneck"), {RELU: 9, ADD_RELU: 4, PLAIN: 4}),
    "torchvision frozen": (
        lambda: tv_resnet(norm_layer=library("torchvision").ops.FrozenBatchNorm2d),
        {RELU: 5, ADD_RELU: 4, PLAIN: 3},
    ),
    "densenet": (lambda: tv_densenet(drop_rate=0.2), {RELU: 11}),
    "densenet checkpointed": (lambda: tv_densenet(memory_efficient=True), {RELU: 11}),
    "inception": (lambda: library("torchvision").models.inception.InceptionA(3, 4), {RELU: 7}),
    "googlenet": (
        lambda: library("torchvision.models.googlenet").BasicConv2d(3, 4, kernel_size=1),
        {RELU: 1},
    ),
    "timm basic": (lambda: timm_resnet(stem_type="deep"), {RELU: 7, ADD_RELU: 4, PLAIN: 4}),
    "timm bottleneck": (
        lambda: checkpointed(timm_resnet("Bottleneck", aa_layer=nn.AvgPool2d)),
        {RELU: 9, ADD_RELU: 4, PLAIN: 4},
    ),
    "timm squeeze and drop": (
        lambda: timm_resnet(block_args={"attn_layer": "se"}, drop_path_rate=0.5),
        {RELU: 5, ADD_RELU: 1, PLAIN: 7},
    ),
    "timm efficientnet": (
        lambda: library("timm").create_model("test_efficientnet"),
        {("silu", False): 9, PLAIN: 4},
    ),
    "transformers basic": (lambda: hf_resnet("basic"), {RELU: 4, ADD_RELU: 3, PLAIN: 1}),
    "transformers bottleneck": (lambda: hf_resnet("bottleneck"), {RELU: 7, ADD_RELU: 3, PLAIN: 1}),
}


@pytest.mark.parametrize("name", MODELS)
def test_matches_stock_and_runs_what_it_reports(name):
    build, expected = MODELS[name]
    stock, ours = pair(build())
    ours = pickle.loads(pickle.dumps(ours))
    for training in (True, False):
        assert_same_step(stock.train(training), ours.train(training), images(size=64))
    assert reported(ours) == Counter(fused_calls(ours, images())) == expected
    assert dn.report(ours, images()) == dn.report(ours)
    assert [type(m) for m in dn.revert(ours).modules()] == [type(m) for m in stock.modules()]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet50", {RELU: 33, ADD_RELU: 16, PLAIN: 4}),
        ("densenet121", {RELU: 121}),
        ("mobilenet_v2", {("relu6", False): 35, PLAIN: 7, ADD: 10}),
        ("efficientnet_b0", {("silu", False): 33, PLAIN: 16}),
        ("mobilenet_v3_large", {RELU: 11, ("hardswish", False): 20, PLAIN: 5, ADD: 10}),
    ],
)
def test_fusion_counts(name, expected):
    model = dn.convert(library("torchvision").models.get_model(name))
    assert reported(model) == Counter(fused_calls(model, images().float())) == expected


def test_detrs_own_frozen_class_fuses():
    transformers = library("transformers")
    detr = library("transformers.models.detr.modeling_detr")
    backbone = hf_resnet("bottleneck")
    with torch.no_grad():
        detr.replace_batch_norm(backbone)
    stock, ours = pair(backbone)
    assert_same_step(stock, ours, images())
    assert (
        reported(ours) == Counter(fused_calls(ours, images())) == {RELU: 7, ADD_RELU: 3, PLAIN: 1}
    )
    assert isinstance(ours, transformers.ResNetModel)


def test_timms_frozen_norm_with_an_activation_fuses():
    model = nn.Sequential(library("timm.layers").BatchNormAct2d(3, act_layer=nn.SiLU, eps=0.1))
    stock, ours = pair(library("timm.layers").freeze_batch_norm_2d(model))
    assert_same_step(stock, ours, images())
    assert fused_calls(ours, images()) == [("silu", False)]


@pytest.mark.parametrize("name", ["timm bottleneck", "timm efficientnet", "transformers basic"])
def test_compiles_in_one_graph_with_every_fusion(name):
    build, expected = MODELS[name]
    stock, ours = pair(build().eval())
    output, calls = compiled_calls(ours, x := images())
    assert_close(output, stock(x))
    assert Counter(calls) == expected


@pytest.mark.parametrize("name", ["torchvision basic", "densenet", "transformers basic"])
def test_a_hook_on_any_module_sees_what_it_saw_before(name):
    stock, ours = pair(MODELS[name][0]())
    x = images(size=16)
    for modules in zip(stock.modules(), ours.modules(), strict=True):
        seen = [], []
        for model, module, log in zip((stock, ours), modules, seen, strict=True):
            hook = module.register_forward_hook(lambda _, *values, log=log: log.append(values))
            with hook, torch.no_grad():
                torch.manual_seed(1)
                model(x)
        assert_close(seen[1], seen[0])


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_changed_forward_is_respected(when, monkeypatch):
    stock = randomize(tv_block().double())
    ours = dn.convert(copy.deepcopy(stock)) if when == "after" else copy.deepcopy(stock)
    monkeypatch.setattr(type(stock), "forward", lambda self, x: self.relu(self.bn1(x) - 1))
    if when == "before":
        dn.convert(ours)
    assert_same_step(stock, ours, images(4))
    assert fused_calls(ours, images(4)) == [PLAIN]


def test_a_subclass_of_a_block_fuses():
    class Negated(type(tv_block())):
        def forward(self, x):
            return -super().forward(x)

    stock, ours = pair(Negated(4, 4))
    assert_same_step(stock, ours, images(4))
    assert fused_calls(ours, images(4)) == [RELU, ADD_RELU]


class Narrow(nn.Module):
    def forward(self, x):
        return x.float()


@pytest.mark.parametrize("downsample", [nn.AdaptiveAvgPool2d(1), Narrow()])
def test_an_add_that_broadcasts_or_converts_is_not_fused(downsample):
    stock, ours = pair(tv_block(downsample))
    assert_same_step(stock, ours, images(4))
    assert fused_calls(ours, images(4)) == [RELU, PLAIN]


def test_a_norm_shared_with_the_shortcut_keeps_its_order():
    block = tv_block()
    block.downsample = nn.Sequential(block.bn2)
    assert_same_step(*pair(block), images(4))


def test_frozen_batch_norm_promotes_and_broadcasts_as_stock():
    frozen = library("torchvision").ops.FrozenBatchNorm2d
    stock = randomize(nn.Sequential(frozen(4), nn.ReLU()))
    ours = dn.convert(copy.deepcopy(stock))
    for x in (images(4).bfloat16(), images(4), images(1).float(), images(4)[0].float()):
        assert_close(ours(x), stock(x))


def test_timm_norm_with_dropout_or_a_hook():
    norm = library("timm.layers").BatchNormAct2d(3, drop_layer=nn.Dropout, act_layer=nn.SiLU)
    stock, ours = pair(norm)
    assert_same_step(stock, ours, images())
    assert "dropout comes first" in dn.report(ours)[0].reason
    stock.drop = ours.drop = nn.Identity()
    for model in (stock, ours):
        model.act.register_forward_hook(lambda module, inputs, output: -output)
    assert_same_step(stock, ours, images())


def test_autocast_keeps_stocks_dtypes():
    stock = randomize(tv_block()).eval()
    ours = dn.convert(copy.deepcopy(stock))
    with torch.autocast("cpu"):
        for x in (images(4).float(), images(4).bfloat16()):
            assert_close(ours(x), stock(x), atol=0.05, rtol=0.02)


def test_training_matches_stock_for_twenty_steps():
    stock = timm_resnet().double()
    ours = copy.deepcopy(stock)
    optimizers = [torch.optim.SGD(m.parameters(), 0.02, momentum=0.9) for m in (stock, ours)]
    dn.convert(ours)
    for _ in range(20):
        x, labels = torch.randn(8, 3, 40, 40, dtype=torch.float64), torch.randint(5, (8,))
        losses = [nn.functional.cross_entropy(model(x), labels) for model in (stock, ours)]
        assert_close(losses[1], losses[0], atol=1e-9, rtol=1e-9)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert_close(ours.state_dict(), stock.state_dict(), atol=1e-9, rtol=1e-9)


def test_pretrained_resnet_sees_the_same_classes():
    timm, datasets, image = library("timm"), library("sklearn.datasets"), library("PIL.Image")
    hub = library("huggingface_hub")
    try:
        weights = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except Exception as error:  # Each of the hub's HTTP clients has errors of its own.
        pytest.skip(f"cannot download timm/resnet18.a1_in1k: {error}")
    model = timm.create_model("resnet18.a1_in1k", checkpoint_path=weights).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = torch.stack([prepare(image.fromarray(p)) for p in datasets.load_sample_images().images])
    expected = model(x).topk(5).indices
    assert torch.equal(dn.convert(model)(x).topk(5).indices, expected)
    assert reported(model) == Counter(fused_calls(model, x)) == {RELU: 9, ADD_RELU: 8, PLAIN: 3}


@pytest.mark.parametrize(("fuse", "left"), [(False, 19), (True, 0)])
def test_sites_as_the_reach_benchmark_counts_them(fuse, left):
    model = zoo.ResNet20().double()
    assert reach.count_sites([model(images(size=8))]) == 19
    assert reach.count_sites([dn.convert(model, fuse=fuse)(images(size=8))]) == left
