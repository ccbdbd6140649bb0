"""Every exporter gives standard operators, for our modules and for converted models."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support.model_checks import assert_same_step, fused_calls, pair, randomize

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
WITHIN = dn.Algorithm.LRN_WITHIN_CHANNEL


def library(name):
    return pytest.importorskip(name, reason=f"{name} is not installed")


class Built(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, 1),
            dn.BatchNorm2d(4, activation="leaky_relu", negative_slope=0.2, inplace=True),
            dn.LocalResponseNorm(4, 0.5, convention="onnx"),
            dn.BatchNorm2d(4, activation="silu", bias=False, flags=dn.Flags.USE_GLOBAL_STATS),
            dn.LocalResponseNorm(3, 0.5, algorithm=WITHIN),
            dn.BatchNorm2d(4, activation="hardswish", affine=False),
            dn.BatchNorm2d(4, activation="relu6"),
        )
        self.conv = nn.Conv2d(4, 4, 1)
        self.norm = dn.BatchNorm2d(4, flags=dn.Flags.FUSE_NORM_ADD_RELU)

    def forward(self, x):
        x = self.stem(x)
        return self.norm(self.conv(x), x)


class BuiltWithGroups(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.first = nn.Conv2d(3, 4, 1), dn.GroupNorm(2, 4, activation="silu")
        self.second = dn.InstanceNorm2d(4, affine=True, track_running_stats=True, bias=False)
        self.third = dn.InstanceNorm2d(4, 0.1, activation="leaky_relu", negative_slope=0.2)

    def forward(self, x):
        x = self.conv(x)
        y = self.first(x, x, sample_scale=x.mean((2, 3)), sample_shift=x[:, :, :1, :1])
        return self.third(self.second(y)[0], x[0])


def converted_groups():
    first = nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4), nn.SiLU()
    return dn.convert(nn.Sequential(*first, nn.InstanceNorm2d(4, affine=True), nn.PReLU()))


def converted():
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    return dn.convert(nn.Sequential(*layers, nn.LocalResponseNorm(3, 0.5), nn.BatchNorm2d(4)))


def resnet():
    models = library("torchvision").models
    return dn.convert(models.ResNet(models.resnet.BasicBlock, [1] * 4, 5))


def densenet():
    return dn.convert(library("torchvision").models.DenseNet(4, (1, 1), 8, 2, num_classes=5))


def timm_resnet():
    return dn.convert(library("timm").create_model("test_resnet"))


def timm_efficientnet():
    return dn.convert(library("timm").create_model("test_efficientnet"))


def images(batch=2):
    return torch.randn(batch, 3, 16, 16)


EXPORTERS = {
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "script": lambda model, x: torch.jit.script(model),
    "fx": lambda model, x: fx.symbolic_trace(model),
}
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
each_exporter = pytest.mark.parametrize(
    "exporter",
    [pytest.param(n, marks=[needs_torchscript] * (n in ("trace", "script"))) for n in EXPORTERS],
)


def runs_our_kernels(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return any("dnnl_norm" in event.name for event in profile.events())


@each_exporter
@pytest.mark.parametrize(
    "build",
    [
        Built,
        converted,
        BuiltWithGroups,
        converted_groups,
        resnet,
        densenet,
        timm_resnet,
        timm_efficientnet,
    ],
)
def test_exports_standard_operators(build, exporter):
    model = randomize(build()).eval()
    calls = fused_calls(model, images())
    exported = EXPORTERS[exporter](model, images())
    assert_close(exported(x := images()), model(x))
    assert runs_our_kernels(model, x) and not runs_our_kernels(exported, x)
    assert fused_calls(model, x) == calls


@each_exporter
@pytest.mark.parametrize("momentum", [0.1, None])
def test_exported_training_updates_statistics(exporter, momentum):
    model = randomize(Built()).double()
    model.norm.momentum = momentum
    exported = EXPORTERS[exporter](copy.deepcopy(model), images().double())
    # jit.trace has run one batch, and strict export drops the frozen layer's unused counter.
    state = {key: model.state_dict()[key] for key in exported.state_dict()}
    exported.load_state_dict(state)
    for _ in range(2):
        assert_close(exported(x := images().double()), model(x))
    assert_close(dict(exported.state_dict()), state)
    assert state["norm.num_batches_tracked"] == 2


def test_export_with_a_dynamic_batch():
    model = randomize(Built()).eval()
    shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(model, (images(),), dynamic_shapes=shapes).module()
    assert_close(exported(x := images(5)), model(x))


def test_saved_exports_run_without_this_package(tmp_path):
    x = images()
    for name, build in {"built": Built, "converted": converted}.items():
        model = randomize(build()).eval()
        torch.export.save(torch.export.export(model, (x,)), tmp_path / f"{name}.pt2")
        if HAS_TORCHSCRIPT:
            torch.jit.trace(model, x).save(tmp_path / f"{name}.traced")
            torch.jit.script(model).save(tmp_path / f"{name}.scripted")
        torch.save((fx.symbolic_trace(model), x, model(x)), tmp_path / f"{name}.fx")
    code = """
import sys, torch
sys.modules["torch_dnnl_norm"] = None
for name in "built", "converted":
    graph, x, y = torch.load(f"{name}.fx", weights_only=False)
    kinds = ("traced", "scripted") if hasattr(torch.jit, "script") else ()
    scripts = [torch.jit.load(f"{name}.{kind}") for kind in kinds]
    for model in graph, *scripts, torch.export.load(f"{name}.pt2").module():
        torch.testing.assert_close(model(x), y)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("build", [Built, converted, BuiltWithGroups, converted_groups, densenet])
def test_onnx_runs_in_onnxruntime(build, dynamo, tmp_path):
    onnx, onnxruntime, _ = map(library, ("onnx", "onnxruntime", "onnxscript"))
    model, path = randomize(build()).eval(), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (images(),), path, input_names=["x"], dynamo=dynamo)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": (x := images()).numpy()})
    assert_close(torch.from_numpy(y), model(x))


@pytest.mark.parametrize("traced_in_training", [True, False])
@pytest.mark.parametrize("build", [Built, converted, BuiltWithGroups])
def test_fx_follows_train_and_eval(build, traced_in_training):
    model = randomize(build()).double().train(traced_in_training)
    traced = fx.symbolic_trace(copy.deepcopy(model))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    for training in (True, False, True):
        x = images().double()
        assert_close(traced.train(training)(x), model.train(training)(x))
        assert_close(dict(traced.state_dict()), dict(model.state_dict()))


def test_fx_of_a_converted_model_is_stocks():
    model = resnet().eval()
    traced = fx.symbolic_trace(model)
    assert traced.code == fx.symbolic_trace(dn.revert(copy.deepcopy(model))).code
    assert type(traced.bn1) is nn.BatchNorm2d and traced.bn1.weight is model.bn1.weight
    assert_close(copy.deepcopy(traced)(x := images()), model(x))


def test_fx_applies_a_hook_once():
    stock, ours = pair(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()))
    for model in (stock, ours):
        model[0].register_forward_hook(lambda module, inputs, output: output + 1)
    assert_close(fx.symbolic_trace(ours)(x := images().double()), stock(x))


@pytest.mark.parametrize("options", [{}, {"track_running_stats": False}])
def test_fx_of_a_layer_alone_keeps_the_residual_optional(options):
    layer = randomize(dn.BatchNorm2d(3, activation="silu", **options)).eval()
    traced = fx.symbolic_trace(layer)
    x, residual = images(), images()
    assert_close(traced(x), layer(x))
    assert_close(traced(x, residual), layer(x, residual))


@pytest.mark.parametrize("algorithm", dn.Algorithm)
def test_one_fx_graph_of_lrn_takes_any_rank_and_dtype(algorithm):
    layer = dn.LocalResponseNorm(2, 0.5, algorithm=algorithm)
    traced = fx.symbolic_trace(layer)
    for rank, dtype in ((3, torch.float64), (4, torch.float16), (5, torch.float32)):
        x = torch.randn([2, 4, 3, 3, 3][:rank], dtype=dtype) * 300
        assert_close(traced(x), layer(x))


def test_feature_extractor_on_a_converted_model():
    extraction = library("torchvision.models.feature_extraction")
    stock, ours = pair(dn.revert(resnet()))
    assert extraction.get_graph_node_names(ours) == extraction.get_graph_node_names(stock)
    names = ["bn1", "layer1.0.add", "layer2"]
    stock, ours = (extraction.create_feature_extractor(model, names) for model in (stock, ours))
    ours = copy.deepcopy(ours)
    for training in (True, False):
        assert_same_step(stock.train(training), ours.train(training), images().double())
