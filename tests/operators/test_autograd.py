"""Derivatives, and everything else that autograd lets a stock layer do."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from torch_dnnl_norm.functional import batch_norm, group_norm, instance_norm, local_response_norm

from support.layer_checks import saved_bytes
from support.oracle import ACTIVATIONS, assert_near, channels_last


def leaves(device, *shapes):
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def check_derivatives(function, inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs)
    # gradgradcheck takes the differentiable backward on trust.
    y = function(*inputs)
    grad = torch.randn_like(y)
    differentiable = torch.autograd.grad(y, inputs, grad, create_graph=True)
    for pair in zip(differentiable, torch.autograd.grad(y, inputs, grad), strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_batch_norm_derivatives(device, activation, training):
    running = [None] * 2 if training else torch.rand(2, 3, dtype=torch.float64, device=device) + 0.5

    def function(x, residual, weight=None, bias=None):
        options = {"activation": activation, "negative_slope": 0.2, "residual": 3 * residual}
        return batch_norm(x, *running, weight, bias, training, **options)

    inputs = leaves(device, (2, 3, 3), (2, 3, 3), 3, 3)
    check_derivatives(function, inputs)
    check_derivatives(function, inputs[:2])


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "prelu"])
def test_group_norm_derivatives(device, activation):
    def function(x, slope, weight=None, bias=None, residual=None, scale=None, shift=None):
        options = {"residual": residual, "sample_scale": scale, "sample_shift": shift}
        options["negative_slope"] = slope if activation == "prelu" else 0.2
        return group_norm(x, 2, weight, bias, activation=activation, **options) * slope

    inputs = leaves(device, (2, 4, 3), 1, 4, 4, (2, 4, 3), (2, 4), (2, 4, 1))
    for count in 2, 4, 7:
        check_derivatives(function, inputs[:count])


@pytest.mark.parametrize("use_input_stats", [True, False])
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_instance_norm_derivatives(device, activation, use_input_stats):
    running = torch.rand(2, 3, dtype=torch.float64, device=device) + 0.5

    def function(x, weight, shift):
        given = [None] * 2 if use_input_stats else running
        options = {"activation": activation, "sample_shift": shift}
        return instance_norm(x, *given, weight, None, use_input_stats, **options)

    check_derivatives(function, leaves(device, (2, 3, 4), 3, (2, 3)))


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
def test_third_derivatives(device, activation):
    def gradients(x, weight, bias):
        y = batch_norm(x, None, None, weight, bias, True, activation=activation, residual=x)
        return torch.autograd.grad(y.sin().sum(), (x, weight, bias), create_graph=True)

    assert gradgradcheck(gradients, leaves(device, (3, 2, 2), 2, 2))


def penalize(block, x, weight):
    (grad,) = torch.autograd.grad(block(x, weight).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), (x, weight))


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_gradient_penalty_keeps_only_the_incoming_gradient(activation):
    x, grad = (torch.randn(8, 4, 32, 32, requires_grad=True) for _ in range(2))
    y = dn.BatchNorm2d(4, activation=activation)(x)
    kept = saved_bytes(lambda: torch.autograd.grad(y, x, grad, create_graph=True))
    assert 0 <= kept - (x.nbytes + grad.nbytes) < 200


@pytest.mark.parametrize("algorithm", dn.Algorithm)
@pytest.mark.parametrize(
    "size,convention", [(3, "torch"), (2, "torch"), (4, "onnx"), (4, "onednn")]
)
def test_lrn_derivatives(device, size, convention, algorithm):
    def function(x):
        return local_response_norm(x, size, 0.9, 0.6, algorithm=algorithm, convention=convention)

    check_derivatives(function, leaves(device, (1, 4, 2, 3)))


def our_block(x, weight):
    return local_response_norm(
        batch_norm(x, None, None, weight, None, True, activation="relu"), 2, 1
    )


def stock_block(x, weight):
    return F.local_response_norm(F.batch_norm(x, None, None, weight, None, True).relu(), 2, 1)


def gradients(block, x, weight):
    return torch.autograd.grad(block(x, weight).square().sum(), (x, weight))


def with_dual(block, x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(block(forward_ad.make_dual(x, x.sin()), weight))


def with_contiguous_storage(block, x, weight):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        return gradients(block, channels_last(x), weight)


def with_output_changed(block, x, weight):
    return gradients(lambda *args: block(*args).mul_(2), x, weight)


def with_checkpoint(reentrant):
    def run(block, x, weight):
        x.grad = None
        checkpoint(block, x, weight, use_reentrant=reentrant).square().sum().backward()
        return [x.grad]

    return run


@pytest.mark.parametrize(
    "use",
    [
        lambda block, x, w: torch.func.grad(lambda *a: block(*a).square().sum(), (0, 1))(x, w),
        lambda block, x, w: torch.func.vmap(block, (0, None))(torch.stack([x, x * x]), w),
        lambda block, x, w: torch.func.jvp(block, (x, w), (x.sin(), w.cos())),
        lambda block, x, w: torch.func.jacrev(block, 1)(x, w),
        lambda block, x, w: torch.autograd.functional.jacobian(block, (x, w), vectorize=True),
        lambda block, x, w: torch.autograd.functional.hessian(
            lambda w: block(x, w).sin().sum(), w, vectorize=True
        ),
        penalize,
        with_dual,
        with_contiguous_storage,
        with_output_changed,
        with_checkpoint(True),
        with_checkpoint(False),
    ],
)
def test_matches_stock_under(device, use):
    inputs = leaves(device, (2, 3, 2, 4), 3)
    for pair in zip(use(our_block, *inputs), use(stock_block, *inputs), strict=True):
        assert_near(*pair)


def test_operators_refuse_a_tangent_rather_than_drop_it():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(*torch.randn(2, 4, 3, 2))
        with pytest.raises(RuntimeError):
            torch.ops.dnnl_norm.batch_norm(x, None, None, training=True)
        with pytest.raises(RuntimeError):
            torch.ops.dnnl_norm.lrn(x, 3)


def test_backward_keeps_the_input_and_a_bit_per_element():
    x = torch.randn(8, 4, 32, 32, requires_grad=True)
    kept = saved_bytes(lambda: dn.BatchNorm2d(4, activation="relu")(x, x + 1))
    assert 0 <= kept - (x.nbytes + x.numel() // 8) < 100
    assert saved_bytes(lambda: local_response_norm(x, 3)) == x.nbytes


def test_running_statistics_may_change_before_backward(device):
    layer, (x,) = dn.BatchNorm1d(3, dtype=torch.float64).to(device).eval(), leaves(device, (5, 3))
    expected, y = torch.autograd.grad(layer(x).sum(), x), layer(x)
    layer.train()(x * 9)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected[0])


@pytest.mark.parametrize(
    "update",
    [
        lambda x, *running: batch_norm(x, *running, training=True),
        lambda x, *running: batch_norm(x.detach() + 1, *running, training=True, inplace=True),
        lambda x, *running: torch.ops.dnnl_norm._norm_merge(
            torch.full((2, 7), 3.0, dtype=torch.float64, device=x.device), *running, 0.1
        ),
    ],
    ids=["layer", "in place", "merge"],
)
def test_updating_statistics_that_stock_has_saved(device, update):
    (x,), running = leaves(device, (5, 3)), torch.ones(2, 3, dtype=torch.float64, device=device)
    y = F.batch_norm(x, *running, training=True).sin().sum()
    (expected,), before = torch.autograd.grad(y, x, retain_graph=True), running.clone()
    update(x, *running)
    assert (running != before).all()
    assert torch.equal(torch.autograd.grad(y, x)[0], expected)


def test_changing_the_saved_input_raises():
    x = torch.randn(5, 3, requires_grad=True) * 2
    y = dn.BatchNorm1d(3)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("training", [True, False])
def test_inplace_without_autograd(backend, training):
    layer = dn.BatchNorm2d(3, activation="silu").to(backend).train(training)
    x, residual = channels_last(torch.randn(4, 3, 5, 5, device=backend)), torch.randn(4, 3, 5, 5)
    with torch.no_grad():
        expected = layer(x, residual.to(backend))
        layer.inplace, version = True, x._version
        assert layer(x, residual.to(backend)) is x
    assert torch.equal(x, expected) and x._version > version


def test_inplace_in_a_frozen_layer_still_has_gradients(backend):
    layer = dn.BatchNorm1d(3, activation="relu").to(backend).eval().requires_grad_(False)
    x = torch.randn(4, 3, 9, device=backend, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x * 2).square().sum(), x)
    layer.inplace, hidden = True, x * 2
    y = layer(hidden)
    assert y is hidden
    assert torch.equal(torch.autograd.grad(y.square().sum(), x)[0], expected)


def test_inplace_spares_an_input_that_is_still_needed():
    layer, leaf = dn.BatchNorm1d(3, inplace=True), torch.randn(4, 3, requires_grad=True)
    frozen = dn.BatchNorm1d(3, affine=False, inplace=True).eval()
    memory = torch.randn(5, 3)
    for call, x in [
        (layer, leaf * 2),
        (frozen, leaf),
        (frozen, torch.randn(4, 6)[:, ::2]),
        (lambda x: frozen(x, memory[1:]), memory[:4]),
    ]:
        before = x.clone()
        assert call(x) is not x
        assert torch.equal(x, before)
