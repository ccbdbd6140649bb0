"""Other tools keep frozen and guarded statistics and built-in activations, or are refused."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import fusion
from torch.optim import swa_utils
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support.blocks import images
from support.model_checks import assert_same_step, randomize
from support.placements import PLACEMENTS, Block, copies, pickled, placed

GLOBAL = dn.Flags.USE_GLOBAL_STATS


def frozen_models():
    for name in PLACEMENTS:
        yield from copies(placed(name, dn.freeze)[1])
    yield pickled(
        dn.freeze(dn.convert(randomize(Block(nn.BatchNorm2d(4)).double()), portable=True))
    )
    yield randomize(Block(dn.BatchNorm2d(4, flags=GLOBAL)).double())


def test_weight_averaging_leaves_frozen_statistics():
    for model in frozen_models():
        averaged, before = swa_utils.AveragedModel(model), copy.deepcopy([*model.buffers()])
        swa_utils.update_bn([images()], averaged)
        assert_close([*averaged.module.buffers()], before)


@pytest.mark.parametrize(
    "make", [lambda: dn.freeze(nn.BatchNorm2d(4)), lambda: dn.BatchNorm2d(4, flags=GLOBAL)]
)
def test_only_the_user_assigns_frozen_statistics(make):
    callbacks = pytest.importorskip("lightning.pytorch.callbacks")
    model = randomize(nn.Sequential(make(), nn.BatchNorm2d(4)))
    model.device, before = "cpu", model[0].running_var.clone()
    callbacks.StochasticWeightAveraging(0.1).reset_batch_norm_and_save_state(model)
    assert torch.equal(model[0].running_var, before) and model[1].running_var.eq(1).all()
    model[0].running_var = 2 * before
    assert torch.equal(model[0].running_var, 2 * before)
    model[0].load_state_dict(model[1].state_dict())
    assert model[0].running_var.eq(1).all()


@pytest.mark.parametrize("name", PLACEMENTS)
def test_assigning_a_mode_does_not_thaw(name):
    stock, model = placed(name, dn.freeze)
    stock.bn.eval().requires_grad_(False)
    for module in model.modules():
        module.training = True
    assert_same_step(stock, model, images())


@pytest.mark.parametrize("training", [True, False])
def test_unfreeze_follows_modes_that_a_trainer_restored_by_assignment(training):
    model = dn.freeze(nn.Sequential(nn.BatchNorm2d(4), nn.BatchNorm2d(4)).train(training))
    modes = {module: module.training for module in model.modules()}
    model.train(not training)[1].train(not training)
    for module, mode in modes.items():
        module.training = mode
    assert [layer.training for layer in dn.unfreeze(model)] == [training, not training]


def test_a_layer_from_a_portable_pickle_takes_its_mode_in_any_way():
    model = pickle.loads(
        pickle.dumps(dn.freeze(dn.convert(Block(nn.BatchNorm2d(4)), portable=True)))
    )
    layer = model.bn
    assert layer.train() is layer.train(True) is layer.train(mode=True) is layer
    assert not layer.training and dn.unfreeze(model).bn.training
    assert set(vars(layer)) == set(vars(nn.BatchNorm2d(4)))


def synchronizers():
    timm = pytest.importorskip("timm.layers")
    return nn.SyncBatchNorm.convert_sync_batchnorm, timm.convert_sync_batchnorm


@pytest.mark.parametrize("name", ["stock", "converted", "unfused", "ours"])
def test_other_converters_keep_freezing_and_the_guard(name):
    for synchronize in synchronizers():
        stock, model = placed(name, dn.freeze)
        stock.bn.eval().requires_grad_(False)
        assert type(synchronize(model).train().bn) is nn.SyncBatchNorm
        assert_same_step(stock, model, images())
        assert_same_step(stock.train().requires_grad_(), dn.unfreeze(model), images())
        model = synchronize(placed(name, dn.guard_statistics)[1])
        model(images() * torch.inf)
        assert model.bn.running_var.isfinite().all()


@pytest.mark.parametrize("options", [{"activation": "silu"}, {"flags": GLOBAL}])
@pytest.mark.parametrize("cls", [dn.BatchNorm2d, dn.SyncBatchNorm])
def test_other_converters_refuse_to_drop_what_is_built_in(cls, options):
    for synchronize in synchronizers():
        model = nn.Sequential(cls(4, **options))
        with pytest.raises(TypeError, match=r"would drop .* dn\.SyncBatchNorm\.convert_sync"):
            synchronize(model)
        assert type(model[0]) is cls


def test_freezing_and_folding_refuse_to_drop_an_activation():
    timm = pytest.importorskip("timm.layers")
    conv, layer = nn.Conv2d(4, 4, 1).eval(), dn.BatchNorm2d(4, activation="relu").eval()
    with pytest.raises(TypeError, match=r"drop the activation 'relu'.*dn\.freeze"):
        timm.freeze_batch_norm_2d(layer)
    with pytest.raises(TypeError, match="drop the activation 'relu'"):
        fusion.fuse_conv_bn_eval(conv, layer)
    layer.activation, x = None, images().float()
    assert_close(fusion.fuse_conv_bn_eval(conv, layer)(x), layer(conv(x)))


@pytest.mark.parametrize("channels", [slice(None), slice(1)])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("convert", [lambda model: model, dn.convert])
def test_a_cumulative_average_gives_an_overflow_no_weight(convert, place, channels):
    stock = nn.Sequential(nn.BatchNorm2d(4, momentum=None).double())
    model, batches, spoiled = (
        dn.guard_statistics(convert(copy.deepcopy(stock))),
        [images(), images()],
        images(),
    )
    spoiled[:, channels] = torch.inf
    for x in batches:
        stock(x)
    for x in (*batches[:place], spoiled, *batches[place:]):
        model(x)
    assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("name", ["stock", "converted", "ours"])
def test_a_guarded_ensemble_under_vmap(name):
    stock, model = placed(name, dn.guard_statistics)
    parameters, buffers = torch.func.stack_module_state([model, copy.deepcopy(model)])
    x = torch.stack([images(), images() * torch.inf])
    y = torch.vmap(lambda p, b, x: torch.func.functional_call(model, (p, b), x))(
        parameters, buffers, x
    )
    y[0].sum().backward()
    before = stock.bn.running_var.clone()
    assert_close(y[0], stock(x[0]))
    assert_close(buffers["bn.running_var"], torch.stack([stock.bn.running_var, before]))


def test_an_exported_guard_is_prepared_for_quantization_as_stock_is():
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    stock = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    x, results = images().float(), []
    for model in (stock, dn.guard_statistics(copy.deepcopy(stock))):
        config = x86.get_default_x86_inductor_quantization_config(is_qat=True)
        quantizer = x86.X86InductorQuantizer().set_global(config)
        prepared = pt2e.prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer)
        prepared(x).sum().backward()
        state = prepared.state_dict()
        results.append((state["1.running_var"].clone(), pt2e.convert_pt2e(prepared)(x)))
    assert_close(*results)
