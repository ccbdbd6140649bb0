"""The modules beside their stock namesakes."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torch_dnnl_norm as dn
from torch_dnnl_norm import Algorithm, Flags

from support import ROOT
from support.oracle import assert_near

SHAPES = {"BatchNorm1d": (6, 4, 5), "BatchNorm2d": (3, 4, 5, 5), "BatchNorm3d": (2, 4, 3, 3, 3)}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"momentum": 1}, {"affine": False}, {"track_running_stats": False}],
    ids=str,
)
def test_follows_stock_through_training_and_eval(device, name, options):
    ours, stock = (
        getattr(package, name)(4, **options, device=device, dtype=torch.float64)
        for package in (dn, nn)
    )
    assert isinstance(ours, type(stock))
    for training in (True, True, False, True):
        x = torch.randn(SHAPES[name], dtype=torch.float64, device=device) + 2
        assert_near(ours.train(training)(x), stock.train(training)(x))
        torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-12, atol=0)
    stock.load_state_dict(ours.state_dict(), strict=True)
    ours.load_state_dict(stock.state_dict(), strict=True)


def test_empty_batch_leaves_a_cumulative_average_alone():
    layer = dn.BatchNorm1d(3, momentum=None)
    layer(torch.zeros(0, 3))
    assert layer.running_var.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "options,flags",
    [
        ({}, Flags.USE_SCALESHIFT),
        ({"affine": False}, Flags.NONE),
        ({"bias": False}, Flags.USE_SCALE),
        ({"activation": "relu"}, Flags.USE_SCALESHIFT | Flags.FUSE_NORM_RELU),
        ({"activation": "silu", "flags": 1}, Flags.USE_SCALESHIFT | Flags.USE_GLOBAL_STATS),
        ({"flags": Flags.FUSE_NORM_ADD_RELU}, Flags.USE_SCALESHIFT | Flags.FUSE_NORM_ADD_RELU),
    ],
)
def test_flags_report_the_sum(options, flags):
    layer = dn.BatchNorm2d(4, **options)
    assert layer.flags == flags
    assert (layer.bias is not None) == (Flags.USE_SHIFT in flags)
    with pytest.raises(AttributeError):
        layer.flags = Flags.NONE


@pytest.mark.parametrize(
    "options,cause",
    [
        ({"flags": Flags.USE_SCALE, "affine": False}, "USE_SCALE"),
        ({"flags": Flags.USE_SHIFT, "bias": False}, "USE_SHIFT"),
        ({"flags": Flags.USE_GLOBAL_STATS, "track_running_stats": False}, "USE_GLOBAL_STATS"),
        ({"flags": Flags.FUSE_NORM_RELU, "activation": "silu"}, "silu"),
        ({"activation": "tanh"}, "tanh"),
        ({"flags": 32}, "unknown bits"),
        ({"flags": -1}, "unknown bits"),
    ],
)
def test_contradictory_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        dn.BatchNorm2d(4, **options)


def test_v2_flags():
    assert [Flags.from_v2(1 << bit) for bit in range(6)] == [1, 6, 8, 2, 4, 16]
    assert Flags.from_v2(7) == 15
    with pytest.raises(ValueError, match="unknown bits"):
        Flags.from_v2(64)


def test_epsilon_is_eps():
    layer = dn.BatchNorm2d(4, eps=0.1, epsilon=0.2)
    assert layer.eps == layer.epsilon == 0.2
    layer.epsilon = 0.3
    assert layer.eps == 0.3


def test_global_stats_freeze_the_layer():
    layer, x = dn.BatchNorm1d(4, flags=Flags.USE_GLOBAL_STATS).train(), torch.randn(5, 4) + 3
    stock = nn.BatchNorm1d(4).eval()
    assert_near(layer(x), stock(x))
    torch.testing.assert_close(layer.state_dict(), stock.state_dict())


def test_add_relu_flag_needs_a_residual():
    layer, (x, residual) = dn.BatchNorm1d(4, flags=Flags.FUSE_NORM_ADD_RELU), torch.randn(2, 5, 4)
    with pytest.raises(ValueError, match="residual"):
        layer(x)
    assert_near(layer(x, residual), (nn.BatchNorm1d(4)(x) + residual).relu())


def layers():
    return [
        dn.BatchNorm2d(4, activation="leaky_relu", negative_slope=0.3, flags=1, bias=False),
        dn.LocalResponseNorm(2, 0.5, algorithm=Algorithm.LRN_WITHIN_CHANNEL, convention="onnx"),
    ]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(clone):
    x = torch.randn(3, 4, 5, 5)
    for layer in layers():
        assert repr(clone(layer)) == repr(layer)
        assert torch.equal(clone(layer)(x), layer(x))


def test_pickles_name_only_public_classes():
    assert b"torch_dnnl_norm._" not in pickle.dumps(
        [*layers(), dn.SyncBatchNorm(2), Flags(3), Algorithm(0xAFF)]
    )


def test_a_model_pickled_by_the_first_release_still_opens():
    saved = torch.load(ROOT / "tests/data/model_0.1.0.pt", weights_only=False)
    assert_near(saved["model"](saved["input"]), saved["output"])
    assert dn.report(saved["model"])[0].activation == "relu"
    saved["model"].train()(saved["input"]).sum().backward()


def test_meta_tensors():
    for layer in layers():
        y = layer.to("meta")(torch.empty(3, 4, 5, 5, device="meta"))
        assert y.is_meta and y.shape == (3, 4, 5, 5)


def test_inference_mode(device):
    x = torch.randn(3, 4, 5, 5, device=device)
    for layer in [*layers(), dn.BatchNorm2d(4)]:
        expected = layer.to(device)(x)
        with torch.inference_mode():
            assert torch.equal(layer(x.clone()), expected)


@pytest.mark.parametrize("affine", [True, False])
def test_autocast(device, affine):
    norm = dn.BatchNorm2d(4, affine=affine, activation="relu").to(device)
    convolution, x = nn.Conv2d(4, 4, 1).to(device), torch.randn(3, 4, 5, 5, device=device)
    with torch.autocast(device, torch.bfloat16):
        hidden = convolution(x)
        y = norm(hidden, x)  # A float32 residual.
        assert y.dtype == dn.LocalResponseNorm(3)(y).dtype == torch.bfloat16
        assert dn.LocalResponseNorm(3)(x).dtype == torch.float32
    assert_near(y, (nn.BatchNorm2d(4).to(device)(hidden.float()) + x.bfloat16()).relu())
    y.sum().backward()
    assert convolution.weight.grad.dtype == norm.running_mean.dtype == torch.float32


def test_tensor_subclass_falls_back():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(3, 4, 5, 5)
    for layer in layers():
        y = layer(x.as_subclass(Tagged))
        assert type(y) is Tagged
        assert_near(y, layer(x))
