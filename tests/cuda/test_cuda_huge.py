"""Tensors of more than 2^32 elements, checked at their far end.

The emulator runs only the outermost blocks of each grid, on memory that is otherwise untouched.
"""

import contextlib
import math
import mmap

import pytest
import torch
import torch.nn.functional as F

from support import emulation, oracle
from support.kernel_calls import backward_into, forward_into, lrn_into, ops
from support.oracle import assert_near, away_from_kinks, exact

DTYPE = torch.bfloat16


@pytest.fixture(
    params=[
        pytest.param("cuda_emulated", marks=pytest.mark.emulator),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def zeros(request):
    """Makes a huge tensor."""

    def reserved(shape):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        memory = mmap.mmap(-1, math.prod(shape) * DTYPE.itemsize, flags)
        with contextlib.suppress(OSError):  # Refused by a kernel that has no huge pages anyway.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(memory, dtype=DTYPE).view(shape)

    if request.param == "cuda_emulated":
        with emulation.emulate(outermost_blocks=8):
            yield reserved
        return
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of GPU memory")
    yield lambda shape: torch.zeros(shape, dtype=DTYPE, device="cuda")
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(2048, 2**21 + 8), (4, 2**20 + 1, 1025)], ids=str)
def test_many_channels(zeros, shape):
    x, y = zeros(shape), zeros(shape)
    stock = exact(x[:, -2:].normal_(), True)
    z = F.batch_norm(stock, None, None, training=True)
    stats, workspace = forward_into(y, x)
    assert_near(y[:, -2:], z.relu())

    y[:, -2:] = away_from_kinks(torch.randn_like(z), z, "relu")
    z.relu().backward(exact(y[:, -2:]))
    layer = None, None, None, 1e-5, "relu", 0.0
    ops._norm_backward_into(y, y, x, stats, workspace, False, [0] * 6, *layer)
    assert_near(y[:, -2:], stock.grad)


@pytest.mark.parametrize("channels_last", [False, True])
def test_many_samples_with_groups(zeros, channels_last):
    samples, channels, positions = 2**18 + 3, 4, 2**12 + 4

    def tensor():
        if channels_last:
            return zeros((samples, positions, channels)).movedim(-1, 1)
        return zeros((samples, channels, positions))

    x, y = tensor(), tensor()
    stock = exact(x[-1:].normal_(), True)
    z = F.group_norm(stock, 2)
    layer = None, None, None, 1e-5, "relu", 0.0, None, None, 2
    _, *saved = ops._norm_forward_into(y, x, *[None] * 4, False, True, *layer)
    assert_near(y[-1:], z.relu())

    y[-1:] = away_from_kinks(torch.randn_like(z), z, "relu")
    z.relu().backward(exact(y[-1:]))
    ops._norm_backward_into(y, y, x, *saved, False, [0] * 6, *layer)
    assert_near(y[-1:], stock.grad)


@pytest.mark.parametrize("shape", [(2**32 // 3 + 999, 3), (1, 1, 2**32 + 999)], ids=str)
def test_long_channels(zeros, shape):
    x = zeros(shape)
    end = x.view(-1)[-900:].normal_()
    expected = exact(end).relu() / 2
    given = torch.tensor([[0], [4 - 1e-5]], dtype=torch.float64, device=x.device)
    stats, workspace = forward_into(x, x, given.expand(2, shape[1]))
    assert_near(end, expected)
    end.fill_(1)
    backward_into(x, x, None, stats, workspace, frozen=True)
    assert_near(end, (expected > 0) / 2)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "sample,size,within", [((2, 5, 5), 3, False), ((16, 3, 3), 5, False), ((8, 5, 5), 3, True)]
)
def test_lrn(zeros, sample, size, within, channels_last):
    rows = 2**32 // math.prod(sample) + 2

    def tensor():
        if channels_last:
            return zeros((rows, *sample[1:], sample[0])).movedim(-1, 1)
        return zeros((rows, *sample))

    x, grad, result = tensor(), tensor(), tensor()
    stock = exact(x[-1:].normal_(), True)
    expected = oracle.lrn(stock, size, 0.7, 0.75, 2.0, within)
    expected.backward(exact(grad[-1:].normal_()))
    assert_near(lrn_into(result, None, x, size, within)[-1:], expected)
    assert_near(lrn_into(result, grad, x, size, within)[-1:], stock.grad)
