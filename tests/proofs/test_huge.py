"""Tensors of more than 2^31 elements. This needs 14 GiB of memory."""

import pytest
import torch
import torch.nn.functional as F

from torch_dnnl_norm.functional import batch_norm, group_norm, local_response_norm

from support.oracle import LAYOUTS, assert_near, exact

SAMPLE = (1, 80, 57, 61)
PAIRS = {
    "batch_norm": (
        lambda x: batch_norm(x, None, None, training=True, activation="relu"),
        lambda x: F.batch_norm(x, None, None, training=True).relu(),
    ),
    "group_norm": (
        lambda x: group_norm(x, 5, activation="relu"),
        lambda x: F.group_norm(x, 5).relu(),
    ),
    "lrn": (lambda x: local_response_norm(x, 5, 1.0), lambda x: F.local_response_norm(x, 5, 1.0)),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("ours,stock", PAIRS.values(), ids=PAIRS)
def test_every_copy_of_a_sample_gets_its_result(ours, stock, layout):
    sample = torch.randn(SAMPLE).bfloat16()
    stock_x = exact(sample, True)
    expected = stock(stock_x)
    expected.backward(exact(sample))

    x = layout(sample.expand(2**31 // sample.numel() + 50, *SAMPLE[1:])).requires_grad_()
    y = ours(x)
    y.backward(x.detach())
    for actual, right in (y, expected), (x.grad, stock_x.grad):
        assert_near(actual[-1:], right)
        assert all((part == actual[-1]).all() for part in actual.detach().split(256))
