"""LRN's values on every backend, against its definition and stock, in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from support import oracle
from support.layer_checks import check_lrn, lrn
from support.marks import each_layout
from support.oracle import DTYPES, assert_near, exact, scrambled

each_algorithm = pytest.mark.parametrize("within", [False, True], ids=["across", "within"])


@each_layout
@each_algorithm
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("beta", [0.75, 0.5, 1.0, 0.6, -0.3])
def test_every_kernel(backend, beta, dtype, within, layout):
    check_lrn(backend, (2, 19, 6, 7), dtype, layout, 5, 0.7, beta, 2.0, within)


@each_layout
@each_algorithm
@pytest.mark.parametrize("shape", [(2, 64, 3, 32), (1, 96, 2, 16), (1, 257, 2, 3)], ids=str)
def test_the_usual_window_on_rows_of_whole_vectors(backend, shape, within, layout):
    for dtype in (torch.float32, torch.bfloat16):
        check_lrn(backend, shape, dtype, layout, 5, 0.7, 0.75, 2.0, within)


@pytest.mark.parametrize("size", [1, 2, 4, 5, 30])
def test_matches_stock(backend, size):
    x = torch.randn(2, 9, 4, 5, device=backend)
    assert_near(lrn(x, size, 0.5), F.local_response_norm(exact(x), size, 0.5))


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_strides(backend, seed):
    rng = random.Random(seed)
    for _ in range(10):
        rank = rng.randint(1, 4)
        spatial = [rng.choice([1, 2, 3, 4, 9, 18][: 8 - rank]) for _ in range(rank)]
        check_lrn(
            *(backend, (rng.randint(1, 3), rng.choice([1, 2, 3, 16, 21]), *spatial)),
            *(rng.choice(DTYPES), lambda t: scrambled(t, rng), rng.randint(1, 8 - rank)),
            *(rng.uniform(0, 2), rng.choice([0.75, 0.5, 1.0, 0.0, 1.7]), rng.uniform(0.5, 2)),
            *(rng.random() < 0.5, rng.choice(["torch", "onnx", "onednn"])),
        )


@pytest.mark.large
@each_layout
@each_algorithm
@pytest.mark.parametrize(
    "shape,size,convention",
    [
        ((2, 150, 27, 29), 5, "torch"),
        ((1, 3, 301, 299), 4, "onnx"),
        ((1, 2, 70001), 6, "torch"),
        ((1, 40001, 2), 2, "onnx"),
        ((1, 600, 40, 41), 2, "torch"),
        ((1, 5, 40, 41, 42), 3, "torch"),
        ((12, 96, 45, 45), 3, "torch"),
        ((2, 3, 23, 25), 9, "torch"),
        ((1, 70, 23, 25), 100, "onnx"),
        ((3, 130, 9, 128), 4, "torch"),
    ],
    ids=str,
)
def test_many_tiles(backend, shape, size, convention, within, layout):
    check_lrn(backend, shape, torch.float32, layout, size, 0.7, 0.75, 2.0, within, convention)


@each_layout
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("convention", ["torch", "onnx"])
def test_window_on_many_short_axes(backend, convention, dtype, layout):
    shape = (2, 3, 2, 3, 2, 2, 1, 2, 2)
    check_lrn(backend, shape, dtype, layout, 2, 0.7, 0.75, 2.0, True, convention)


@pytest.mark.large
def test_scratch_at_a_high_rank_goes_with_the_input(backend):
    x = torch.randn(1, 1, *[2] * 16, device=backend, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = lrn(x, 3, 3.0**16 / x.numel(), within=True)
        (gradient,) = torch.autograd.grad(y, x, x)
    events = profile.profiler.kineto_results.events()
    assert x.nbytes <= sum(max(event.nbytes(), 0) for event in events) < 10 * x.nbytes
    # Every window holds the whole tensor.
    stock_x = exact(x, True)
    expected = stock_x * (1 + stock_x.square().mean()) ** -0.75
    assert_near(y, expected)
    assert_near(gradient, *torch.autograd.grad(expected, stock_x, stock_x))


@each_layout
@each_algorithm
@pytest.mark.parametrize("shape", [(2, 9, 11, 13), (2, 9, 23, 25)], ids=str)
def test_nan_reaches_only_its_windows(backend, shape, within, layout):
    x = torch.randn(shape)
    x[0, -1, 4, -1] = x[1, 0, 0, 0] = torch.nan  # Next to other rows in memory.
    x, stock_x = layout(x.to(backend)).requires_grad_(), exact(x, True)
    y, expected = lrn(x, 3, 0.7, 0.75, 2.0, within), oracle.lrn(stock_x, 3, 0.7, 0.75, 2.0, within)
    y.sum().backward()
    expected.sum().backward()
    assert torch.equal(y.isnan().cpu(), expected.isnan())
    assert torch.equal(x.grad.isnan().cpu(), stock_x.grad.isnan())


@pytest.mark.parametrize("beta", [0.75, 0.5, 1.0, 0.3, 2.5, -0.4])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_power_over_the_whole_range(backend, dtype, beta):
    decades = 18 / max(1, beta)
    x = torch.logspace(-decades, decades, 2001, dtype=dtype, device=backend).view(1, 1, -1)
    expected = oracle.lrn(exact(x), 1, 1.0, beta, 0.0)
    tolerance = 2e-6 if dtype == torch.float32 else 1e-14
    torch.testing.assert_close(exact(lrn(x, 1, 1.0, beta, 0.0)), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("beta", [0.75, 0.5, 1.0, 2.0])
@pytest.mark.parametrize("k", [0.0, -1.0, 1.0])
def test_special_values(backend, k, beta):
    x = torch.tensor([0.0, 0.5, 3.0, torch.inf, torch.nan, -2.0], device=backend).repeat(1, 1, 5)
    expected = oracle.lrn(exact(x), 1, 1.0, beta, k).float()
    torch.testing.assert_close(lrn(x, 1, 1.0, beta, k).cpu(), expected, equal_nan=True)


def along_channels(values, device, layout, dtype=torch.float32):
    x = torch.tensor(values, dtype=dtype, device=device).view(1, -1, 1, 1)
    return layout(x.expand(2, -1, 3, 7))


@each_layout
@pytest.mark.parametrize(
    "values,settings,expected",
    [
        ([1e6, 1, 1, 1, 1], (3, 3.0), [1e-3, 1e-9, 0.353553, 0.353553, 0.438691]),
        ([1e8], (1, 1.0), [1e-4]),
        ([1, 2, 3], (2, 2.0, 1.0, 1.0, False, "torch"), [1 / 2, 1 / 3, 3 / 14]),
        ([1, 2, 3], (2, 2.0, 1.0, 1.0, False, "onnx"), [1 / 6, 1 / 7, 3 / 10]),
        ([1, 2, 3], (2, 2.0, 1.0, 1.0, False, "onednn"), [1 / 2, 2 / 5, 3 / 10]),
    ],
)
def test_known_values(backend, values, settings, expected, layout):
    y = lrn(along_channels(values, backend, layout), *settings)
    assert y[1, :, 2, 3].tolist() == pytest.approx(expected, rel=1e-5, abs=0)


@each_layout
def test_float16_squares_do_not_overflow(backend, layout):
    y = lrn(along_channels([300] * 8, backend, layout, torch.float16), 5)
    assert y[0, :3, 0, 0].tolist() == pytest.approx([74.56, 61.91, 53.35], rel=1e-3)


def test_window_within_a_channel(backend):
    y = lrn(torch.ones(1, 1, 3, 3, device=backend), 3, 9.0, 1.0, 1.0, True)
    assert (1 / y).flatten().tolist() == pytest.approx([5, 7, 5, 7, 10, 7, 5, 7, 5])


@each_algorithm
def test_dense_strides_are_kept(backend, within):
    x = torch.randn(4, 2, 3, 5, device=backend).permute(1, 2, 3, 0)
    assert lrn(x, 3, within=within).stride() == x.stride()


def test_empty_input(backend):
    x = torch.zeros(0, 3, 4, device=backend, requires_grad=True)
    lrn(x, 3).sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.large
@each_layout
@each_algorithm
def test_same_bits_for_any_thread_count(backend, threads, within, layout):
    x = layout(torch.randn(2, 70, 45, 47, device=backend)).requires_grad_()

    def results(count):
        threads(count)
        y = lrn(x, 5, 0.5, within=within)
        return y, *torch.autograd.grad(y, x, x)

    expected = results(1)
    for count in (2, 5, 64):
        assert all(map(torch.equal, results(count), expected))
