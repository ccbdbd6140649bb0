"""In eager mode, backward gets only as much of a tensor as it reads."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn
from benchmarks.memory import allocations

FROZEN = torch.randn(8, 8, 3, 3, generator=torch.Generator().manual_seed(0))


def frozen_norm(h):
    mean, var, weight, bias = FROZEN[:4, :, 0, 0].to(h).abs().contiguous()
    return F.batch_norm(h, mean, var, weight, bias)


# Each with the bytes that it may hold for an element of its input.
CASES = {
    "dropout": (lambda h: F.dropout(h, 0.3), 1 / 8),
    "fused dropout": (lambda h: torch.native_dropout(h, 0.3, True)[0], 1 / 8),
    "a boolean mask": (lambda h: h.masked_fill(h.cumsum(1) > 0, 1), 1 / 8),
    "ReLU": (F.relu, 1 / 8),
    "ReLU in place": (torch.relu_, 1 / 8),
    "leaky ReLU": (F.leaky_relu, 1 / 8),
    "leaky ReLU in place": (F.leaky_relu_, 1 / 8),
    "max pooling": (lambda h: F.max_pool2d(h, 3, 2, 1), 1 / 4),
    "max pooling of rows": (lambda h: F.max_pool1d(h.flatten(2), 2), 1 / 2),
    "max pooling of volumes": (lambda h: F.max_pool3d(h[:, None], 2), 1 / 8),
    "a huge window": (lambda h: F.max_pool2d(h, 17, 1, 8), 8),
    "average pooling": (lambda h: F.avg_pool2d(h, 2), 0),
    "reflection": (lambda h: F.pad(h, (1, 1, 1, 1), "reflect"), 0),
    "a frozen convolution": (lambda h: F.conv2d(h, FROZEN.to(h.device)), 0),
    "a frozen norm": (frozen_norm, 0),
}
# Their gradients are summed by atomics there.
VARY_ON_CUDA = {"max pooling of volumes", "reflection"}


def images(device, layout):
    x = torch.randn(4, 8, 32, 32, generator=torch.Generator().manual_seed(1))
    x[0, 0, :4, :4], x[1, 0, 0, :3] = -torch.inf, torch.tensor([torch.nan, 0.0, -0.0])
    return x.to(device, memory_format=layout).requires_grad_()


def forward(function, x, block):
    torch.manual_seed(0)
    with block():
        return function(x.roll(1, 0))


@pytest.fixture
def blanks_hold_nan():
    """Deterministic mode fills new memory with NaN, which shows if backward reads a blank."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("blanks_hold_nan")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", CASES)
def test_first_and_second_gradients_keep_their_bits(name, layout, device):
    if device == "cuda" and name in VARY_ON_CUDA:
        pytest.skip("stock does not repeat its own bits")
    results = []
    for block in (contextlib.nullcontext, dn.recompute):
        y = forward(CASES[name][0], x := images(device, layout), block)
        seed, state = torch.randn_like(y).requires_grad_(), torch.get_rng_state()
        root, y = torch.autograd.graph.get_gradient_edge(y), None
        (first,) = torch.autograd.grad([root], x, [seed], create_graph=True)
        results.append((first, first.stride(), torch.autograd.grad(first.sin().sum(), seed), state))
    assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_no_more_is_held_than_backward_reads(name):
    (function, size), x = CASES[name], images("cpu", torch.contiguous_format)
    held, stock = (
        allocations(partial(forward, lambda h: function(h).sum(), x, block), "cpu")[0]
        for block in (dn.recompute, contextlib.nullcontext)
    )
    assert size * x.numel() <= held <= size * x.numel() + 1024 < stock


@pytest.mark.usefixtures("blanks_hold_nan")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kind", ["convolution", "depthwise", "transposed", "dilated", "norm"])
def test_a_layer_that_trains_only_its_bias_keeps_no_input(kind, layout):
    layer = {
        "convolution": nn.Conv2d(8, 8, 3),
        "depthwise": nn.Conv2d(8, 8, 3, groups=8),
        "transposed": nn.ConvTranspose2d(8, 8, 2, 2),
        "dilated": nn.Conv2d(8, 8, 3, dilation=2, dtype=torch.float64),
        "norm": nn.BatchNorm2d(8).eval(),
    }[kind]
    layer.weight.requires_grad_(False)
    x, gradients = images("cpu", layout).to(layer.bias.dtype), []
    for block in (contextlib.nullcontext, dn.recompute):
        y = forward(layer, x, block)
        gradients.append(torch.autograd.grad(y, (x, layer.bias), torch.randn_like(y)))
    assert_close(*gradients, rtol=0, atol=0)
    held, _ = allocations(partial(forward, lambda h: layer(h).sum(), x, dn.recompute), "cpu")
    assert held <= 1024


def test_a_view_whose_base_was_written_is_still_an_input():
    gradients = []
    for block in (contextlib.nullcontext, dn.recompute):
        x = images("cpu", torch.contiguous_format)
        with block():
            h = x.roll(1, 0)
            view = h.flatten(0, 1)
            h.mul_(2)  # The view gets its new node only when the pooling asks for it.
            loss = F.max_pool2d(view, 2).sum()
        gradients.append(torch.autograd.grad(loss, x))
    assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ReLU", "max pooling", "a frozen convolution"])
def test_changing_what_stock_saved_still_raises(name):
    with dn.recompute():
        h = images("cpu", torch.contiguous_format).roll(1, 0)
        y = CASES[name][0](h)
        loss = y.sum()
    (y if name == "ReLU" else h).detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
