"""SyncBatchNorm in one process: as plain BatchNorm, and what the converters make of it."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torch_dnnl_norm as dn

synchronize = dn.SyncBatchNorm.convert_sync_batchnorm


def chain():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, momentum=None), nn.SiLU())


def assert_same_step(first, second, *inputs):
    outputs = []
    for model in (first, second):
        torch.manual_seed(0)
        outputs.append(model(*inputs))
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("training", [False, True])
def test_plain_without_a_group(device, training):
    keywords = {"activation": "hardswish", "bias": False, "epsilon": 0.1, "device": device}
    layers = [cls(3, **keywords).train(training) for cls in (dn.SyncBatchNorm, dn.BatchNorm2d)]
    assert_same_step(*layers, *torch.randn(2, 4, 3, 5, 5, device=device))
    assert not isinstance(layers[0], nn.SyncBatchNorm)


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_compiled_layer_notices_a_new_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    graphs = []
    layer = torch.compile(
        dn.SyncBatchNorm(3), backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    layer(torch.randn(4, 3))
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        layer(torch.randn(4, 3))
    finally:
        dist.destroy_process_group()
    assert ["all_gather" in code for code in graphs] == [False, True]


def test_works_where_torch_distributed_is_unavailable():
    code = (
        "import torch._dynamo; torch.distributed.is_available = lambda: False\n"
        "del torch.distributed.group, torch.distributed.ProcessGroup\n"
        "import torch_dnnl_norm as dn; dn.SyncBatchNorm(3)(torch.randn(4, 3))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_bad_arguments():
    with pytest.raises(TypeError, match="process_group"):
        dn.SyncBatchNorm(3, 1e-5, 0.1, True, True, "cpu")
    with pytest.raises(TypeError, match="process_group"):
        synchronize(chain(), [0, 1])
    with pytest.raises(TypeError, match="Module"):
        synchronize(None)
    with pytest.raises(ValueError, match="needs a residual"):
        dn.SyncBatchNorm(3, flags=dn.Flags.FUSE_NORM_ADD_RELU)(torch.randn(4, 3))


def test_state_dicts_load_both_ways():
    ours, stock = dn.SyncBatchNorm(3), nn.SyncBatchNorm(3)
    ours.load_state_dict(stock.state_dict(), strict=True)
    stock.load_state_dict(ours.state_dict(), strict=True)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "densenet121", "test_efficientnet"])
def test_converter_keeps_every_fusion_and_key(name):
    if name == "test_efficientnet":
        model = pytest.importorskip("timm").create_model(name)
    else:
        model = pytest.importorskip("torchvision").models.get_model(name)
    converted = dn.convert(copy.deepcopy(model))
    report, state = dn.report(converted), converted.state_dict(keep_vars=True)
    assert synchronize(converted) is converted
    assert list(converted.state_dict()) == list(state)
    assert all(t is state[key] for key, t in converted.state_dict(keep_vars=True).items())
    for result in (converted, dn.convert(synchronize(copy.deepcopy(model)))):
        assert dn.report(result) == report
        assert all(isinstance(result.get_submodule(row.name), dn.SyncBatchNorm) for row in report)
    reloaded = pickle.loads(pickle.dumps(converted))
    assert dn.report(reloaded) == report
    assert_same_step(reloaded.double(), model.double(), torch.randn(2, 3, 64, 64).double())


def test_converter_keeps_the_options_of_our_layers():
    flags = dn.Flags.USE_GLOBAL_STATS
    ours = dn.BatchNorm1d(3, activation="leaky_relu", negative_slope=0.3, flags=flags, bias=False)
    layer = synchronize(ours)
    assert type(layer) is dn.SyncBatchNorm and type(ours) is dn.BatchNorm1d
    assert layer.weight is ours.weight and layer.flags == ours.flags
    assert_same_step(layer, ours, *torch.randn(2, 4, 3))


def test_converter_keeps_mode_hooks_sharing_and_layout():
    norm, calls = nn.BatchNorm1d(3).eval(), []
    norm.register_forward_hook(lambda *args: calls.append(1))
    model = synchronize(nn.Sequential(norm, norm))
    assert type(model[0]) is dn.SyncBatchNorm and model[0] is model[1] and not model[0].training
    assert model(torch.randn(2, 5, 3).transpose(1, 2)).is_contiguous()
    assert len(calls) == 2


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("odd", [Doubling(3), nn.LazyBatchNorm2d()], ids=["subclass", "lazy"])
def test_converter_refuses_what_it_would_break_before_changing_anything(odd):
    model = nn.Sequential(nn.BatchNorm2d(3), odd)
    with pytest.raises(TypeError, match="cannot synchronize 1"):
        synchronize(model)
    assert type(model[0]) is nn.BatchNorm2d


def test_convert_and_revert_stock_layers():
    stock = nn.SyncBatchNorm.convert_sync_batchnorm(chain())
    model = pickle.loads(pickle.dumps(dn.convert(copy.deepcopy(stock))))
    assert isinstance(model[1], dn.SyncBatchNorm)
    assert dn.report(model) == (("1", True, "silu", False, None),)
    assert_same_step(model, stock, torch.randn(2, 3, 4, 4))
    assert dn.report(synchronize(copy.deepcopy(model))) == dn.report(model)
    dn.revert(model)
    assert type(model[1]) is nn.SyncBatchNorm and vars(model[1]).keys() == vars(stock[1]).keys()
    assert type(dn.revert(synchronize(dn.convert(chain())))[1]) is dn.SyncBatchNorm


def test_exports_in_eval_mode():
    model, x = synchronize(dn.convert(chain())).eval(), torch.randn(2, 3, 4, 4)
    for other in (torch.export.export(model, (x,)).module(), torch.fx.symbolic_trace(model)):
        torch.testing.assert_close(other(x), model(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_in_eval_mode():
    model, x = synchronize(dn.convert(chain())).eval(), torch.randn(2, 3, 4, 4)
    scripted = torch.jit.script(model)
    for other in (scripted, torch.jit.trace(model, x)):
        torch.testing.assert_close(other(x), model(x))
    with pytest.raises(torch.jit.Error, match="cannot synchronize"):
        scripted.train()(x)


@pytest.mark.parametrize("with_activation", [False, True])
@pytest.mark.parametrize("route", ["convert", "convert_sync_batchnorm"])
def test_timm_freezes_a_synchronized_model(route, with_activation):
    timm = pytest.importorskip("timm")
    norm = timm.layers.BatchNormAct2d(3) if with_activation else nn.BatchNorm2d(3)
    stock = nn.Sequential(nn.Sequential(norm))
    model = copy.deepcopy(stock)
    if route == "convert":
        dn.convert(timm.layers.convert_sync_batchnorm(model))
    else:
        synchronize(model)
    assert isinstance(model[0][0], dn.SyncBatchNorm)
    for each in (stock, model):
        timm.utils.freeze(each, ["0"])
    assert_same_step(model, stock, torch.randn(2, 3, 4, 4) - 1)
    assert not model[0][0].running_mean.any()
