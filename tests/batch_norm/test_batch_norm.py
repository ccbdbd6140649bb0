"""BatchNorm's values on every backend, against stock in float64."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from torch_dnnl_norm.functional import batch_norm

from support.layer_checks import batch_variance, check_batch_norm
from support.marks import each_dtype, each_layout
from support.oracle import (
    ACTIVATIONS,
    DTYPES,
    GATED,
    LAYOUTS,
    TOLERANCE,
    assert_near,
    exact,
    scrambled,
)


@each_layout
@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_fusion(backend, activation, dtype, layout):
    for residual in (False, True):
        for training in (True, False):
            options = {"activation": activation, "residual": residual, "training": training}
            check_batch_norm(backend, (3, 19, 5, 7), dtype, layout, **options)


@each_layout
@pytest.mark.parametrize(
    "shape",
    [
        (2, 1),
        (2, 3),
        (37, 5),
        (9, 1100),
        (5, 1, 33),
        (1, 3, 2),
        (2, 130, 2, 2),
        (4, 64, 4, 4),
        (3, 70, 3, 5),
        (2, 3, 4, 5, 6),
        (2, 2, 2, 3, 2, 3),
        (1, 2, 9001),
        (7, 16, 5, 7),
        (8, 2, 1031),
        (2, 301, 15),
        (5, 1111, 2),
        pytest.param((3, 4099, 3, 3), marks=pytest.mark.large),
        pytest.param((70, 83, 27), marks=pytest.mark.large),
        pytest.param((38, 80, 5, 7), marks=pytest.mark.large),
        pytest.param((131072, 4), marks=pytest.mark.large),
        pytest.param((1, 3, 225, 223), marks=pytest.mark.large),
        pytest.param((90, 41, 7, 7), marks=pytest.mark.large),
        pytest.param((300, 2051), marks=pytest.mark.large),
    ],
    ids=str,
)
def test_shapes(backend, shape, layout):
    check_batch_norm(backend, shape, layout=layout, activation="relu")
    check_batch_norm(backend, shape, torch.bfloat16, layout, activation="silu", residual=True)


@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
def test_rows_that_end_anywhere_in_a_vector(backend, activation, dtype, layout):
    """Rows then also start at every bit of a workspace byte."""
    for length in (64, 65, 71, 72, 73, 79):
        shape = (5, 3, length) if layout is LAYOUTS["planar"] else (3, length, 7)
        check_batch_norm(backend, shape, dtype, layout, activation=activation, residual=length % 2)


@pytest.mark.large
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_outputs_larger_than_the_cache(backend, dtype, layout):
    shape = (32 // dtype.itemsize + 1, 101, 49, 53)
    check_batch_norm(backend, shape, dtype, layout, activation="relu", residual=True)


@pytest.mark.large
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_whole_pages_apart(backend, dtype, layout):
    check_batch_norm(backend, (23, 2048, 7, 7), dtype, layout, activation="relu")


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_strides(backend, seed):
    rng = random.Random(seed)
    for _ in range(12):
        spatial = [rng.choice([1, 2, 3, 5, 8, 17]) for _ in range(rng.randrange(3))]
        dtype = rng.choice(DTYPES)
        check_batch_norm(
            backend,
            (rng.randint(2, 7), rng.choice([1, 2, 3, 8, 15, 16, 33, 67]), *spatial),
            dtype,
            lambda t: scrambled(t, rng),
            activation=rng.choice(list(ACTIVATIONS)),
            residual=rng.random() < 0.5,
            training=rng.random() < 0.7,
            parameter_dtype=rng.choice([None, dtype]),
            present=rng.sample(["weight", "bias"], rng.choice([0, 1, 2, 2])),
            trained=rng.sample(["x", "weight", "bias", "residual"], rng.randint(0, 4)),
        )


@pytest.mark.parametrize("first,second", [list(LAYOUTS.values()), list(LAYOUTS.values())[::-1]])
def test_mixed_layouts(backend, first, second):
    check_batch_norm(
        backend, (4, 6, 5, 5), layout=first, other_layout=second, activation="relu", residual=True
    )


@each_layout
@pytest.mark.parametrize("mean", [0, 1e2, 1e4, -1e4])
def test_accuracy_at_a_large_mean(backend, mean, layout):
    x = layout(torch.randn(8, 5, 23, 23, device=backend) + mean).requires_grad_()
    weight = torch.ones(5, device=backend, requires_grad=True)
    stock_x, stock_weight, grad = exact(x, True), exact(weight, True), torch.randn_like(x) + 1
    y = batch_norm(x, None, None, weight, training=True)
    expected = F.batch_norm(stock_x, None, None, stock_weight, training=True)
    assert (exact(y) - expected).abs().max() < 1e-5
    y.backward(grad)
    expected.backward(exact(grad))
    assert_near(x.grad, stock_x.grad, 2e-5)
    assert_near(weight.grad, stock_weight.grad, 2e-5)


@each_layout
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize(
    "dtype,spread,size",
    [
        *itertools.product([torch.float32, torch.bfloat16], [1e15, 1e-15], [1e-20, 1e20]),
        (torch.float32, 1e15, 1e30),
        (torch.float32, 1e-15, 1e-30),
        *itertools.product([torch.float64], [1e120, 1e-120], [1e-100, 1e100]),
        (torch.float64, 1e120, 1e220),
    ],
    ids=str,
)
def test_gradient_at_extreme_scales(backend, dtype, spread, size, activation, layout):
    """Scaling the input and the gradient only scales the results. One channel stays ordinary."""
    x, grad = torch.randn(2, 5, 3, 7, 9, dtype=torch.float64)
    spreads, sizes = (torch.tensor([v, 1, v], dtype=x.dtype).view(3, 1, 1) for v in (spread, size))
    ours = layout((x * spreads).to(backend, dtype)).requires_grad_()
    ours_grad = layout(((grad + x / 2) * sizes).to(backend, dtype))
    wide = torch.promote_types(dtype, torch.float32)
    weight = torch.full([3], 1.5, device=backend, dtype=wide, requires_grad=True)
    stock = (exact(ours) / spreads).requires_grad_(), exact(weight, True)
    options = {"training": True, "eps": 1e-300}
    y = batch_norm(ours, None, None, weight, **options, activation=activation)
    expected = ACTIVATIONS[activation](F.batch_norm(stock[0], None, None, stock[1], **options))
    y.backward(ours_grad)
    expected.backward(exact(ours_grad) / sizes)
    # bfloat16 is rounded twice here.
    tolerance = TOLERANCE[dtype] * (2 if dtype == torch.bfloat16 else 1)
    assert_near(exact(ours.grad) * (spreads / sizes), stock[0].grad, tolerance)
    assert_near(exact(weight.grad) / sizes.flatten(), stock[1].grad, TOLERANCE[wide])


@each_layout
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_constant_channel(backend, dtype, layout):
    y, variance = batch_variance(layout(torch.full((7, 3, 9, 11), 1e10, dtype=dtype).to(backend)))
    assert not y.any()
    assert not variance.any()


def test_small_spread_on_a_large_value(backend):
    y, _ = batch_variance(1e6 + torch.tensor([[1.0], [2.0], [3.0], [4.0]], device=backend))
    assert y.flatten().tolist() == pytest.approx([-1.34164, -0.44721, 0.44721, 1.34164], abs=1e-5)


@each_layout
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("side", [30, pytest.param(300, marks=pytest.mark.large)])
def test_outlier_in_any_position(backend, side, dtype, layout):
    x = torch.randn(4, 4, side, side) * 1e-3
    x[0, 0, 0, 0] = x[0, 1, 0, 1] = x[2, 2, 5, 5] = x[-1, 3, -1, -1] = 1e3
    x = layout(x.to(backend, dtype))
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    assert_near(batch_variance(x)[1], exact(x).var([0, 2, 3]), tolerance)


@each_layout
@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_kinks_and_nan(backend, activation, dtype, layout):
    points = [-3.0, 0.0, 3.0, 6.0, -1e4, 1e4, -100.0, 100.0, torch.nan]
    x = layout(torch.tensor(points).repeat(2, 3, 3).to(backend, dtype)).requires_grad_()
    stock_x, zeros = exact(x, True), torch.zeros(3, dtype=dtype, device=backend)
    y = batch_norm(x, zeros, zeros + 1, eps=0.0, activation=activation)
    expected = ACTIVATIONS[activation](stock_x)
    y.sum().backward()
    expected.sum().backward()
    close = {"rtol": TOLERANCE[dtype], "atol": 1e-30, "equal_nan": True}
    torch.testing.assert_close(exact(y), exact(expected.to(dtype)), **close)
    # At NaN, stock's vector and scalar loops disagree on the gradients of these.
    known = ~stock_x.isnan() if activation in ("relu6", "hardswish", "elu") else ...
    torch.testing.assert_close(exact(x.grad)[known], exact(stock_x.grad.to(dtype))[known], **close)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name not in GATED])
def test_activations_over_their_whole_range(backend, activation, dtype):
    """Each value is right to a few roundings of its argument, and each derivative to a few of 1."""
    sizes = torch.cat([torch.logspace(-30, 15, 451), torch.linspace(0.01, 45, 1500)])
    x = torch.cat([sizes, -sizes]).view(1, 1, -1).to(backend, dtype).requires_grad_()
    stock_x, zero = exact(x, True), torch.zeros(1, dtype=dtype, device=backend)
    y = batch_norm(x, zero, zero + 1, eps=0.0, activation=activation)
    expected = ACTIVATIONS[activation](stock_x)
    y.sum().backward()
    expected.sum().backward()
    rounding = torch.finfo(dtype).eps
    assert ((exact(y) - expected) / stock_x).abs().max() <= 3 * rounding
    # The oracle's own derivatives of these two cancel, in 1 - tanh^2.
    roundings = 32 if activation in ("gelu_tanh", "mish") and dtype == torch.float64 else 12
    assert (exact(x.grad) - stock_x.grad).abs().max() <= roundings * rounding


def silu_error_in_ulps(x):
    zero = torch.zeros(1, device=x.device)
    y = batch_norm(x.view(1, 1, -1), zero, zero + 1, eps=0.0, activation="silu").flatten()
    expected, limits = F.silu(exact(x)), torch.finfo(x.dtype)
    last_place = expected.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps
    return ((exact(y) - expected).abs() / last_place).max().item()


def test_silu_in_float32_is_within_its_documented_ulps(backend):
    x = torch.cat([torch.linspace(-87, 20, 20_000), 3 * torch.randn(20_000)]).to(backend)
    assert silu_error_in_ulps(x) <= (4 if backend == "cuda" else 2.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_silu_of_every_16_bit_value_is_within_its_documented_ulps(backend, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert silu_error_in_ulps(x[x.isfinite() & (x > -87)].to(backend)) <= 0.51


@each_layout
def test_nan_stays_in_its_channel(backend, layout):
    x = torch.randn(4, 3, 5, 5, device=backend)
    x[1, 1, 2, 2] = torch.nan
    y = batch_norm(layout(x), None, None, training=True, activation="relu")
    assert y[:, 1].isnan().all()
    assert y[:, ::2].isfinite().all()


@each_layout
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_weight_of_any_sign_and_an_expanded_gradient(backend, activation, layout):
    ours = [
        layout(torch.randn(4, 3, 5, 5, dtype=torch.float64, device=backend)).requires_grad_(),
        torch.tensor([0.0, -1.5, 0.0], dtype=torch.float64, device=backend, requires_grad=True),
        torch.tensor([0.0, 0.2, 0.7], dtype=torch.float64, device=backend, requires_grad=True),
    ]
    stock = [exact(t, True) for t in ours]
    batch_norm(ours[0], None, None, *ours[1:], True, activation=activation).sum().backward()
    ACTIVATIONS[activation](F.batch_norm(stock[0], None, None, *stock[1:], True)).sum().backward()
    for actual, expected in zip(ours, stock, strict=True):
        assert_near(actual.grad, expected.grad, floor=1)


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 3, 0)], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_empty_batch(backend, training, shape):
    x = torch.zeros(shape, device=backend, requires_grad=True)
    weight, bias = (torch.ones(3, device=backend, requires_grad=True) for _ in range(2))
    running = torch.full((2, 3), 2.0, device=backend)
    y = batch_norm(x, *running, weight, bias, training, activation="relu")
    y.sum().backward()
    assert y.shape == x.grad.shape == shape
    assert weight.grad.tolist() == bias.grad.tolist() == [0, 0, 0]
    assert (running == 2).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_round_as_torch_does(backend, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 1, -1).to(backend)
    zero = torch.zeros(1, device=backend)
    for factor in (1.0, 1.5, 0.3):
        y = batch_norm(x, zero, zero + 1, zero + factor, eps=0.0)
        expected = (x.float() * (zero + factor)).to(dtype)
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


def test_strided_parameters_and_statistics(backend):
    table = torch.rand(5, 4, device=backend) + 0.5
    x, stock_table = torch.randn(6, 5, 7, device=backend), exact(table).T.contiguous()
    y = batch_norm(x, *table.T, True)
    assert_near(y, F.batch_norm(exact(x), *stock_table, True))
    assert_near(table.T, stock_table)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 3, 2), (3, 1, 0, 2)], ids=str)
def test_dense_strides_are_kept(backend, order):
    x = torch.randn(2, 3, 1, 5, device=backend).permute(order)
    assert batch_norm(x, None, None, training=True).stride() == x.stride()


@pytest.mark.large
@each_layout
@pytest.mark.parametrize(
    "shape",
    [(9, 70, 23, 23), (2, 3, 211, 199), (700, 333), (40, 300, 2, 3), (38, 80, 7, 7), (5, 3001, 7)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_same_bits_for_any_thread_count(backend, threads, dtype, shape, layout):
    x = layout(torch.randn(shape, dtype=dtype, device=backend) + 3).requires_grad_()
    weight = torch.randn(shape[1], device=backend, requires_grad=True)
    grad = torch.randn_like(x)

    def results(count):
        threads(count)
        running = torch.ones(2, shape[1], device=backend)
        y = batch_norm(x, *running, weight, None, True, activation="relu")
        return y, running, *torch.autograd.grad(y, (x, weight), grad)

    expected = results(1)
    for count in (2, 3, 7, 64):
        assert all(map(torch.equal, results(count), expected))
