"""GroupNorm against the real oneDNN. `make test-onednn` has a release that is recent enough."""

import pytest
import torch

from benchmarks import onednn
from torch_dnnl_norm.functional import group_norm

from support.marks import each_layout
from support.oracle import assert_near


@pytest.mark.skipif(not onednn.has_group_norm(), reason="needs oneDNN 3.3 or later")
@each_layout
@pytest.mark.parametrize(
    "shape,groups", [((3, 12, 9), 3), ((2, 32, 5, 4), 32), ((2, 6, 3, 4, 4), 1)], ids=str
)
def test_forward_and_backward(backend, shape, groups, layout):
    x, grad, y, dx = (layout(torch.randn(shape) + 0.5) for _ in range(4))
    weight, bias, dweight, dbias = torch.randn(4, shape[1])
    mean, variance = torch.empty(2, shape[0], groups)
    forward, backward = onednn.group_norm(x, groups, 1e-3)
    shared = {"src": x, "mean": mean, "variance": variance, "scale": weight}
    forward.bind(**shared, shift=bias, dst=y)()
    backward.bind(**shared, diff_dst=grad, diff_src=dx, diff_scale=dweight, diff_shift=dbias)()

    inputs = [t.to(backend, copy=True).requires_grad_() for t in (x, weight, bias)]
    ours = group_norm(inputs[0], groups, *inputs[1:], 1e-3)
    grads = torch.autograd.grad(ours, inputs, grad.to(backend))
    for actual, expected in zip((ours, *grads), (y, dx, dweight, dbias), strict=True):
        assert_near(actual, expected, 1e-5)  # oneDNN itself computes in float32.
