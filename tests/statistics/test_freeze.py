"""A frozen model is stock's with its norms put back in eval mode by hand."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support.blocks import ADD_RELU, images
from support.layer_checks import saved_bytes
from support.model_checks import assert_same_step, compiled_calls, fused_calls
from support.placements import FUSED, PLACEMENTS, Block, copies, pickled, placed


def by_hand(model):
    model.bn.eval().requires_grad_(False)
    return model


@pytest.mark.parametrize("setting_first", [False, True])
@pytest.mark.parametrize("name", PLACEMENTS)
def test_it_survives_train_copies_and_pickles_until_unfrozen(name, setting_first):
    original, frozen = placed(name, dn.freeze, setting_first)
    assert frozen.state_dict().keys() == original.state_dict().keys()
    for model in copies(frozen):
        stock = by_hand(copy.deepcopy(original))
        assert model.eval().train() is model and model.bn.train(mode=True) is model.bn
        assert_same_step(stock, model, images())
        assert dn.unfreeze(model) is model
        assert_same_step(stock.train().requires_grad_(), model, images())


@pytest.mark.parametrize("name", FUSED)
def test_it_still_fuses_and_compiles(name):
    stock, model = placed(name, dn.freeze)
    x = images()
    assert fused_calls(model.train(), x) == [ADD_RELU]
    assert dn.report(model, x)[0][1:4] == dn.report(model)[0][1:4] == (True, "relu", True)
    output, calls = compiled_calls(model, x)
    assert calls == [ADD_RELU]
    assert_close([output, model.state_dict()], [by_hand(stock)(x), stock.state_dict()])


@pytest.mark.parametrize("name", ["stock", "converted", "unfused", "ours"])
def test_exporters_and_tracers_see_it(name):
    stock, model = placed(name, dn.freeze)
    x = images()
    expected = by_hand(stock)(x)
    assert_close(torch.export.export(model.train(), (x,)).module()(x), expected)
    assert_close(torch.fx.symbolic_trace(model).train()(x), expected)
    assert_close(torch.jit.script(model)(x), expected)


def test_a_compiled_model_follows_the_setting():
    stock, model = placed("converted", lambda model: model)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for change, training in (dn.freeze, False), (dn.unfreeze, True):
        change(compiled).train()
        stock.bn.train(training).requires_grad_(training)
        assert_same_step(stock, compiled, images())


def test_it_keeps_one_bit_per_element_for_backward():
    model = dn.convert(dn.freeze(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))).train()
    x = torch.randn(8, 4, 16, 16, requires_grad=True)
    assert x.numel() / 8 <= saved_bytes(lambda: model(x)) < x.numel() / 4


def test_unfreeze_restores_only_what_freeze_changed():
    timm = pytest.importorskip("timm.layers")
    layer = timm.BatchNormAct2d(4, act_layer=nn.PReLU, drop_layer=nn.Dropout).eval()
    layer.bias.requires_grad_(False)
    parametrize.register_parametrization(layer, "weight", nn.Softplus())
    before = set(vars(layer))

    def trained():
        return {name.split(".")[0] for name, p in layer.named_parameters() if p.requires_grad}

    dn.freeze(dn.freeze(layer)).train()
    assert trained() == {"act"} and layer.drop.training and not layer.training
    dn.freeze(layer, parameters=False)
    assert trained() == {"act", "parametrizations"} and not layer.train().training
    assert not dn.unfreeze(dn.freeze(layer).eval()).training
    assert trained() == {"act", "parametrizations"} and set(vars(layer)) == before


def test_a_synchronized_copy_of_a_lone_layer_is_frozen_apart_from_it():
    layer = dn.freeze(nn.BatchNorm2d(4))
    synchronized = dn.SyncBatchNorm.convert_sync_batchnorm(layer)
    assert synchronized.train() is synchronized and not synchronized.training


def test_bad_arguments_change_nothing():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False))
    with pytest.raises(ValueError, match="cannot freeze 1: it has no running statistics"):
        dn.freeze(model)
    with pytest.raises(TypeError, match="parameters to be True or False"):
        dn.freeze(model[0], "weight")
    with pytest.raises(TypeError, match=r"nn\.Module"):
        dn.unfreeze(model.state_dict())
    assert model[0].training and model[0].weight.requires_grad


def test_a_portable_pickle_stays_frozen_without_this_package(tmp_path):
    timm = pytest.importorskip("timm.layers")
    model = dn.convert(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()), portable=True)
    dn.guard_statistics(dn.freeze(model[0]))
    torch.save(copy.deepcopy(model), tmp_path / "model.pt")
    code = """
import sys, torch
sys.modules["torch_dnnl_norm"] = None
model = torch.load(sys.argv[1], weights_only=False).train()
model[0].train()(torch.randn(2, 4, 3, 3))
assert type(model[0]) is torch.nn.BatchNorm2d and model[0].num_batches_tracked == 0
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt"], check=True)

    model = dn.freeze(dn.convert(Block(timm.BatchNormAct2d(4)), portable=True))
    loaded = pickled(model).eval().train()
    assert loaded.bn.drop.training and not loaded.bn.training
    assert dn.unfreeze(loaded).bn.training and loaded.bn.weight.requires_grad
