"""Masks, signs and max pooling's indices come back exactly from their smaller forms."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from torch_dnnl_norm._recompute import compact

SPECIAL = [0.0, -0.0, 1.5, -1.5, torch.inf, -torch.inf, torch.nan, -torch.nan]
POOLS = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}


@pytest.fixture(params=["operators", "stock"])
def implementation(request, monkeypatch):
    """The stock forms serve CUDA, and run here on any device."""
    if request.param == "stock":
        for name in ("pack_bits", "unpack_bits", "pack_pool_indices", "unpack_pool_indices"):
            monkeypatch.setattr(compact, name.upper(), getattr(compact, f"{name}_with_stock"))
    return request.param


def special_values(shape, dtype, device):
    smallest = 1 if dtype is torch.bool else torch.finfo(dtype).tiny / 2
    values = torch.tensor([*SPECIAL, smallest, -smallest], dtype=torch.float64).to(dtype)
    return values[torch.randint(len(values), shape)].to(device)


def numpy_bits(flags):
    return np.packbits(flags.flatten().cpu().numpy(), bitorder="little").tolist()


@pytest.mark.parametrize("dtype", compact.BIT_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(0, 2, 2), (1, 1, 1), (1, 7, 9), (2, 4, 8), (37, 43, 47)])
def test_bits_follow_memory_order(implementation, device, dtype, shape):
    in_memory = special_values(shape, dtype, device)
    tensor = in_memory.permute(2, 0, 1)
    bits = compact.pack_bits(tensor)
    assert bits.tolist() == numpy_bits(in_memory != 0)

    for value in (1, 1 / 0.9, torch.tensor(1 / 0.7, device=device).to(dtype)):
        mask = compact.unpack_bits(bits, tensor.shape, tensor.stride(), dtype, value)
        scale = torch.as_tensor(value, dtype=torch.float64, device=device).to(dtype)
        assert mask.dtype == dtype and torch.equal(mask, (tensor != 0) * scale)
        assert mask.stride() == tensor.stride()


@pytest.mark.parametrize("dtype", compact.BIT_DTYPES[1:], ids=str)
def test_positive_bits_are_where_relu_passes_the_gradient(implementation, device, dtype):
    tensor = special_values((1001,), dtype, device)[1:]
    passed = torch.ops.aten.threshold_backward(torch.ones_like(tensor), tensor, 0)
    assert compact.pack_positive(tensor).tolist() == numpy_bits(passed != 0)


@pytest.mark.parametrize("axes", POOLS)
def test_pool_indices_of_random_windows(implementation, device, axes):
    rng = random.Random(axes)
    for _ in range(100):
        kernel, stride, dilation = ([rng.randint(1, 4) for _ in range(axes)] for _ in range(3))
        padding = [rng.randint(0, size // 2) for size in kernel]
        spans = zip(kernel, dilation, padding, strict=True)
        sizes = [max(1, (k - 1) * d + 1 - 2 * p) + rng.randint(0, 5) for k, d, p in spans]
        x = torch.randn(2, *sizes, rng.choice([1, 3, 19]), device=device).movedim(-1, 1)
        x[torch.rand_like(x) < 0.02] = torch.nan
        # Only the CPU's own loops know what its three-dimensional kernel makes of minus infinity.
        if axes < 3 or implementation == "operators":
            x[torch.rand_like(x) < rng.choice([0, 0.9, 1])] = -torch.inf
        x = rng.choice([x, x.contiguous(), x[0].contiguous()])
        arguments = kernel, stride, padding, dilation
        _, indices = POOLS[axes](x, *arguments, ceil_mode=rng.random() < 0.5, return_indices=True)
        if rng.random() < 0.2:
            indices = indices.mT.contiguous().mT

        window = compact.pool_window(x, axes, *arguments)
        places = compact.pack_pool_indices(indices, window)
        assert places.dtype == torch.uint8
        assert torch.equal(compact.unpack_pool_indices(places, window), indices), window


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pool_indices_on_several_threads(device, layout, threads):
    threads(3)
    x = torch.randn(5, 7, 130, 130, device=device).contiguous(memory_format=layout)
    indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)[1]
    window = compact.pool_window(x, 2, [3], [2], [1])
    restored = compact.unpack_pool_indices(compact.pack_pool_indices(indices, window), window)
    assert torch.equal(restored, indices) and restored.stride() == indices.stride()


def test_stock_operators_keep_the_index_that_cuda_gives_an_empty_window():
    indices = torch.zeros(1, 2, 3, 3, dtype=torch.int64)
    window = compact.pool_window(torch.empty(1, 2, 6, 6), 2, [2])
    places = compact.pack_pool_indices_with_stock(indices, *window)
    assert torch.equal(compact.unpack_pool_indices_with_stock(places, *window), indices)


def test_a_window_too_large_for_a_byte_is_declined():
    x = torch.empty(1, 1, 20, 20, 20)
    assert compact.pool_window(x[0], 2, [15, 17]) and compact.pool_window(x, 3, [6])
    assert compact.pool_window(x[0], 2, [16]) is None and compact.pool_window(x, 3, [7]) is None


def test_bad_arguments_raise():
    window = compact.pool_window(torch.empty(1, 4, 4), 2, [2])
    with pytest.raises(ValueError, match="dense"):
        compact.pack_bits(torch.ones(8)[::2])
    with pytest.raises(NotImplementedError, match="dtype"):
        compact.pack_bits(torch.ones(8, dtype=torch.int32))
    with pytest.raises(ValueError, match="2 contiguous bytes"):
        compact.unpack_bits(torch.ones(1, dtype=torch.uint8), [9], [1], torch.float32)
    with pytest.raises(ValueError, match="outside its window"):
        compact.pack_pool_indices(torch.full((1, 2, 2), 99), window)
    with pytest.raises(ValueError, match="for each axis"):
        compact.pack_pool_indices(torch.zeros(1, 2, 2).long(), window._replace(stride=[2]))


def test_fake_tensors_have_the_real_shapes_and_strides():
    x = torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    indices = F.max_pool2d(x, 2, return_indices=True)[1]
    window = compact.pool_window(x, 2, [2])
    for operator, *arguments in (
        (compact.PACK_BITS, x, True),
        (compact.UNPACK_BITS, compact.pack_bits(x), x.shape, x.stride(), x.dtype, 2.0),
        (compact.PACK_POOL_INDICES, indices, *window),
        (compact.UNPACK_POOL_INDICES, compact.pack_pool_indices(indices, window), *window),
    ):
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
