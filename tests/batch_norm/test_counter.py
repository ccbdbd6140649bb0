"""num_batches_tracked, which the kernels advance, and the cumulative average that reads it."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn

from support.marks import each_layout
from support.oracle import assert_near, exact

each_momentum = pytest.mark.parametrize("momentum", [0.1, None])


@each_layout
@each_momentum
@pytest.mark.parametrize("inplace", [False, True])
def test_follows_stock_with_no_other_operator(backend, momentum, inplace, layout):
    layer = dn.BatchNorm1d(40, momentum=momentum, inplace=inplace, device=backend)
    stock = nn.BatchNorm1d(40, momentum=momentum, dtype=torch.float64)
    for step in range(1, 4):
        x = layout(torch.randn(9, 40, 70, device=backend) * step + step)
        expected, version = stock(exact(x)), layer.num_batches_tracked._version
        with torch.set_grad_enabled(not inplace), torch.autograd.profiler.profile() as profile:
            y = layer(x)
        ran = {event.name for event in profile.function_events if event.name.startswith("aten::")}
        assert ran <= {"aten::empty", "aten::empty_strided"}
        assert (y is x) == inplace and layer.num_batches_tracked._version > version
        assert_near(y, expected)
        assert_near(layer.running_mean, stock.running_mean)
        assert_near(layer.running_var, stock.running_var)
        assert layer.num_batches_tracked.item() == step


@each_momentum
def test_an_empty_batch_counts_and_a_rejected_one_does_not(backend, momentum):
    layer = dn.BatchNorm1d(3, momentum=momentum, device=backend)
    layer(torch.zeros(0, 3, device=backend))
    for shape, error in ((1, 3), ValueError), ((4, 2), RuntimeError):
        with pytest.raises(error):
            layer(torch.ones(shape, device=backend))
    assert layer.num_batches_tracked.item() == 1 and layer.running_var.tolist() == [1, 1, 1]


@each_momentum
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_a_counter_of_another_dtype(momentum, dtype):
    layers = dn.BatchNorm1d(3, momentum=momentum), nn.BatchNorm1d(3, momentum=momentum)
    x = torch.randn(5, 3)
    for layer in layers:
        layer.num_batches_tracked = torch.tensor(2, dtype=dtype)
        layer(x)
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))


@each_momentum
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_as_stock_does(momentum, reentrant):
    layers = dn.BatchNorm1d(3, momentum=momentum), nn.BatchNorm1d(3, momentum=momentum)
    for x in torch.randn(2, 5, 3, requires_grad=True):
        for layer in layers:
            checkpoint(layer, x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))
