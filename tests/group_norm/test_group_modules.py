"""Our GroupNorm and InstanceNorm modules beside stock's, and bad arguments."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support.model_checks import assert_same_step, fused_calls, randomize
from support.placements import copies

TRACKING = {"affine": True, "track_running_stats": True}
LAYERS = [
    ("GroupNorm", (2, 6), {}, (3, 6, 4, 4)),
    ("GroupNorm", (3, 6), {"affine": False, "eps": 0.1}, (5, 6)),
    ("InstanceNorm1d", (6,), {}, (3, 6, 5)),
    ("InstanceNorm1d", (6,), TRACKING, (6, 5)),
    ("InstanceNorm2d", (6,), TRACKING | {"momentum": None}, (3, 6, 4, 4)),
    ("InstanceNorm2d", (6,), TRACKING | {"momentum": 0.7}, (6, 4, 4)),
    ("InstanceNorm3d", (6,), TRACKING, (2, 6, 2, 3, 4)),
]


@pytest.mark.parametrize("name,arguments,options,shape", LAYERS, ids=str)
def test_a_module_is_stocks_with_an_activation(device, name, arguments, options, shape):
    options = options | {"dtype": torch.float64, "device": device}
    stock = randomize(getattr(nn, name)(*arguments, **options))
    ours = getattr(dn, name)(*arguments, **options, activation="leaky_relu", negative_slope=0.3)
    assert isinstance(ours, type(stock)) and "activation='leaky_relu'" in repr(ours)
    ours.load_state_dict(stock.state_dict())
    stock = nn.Sequential(stock, nn.LeakyReLU(0.3))
    x = torch.randn(shape, dtype=torch.float64, device=device)
    for training in True, False:
        assert_same_step(stock.train(training), ours.train(training), x)
    assert fused_calls(ours, x) == [("leaky_relu", False)]
    for copy in copies(ours):
        assert_close(copy(x), stock(x))


@pytest.mark.parametrize(
    "make",
    [lambda **o: dn.GroupNorm(2, 4, **o), lambda **o: dn.InstanceNorm1d(4, affine=True, **o)],
)
def test_without_a_bias_and_with_prelu(make):
    layer = make(bias=False)
    layer.weight.data.zero_()
    layer.reset_parameters()
    assert layer.bias is None and layer.weight.eq(1).all()
    with pytest.raises(ValueError, match="convert"):
        make(activation="prelu")


def test_one_sample_takes_its_other_tensors_unbatched():
    layer, (x, residual) = dn.InstanceNorm1d(3, activation="relu"), torch.randn(2, 3, 7)
    scale, shift = torch.randn(2, 3, 1)
    expected = F.relu(F.instance_norm(x[None])[0] * scale + shift + residual)
    for run in layer, fx.symbolic_trace(layer):
        assert_close(run(x, residual, sample_scale=scale, sample_shift=shift[:, 0]), expected)
        assert_close(run(x), F.instance_norm(x[None])[0].relu())


def test_instance_norm_checks_its_input_as_stock_does():
    with pytest.raises(ValueError, match="expected 3D or 4D input"):
        dn.InstanceNorm2d(3)(torch.ones(2, 3))
    with pytest.raises(ValueError, match="to match num_features"):
        dn.InstanceNorm1d(3, affine=True)(torch.ones(2, 4, 5))
    with pytest.warns(UserWarning, match="num_features"):
        dn.InstanceNorm1d(3)(torch.ones(2, 4, 5))


def test_an_empty_batch_leaves_the_statistics_alone():
    x = torch.ones(0, 4, 3, requires_grad=True)
    for layer in dn.GroupNorm(2, 4, activation="silu"), dn.InstanceNorm1d(4, **TRACKING):
        before = {key: value.clone() for key, value in layer.state_dict().items()}
        y = layer(x, sample_scale=torch.ones(0, 4))
        assert y.shape == x.shape
        y.sum().backward()
        assert layer.weight.grad.eq(0).all()
        assert_close(dict(layer.state_dict()), before)


X, VECTOR = torch.ones(2, 4, 3), torch.ones(4)


@pytest.mark.parametrize(
    "name,arguments",
    [
        *[("group_norm", (X, count)) for count in (3, 0, -2, 2.0, "2", None, 2**70)],
        *[("group_norm", (x, 1)) for x in (VECTOR, X[:1, :1, :1], X.long(), X[..., :0])],
        *[("group_norm", (X, 2, weight)) for weight in (VECTOR[:3], VECTOR[None], VECTOR.double())],
        *[("group_norm", (X, 2, None, None, "small")), ("group_norm", (X, 2, X[:, :, 0]))],
        *[("instance_norm", (X[..., :1],)), ("instance_norm", (X, VECTOR))],
        *[("instance_norm", (X, *[None] * 4, False)), ("instance_norm", (X, VECTOR, VECTOR[:3]))],
        ("instance_norm", (X, VECTOR, VECTOR * 2, VECTOR[:3])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_get_stocks_errors(name, arguments):
    with pytest.raises(Exception) as stock:
        getattr(F, name)(*arguments)
    with pytest.raises(stock.type) as ours:
        getattr(dn.functional, name)(*arguments)
    assert str(ours.value) == str(stock.value) or arguments[1] is None
    assert VECTOR.eq(1).all()


@pytest.mark.parametrize("transformed", [False, True])
@pytest.mark.parametrize(
    "keyword,value",
    [
        *[("sample_scale", VECTOR), ("sample_scale", X), ("sample_shift", torch.ones(1, 4))],
        *[("sample_shift", 2.0), ("sample_scale", torch.ones(2, 4, device="meta"))],
        *[("residual", X[:1]), ("activation", "tanh"), ("negative_slope", torch.nan)],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_keyword_is_named_before_anything_changes(keyword, value, transformed):
    x, running = torch.randn(2, 4, 3), torch.ones(2, 4)
    before = x.clone()
    block = torch.autograd.forward_ad.dual_level() if transformed else torch.no_grad()
    with block, pytest.raises((RuntimeError, ValueError, TypeError), match=keyword):
        dn.functional.instance_norm(x, *running, inplace=True, **{keyword: value})
    assert running.eq(1).all() and torch.equal(x, before)


def test_instance_norms_weight_may_change_before_backward():
    x, grads = torch.randn(2, 4, 5, requires_grad=True), []
    for layer in nn.InstanceNorm1d(4, affine=True), dn.InstanceNorm1d(4, affine=True):
        y = layer(x)
        nn.init.zeros_(layer.weight)
        grads.append(torch.autograd.grad(y, x, x.cos()))
    assert_close(*grads)


def test_per_sample_gradients():
    layer, x = randomize(dn.GroupNorm(2, 4, activation="gelu")), torch.randn(3, 1, 4, 5)

    def loss(weight, sample):
        return torch.func.functional_call(layer, {"weight": weight}, sample).square().sum()

    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(layer.weight, x)
    (last,) = torch.autograd.grad(layer(x[-1]).square().sum(), layer.weight)
    assert_close(each[-1], last)
