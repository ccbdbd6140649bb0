"""Inputs on the edges of how the CUDA kernels divide their work, run on every backend.

The sanitizers run this file too, so most of it is small.
"""

import pytest
import torch
from oracle import DTYPES, LAYOUTS, assert_near, channels_last, exact
from test_batch_norm import batch_variance
from test_batch_norm import check as check_batch_norm
from test_lrn import check as check_lrn

from torch_dnnl_norm import Algorithm
from torch_dnnl_norm._library import ops

each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)

SHAPES = {
    "one cut pack": (3, 1),
    "three channels": (1001, 3),
    "uneven strips": (70, 136),
    "odd channels": (35, 131),
    "short planes, many rows": (33, 5, 7, 7),
    "short planes, few rows": (3, 5, 3, 3),
    "planes of whole octets": (9, 3, 8, 8),
    "planes of half octets": (45, 3, 14, 14),
    "long odd planes": (2, 3, 9001),
}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)

# Shape, size, and whether the window is within a channel.
WINDOWS = {
    "whole packs": ((2, 24, 3, 5), 5, False),
    "cut runs": ((2, 37, 3, 5), 4, False),
    "wide across": ((2, 300, 5, 7), 8, False),
    "tiles on two axes": ((1, 9, 70, 67), 4, True),
    "tiles on three axes": ((1, 2, 19, 18, 17), 3, True),
    "wider than a tile": ((2, 1, 41, 43), 36, True),
    "five axes": ((2, 2, 3, 2, 3, 2, 3), 2, True),
}
each_window = pytest.mark.parametrize("shape,size,within", WINDOWS.values(), ids=WINDOWS)


def shifted(x, offset=1):
    """A copy that starts `offset` elements into its storage, and ends where that does."""
    return x.new_empty(offset + x.numel()).as_strided(x.shape, x.stride(), offset).copy_(x)


def forward_into(output, x, stats=(None, None), residual=None, activation="relu"):
    layer = None, None, residual, 1e-5, activation, 0.0
    return ops._batch_norm_forward_into(output, x, *stats, None, *layer, True)


def backward_into(grad_input, grad, x, stats, workspace, frozen=False):
    layer = None, None, None, 1e-5, "relu", 0.0
    wanted = [not frozen] * 3
    return ops._batch_norm_backward_into(
        grad_input, grad, x, stats, workspace, *layer, frozen, wanted
    )


def lrn_into(result, grad, x, size, within):
    algorithm = Algorithm.LRN_WITHIN_CHANNEL if within else Algorithm.LRN_ACROSS_CHANNELS
    ops._lrn_into(result, grad, x, size, 0.7, 0.75, 2.0, int(algorithm))
    return result


@each_dtype
@each_shape
def test_batch_norm(backend, shape, dtype):
    check_batch_norm(backend, shape, dtype, activation="relu")
    check_batch_norm(backend, shape, dtype, activation="hardswish", residual=True)
    check_batch_norm(backend, shape, dtype, activation="leaky_relu", residual=True, training=False)


@each_shape
def test_int8(backend, shape):
    x, residual = torch.randint(-128, 128, (2, *shape), dtype=torch.int8, device=backend)
    scale = torch.arange(shape[1], device=backend) % 5 / 2 - 1
    zero = torch.zeros_like(scale)
    z = x * scale.view(-1, *[1] * (x.dim() - 2)) + residual
    for place in (torch.clone, shifted):
        layer = scale, None, place(residual), 0.0, "leaky_relu", 0.5
        y = ops._batch_norm_forward(place(x), zero, zero + 1, *layer, False)[0]
        assert torch.equal(y, torch.where(z > 0, z, z / 2).round().clamp(-128, 127).to(torch.int8))


@each_dtype
@each_shape
def test_same_bits_at_any_address_and_in_place(backend, shape, dtype):
    x, residual, grad = (torch.randn(shape).to(backend, dtype) for _ in range(3))
    y, grad_input = torch.empty_like(x), torch.empty_like(x)
    stats, workspace = forward_into(y, x, residual=residual)
    grads = backward_into(grad_input, grad, x, stats, workspace)

    for offset in (0, 1):
        moved = shifted(x, offset)
        saved = forward_into(moved, moved, residual=residual)
        assert all(map(torch.equal, (moved, *saved), (y, stats, workspace)))
        moved = shifted(residual, offset)
        saved = forward_into(moved, x, stats, moved)
        assert all(map(torch.equal, (moved, *saved), (y, stats, workspace)))
        moved = shifted(grad, offset)
        others = backward_into(moved, moved, x, stats, shifted(workspace, offset))
        assert all(map(torch.equal, (moved, *others), (grad_input, *grads)))


@each_shape
def test_workspace_has_no_stray_bits(backend, shape):
    x = torch.randn(shape, device=backend)
    y = torch.empty_like(x)
    workspace = forward_into(y, x)[1]
    assert sum(byte.bit_count() for byte in workspace.tolist()) == (y > 0).sum()


@pytest.mark.parametrize("shape", [(150, 1, 67), (9001, 1)], ids=str)
def test_outlier_where_a_thread_starts(backend, shape):
    x = torch.randn(shape[0], 40, *shape[2:]) * 1e-3
    for channel in range(40):
        x[(0, channel, channel) if x.dim() == 3 else (channel, channel)] = 1e3 + channel
    variance = batch_variance(x.to(backend))[1]
    assert_near(variance, exact(x).var([0, *range(2, x.dim())]), 1e-5)


@pytest.mark.parametrize("shape", [(70001, 3), (70001, 2, 9), (5, 70001)], ids=str)
def test_more_than_65535_rows_or_channels(backend, shape):
    check_batch_norm(backend, shape, torch.float16, activation="relu")


@each_layout
@each_dtype
@each_window
def test_lrn(backend, shape, size, within, dtype, layout):
    check_lrn(backend, shape, dtype, layout, size, 0.7, 0.75, 2.0, within)


def test_lrn_sweeps_in_chunks(backend):
    # Just over the 2^21 elements that take one round of sweeps.
    x = torch.randn(2, 1, 2, 2, 2, 2, 2, device=backend).repeat(2**15 + 1, *[1] * 6)
    y = lrn_into(torch.empty_like(x), None, x, 2, True)
    assert torch.equal(y, lrn_into(y[:2].clone(), None, x[:2], 2, True).repeat(2**15 + 1, *[1] * 6))


@each_window
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_lrn_at_any_address_and_in_place(backend, shape, size, within, dtype):
    x, grad = (channels_last(torch.randn(shape).to(backend, dtype)) for _ in range(2))
    y = lrn_into(torch.empty_like(x), None, x, size, within)
    grad_input = lrn_into(torch.empty_like(x), grad, x, size, within)
    for offset in (0, 1):
        moved = shifted(x, offset)
        assert torch.equal(lrn_into(moved, None, moved, size, within), y)
        moved = shifted(grad, offset)
        assert torch.equal(lrn_into(moved, moved, x, size, within), grad_input)
