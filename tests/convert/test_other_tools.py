"""Tools that look at a model's classes, pickle it, or wrap it."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm._convert import rebuild

from support.blocks import RELU, images
from support.model_checks import assert_same_step, fused_calls, pair
from support.ranks import Ranks


def chain():
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())


def test_a_tool_that_looks_for_the_exact_class_finds_it():
    stock, ours = pair(chain())
    for module in (*stock.modules(), *ours.modules()):
        if type(module) is nn.BatchNorm2d:
            module.eps = 0.5
    assert_same_step(stock, ours, images())
    assert fused_calls(ours, images()) == [RELU]


def test_opacus_finds_and_replaces_the_norm():
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    model = dn.convert(chain())
    assert not validator.is_valid(model)
    assert type(validator.fix(model)[1]) is nn.GroupNorm


def test_captum_explains_it_as_it_does_stock():
    lrp = pytest.importorskip("captum.attr").LRP
    x, models = images(), pair(nn.Sequential(*chain(), nn.AvgPool2d(5)).eval())
    assert_close(*(lrp(m).attribute(x.clone().requires_grad_(), (0, 0, 0)) for m in models))


@pytest.mark.parametrize("fuse", [True, False])
def test_classes_pickle_and_weights_only_loads(fuse):
    model = dn.convert(chain().double(), fuse=fuse)
    classes = pickle.loads(pickle.dumps([type(module) for module in model.modules()]))
    assert classes == [nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.ReLU]
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([*classes, rebuild, set]):
        loaded = torch.load(file, weights_only=True)
    assert dn.report(loaded) == dn.report(model)
    assert_same_step(model, loaded, images())


@pytest.mark.parametrize("fuse", [True, False])
def test_portable_pickles_load_without_this_package(fuse, tmp_path):
    model = nn.Sequential(chain(), nn.SyncBatchNorm(4)).double().eval()
    dn.convert(model, fuse=fuse, portable=True)
    x, calls = images(), fused_calls(model, images())
    copies = [model, copy.deepcopy(model), copy.copy(model)]
    assert len(calls) == 2 and all(fused_calls(each, x) == calls for each in copies)
    torch.save((copies, x, model(x)), tmp_path / "saved.pt")
    code = """
import sys, torch
sys.modules["torch_dnnl_norm"] = None
models, x, y = torch.load("saved.pt", weights_only=False)
for model in models:
    assert type(model) is torch.nn.Sequential
    torch.testing.assert_close(model(x), y)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("first", ["convert", "parametrize"])
def test_parametrizing_and_converting_in_either_order(first, fuse):
    stock = chain().double()
    ours = copy.deepcopy(stock)
    if first == "convert":
        dn.convert(ours, fuse=fuse)
    for model in (stock, ours):
        parametrize.register_parametrization(model[1], "weight", nn.Softplus())
    if first != "convert":
        dn.convert(ours, fuse=fuse)
    assert_same_step(stock, copy.deepcopy(ours), images())
    assert fused_calls(ours, images()) == [("relu" if fuse else None, False)]
    parametrize.remove_parametrizations(dn.revert(ours)[1], "weight")
    assert type(ours[1]) is nn.BatchNorm2d and fused_calls(ours, images()) == []


def test_a_library_that_registers_its_subclasses_does_not_meet_ours():
    registered = []

    class Registering(nn.Sequential):
        def __init_subclass__(cls):
            registered.append(cls.__name__)

    model = dn.convert(Registering(*chain()).double())
    assert fused_calls(model, images()) == [RELU] and not registered


def sharded(device, first):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    stock = nn.Sequential(chain(), chain()).to(device, torch.float64)
    model, x = copy.deepcopy(stock), images().to(device)
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    if first == "convert":
        dn.convert(model)
    for module in (model[0][1], *model, model)[first == "convert" :]:
        fully_shard(module, mesh=mesh)
    if first != "convert":
        dn.convert(model)
    # A norm that is sharded by itself has hooks.
    expected = ["relu" if first == "convert" else None, "relu"]
    assert [row.activation for row in dn.report(model)] == expected
    assert [row.activation for row in dn.report(model, x)] == expected
    for each in (stock, model):
        each(x).sin().sum().backward()
    assert_close(
        [p.grad.full_tensor() for p in model.parameters()], [p.grad for p in stock.parameters()]
    )
    for module in dn.revert(model).modules():
        assert not any("dnnl" in cls.__module__ for cls in type(module).__mro__)
    assert isinstance(model[0], FSDPModule) and fused_calls(model, x) == []


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_fsdp2_before_or_after(tmp_path):
    ranks = Ranks(2, "cpu", tmp_path)
    try:
        for first in ("convert", "shard"):
            ranks.run(sharded, first)
    finally:
        ranks.stop()
