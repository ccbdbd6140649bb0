"""Inputs on the edges of how the CUDA kernels divide their work, run on every backend.

The sanitizers run this file too, so it launches every kernel, and most of it is small.
"""

import pytest
import torch

from torch_dnnl_norm._core.library import ops

from support.group_checks import OPTIONAL, check_group_norm
from support.kernel_calls import (
    EDGE_SHAPES,
    GROUP_SHAPES,
    backward_into,
    forward_into,
    launch_every_kernel,
    lrn_into,
)
from support.layer_checks import batch_variance, check_batch_norm, check_lrn
from support.marks import each_dtype, each_layout
from support.masking import check_masked
from support.oracle import assert_near, channels_last, exact

each_shape = pytest.mark.parametrize("shape", EDGE_SHAPES.values(), ids=EDGE_SHAPES)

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


@each_layout
def test_every_kernel_gives_the_same_bits_on_every_run(backend, layout):
    x = layout(torch.randn(6, 24, 12, 12, device=backend))
    assert all(map(torch.equal, launch_every_kernel(x), launch_every_kernel(x)))


@each_dtype
@each_shape
def test_batch_norm(backend, shape, dtype):
    check_batch_norm(backend, shape, dtype, activation="relu")
    check_batch_norm(backend, shape, dtype, activation="hardswish", residual=True)
    check_batch_norm(backend, shape, dtype, activation="leaky_relu", residual=True, training=False)


@each_dtype
@pytest.mark.parametrize(
    "name", ["odd channels", "short planes, few rows", "planes of half octets"]
)
def test_masks(backend, name, dtype):
    check_masked(backend, EDGE_SHAPES[name], dtype, activation="relu", residual=True)
    check_masked(backend, EDGE_SHAPES[name], dtype, activation="silu", training=False)


@each_layout
@each_dtype
@pytest.mark.parametrize("shape,groups", GROUP_SHAPES.values(), ids=GROUP_SHAPES)
def test_groups(backend, shape, groups, dtype, layout):
    """PReLU takes the general kernels, as a mask does."""
    for activation, present in ("relu", OPTIONAL[:2]), ("silu", OPTIONAL), ("prelu", ["residual"]):
        options = {"activation": activation, "present": present}
        check_group_norm(backend, shape, groups, dtype, layout, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_merge_of_ranks(backend, dtype):
    parts = torch.randn(3, 7, 300, dtype=dtype, device=backend)
    running = torch.zeros(2, 300, dtype=dtype, device=backend)
    ops._norm_merge(torch.stack([ops._norm_stats(x) for x in parts]), *running, 1.0)
    assert_near(running, torch.stack(torch.var_mean(exact(parts), (0, 1))[::-1]))


@each_shape
def test_int8(backend, shape):
    x, residual = torch.randint(-128, 128, (2, *shape), dtype=torch.int8, device=backend)
    scale = torch.arange(shape[1], device=backend) % 5 / 2 - 1
    zero = torch.zeros_like(scale)
    z = x * scale.view(-1, *[1] * (x.dim() - 2)) + residual
    for place in (torch.clone, shifted):
        layer = scale, None, place(residual), 0.0, "leaky_relu", 0.5
        y = ops._norm_forward(place(x), zero, zero + 1, False, *layer)[0]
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
    bits, tag = workspace[:-8].tolist(), bytes(workspace[-8:].tolist())
    assert sum(byte.bit_count() for byte in bits) == (y > 0).sum()
    axes = range(sum(extent > 1 for extent in shape))
    assert int.from_bytes(tag, "little") == sum(axis << 4 * axis for axis in axes)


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
