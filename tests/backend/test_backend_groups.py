"""GroupNorm under the backend. Dynamo takes its channels-last output to be planar."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from torch_dnnl_norm import _backend

from support.compiling import rewritten
from support.model_checks import fused_calls, randomize


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.conv, self.norm, self.body = nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), body

    def chain(self, x):
        return self.norm(self.conv(F.silu(self.norm(x))))

    def forward(self, x, planar):
        return self.body(self, x, planar)


def writes_to_an_alias(m, x, planar):
    y = m.norm(x * 2)
    y.permute(0, 2, 3, 1).reshape(2, -1).mul_(2)
    return m.norm(y)


def writes_to_a_copy(m, x, planar):
    y = m.norm(x)
    y.contiguous().mul_(2)
    return y


def under_autocast(m, x, planar):
    with torch.autocast("cpu"):
        return m.chain(x)


def in_checkpoints(m, x, planar):
    for body in m.chain, lambda x: F.instance_norm(x).view(x.shape) + F.group_norm(x, 2):
        x = checkpoint(body, x, use_reentrant=False)
    return F.group_norm(x, 2)


def in_a_branch(m, x, planar):
    return m.norm(torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.norm(x),)))


# Each with the number of norms that fuse.
BODIES = {
    "chain": (lambda m, x, planar: m.chain(x), 2),
    "added to planar": (lambda m, x, planar: (planar + m.norm(x)).view(2, -1), 1),
    "planar added": (lambda m, x, planar: (m.norm(x) + planar).relu(), 1),
    "made contiguous": (lambda m, x, planar: m.norm(x).contiguous().view(2, -1), 1),
    "then InstanceNorm": (lambda m, x, planar: F.instance_norm(m.norm(x)).view(2, -1), 2),
    "split": (lambda m, x, planar: m.norm(torch.cat(m.norm(x).chunk(2, 1)[::-1], 1)), 2),
    "writes to an alias": (writes_to_an_alias, 2),
    "writes to a copy": (writes_to_a_copy, 1),
    "autocast": (under_autocast, 2),
    "checkpoints": (in_checkpoints, 5),
    "cond": (in_a_branch, 0),
}


def inputs():
    x = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    return x.requires_grad_(), torch.randn(2, 4, 3, 5)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", BODIES)
def test_results_have_the_values_and_strides_of_eager_mode(name, dynamic):
    torch.compiler.reset()
    (body, fused), (x, planar), calls = BODIES[name], inputs(), []
    model = Block(body)
    expected, actual = model(x, planar), rewritten(model, calls, dynamic=dynamic)(x, planar)
    assert actual.stride() == expected.stride()
    assert len(calls) >= fused if dynamic else len(calls) == fused  # Dynamo may trace it twice.
    grad = torch.randn_like(expected)
    tolerance = {"atol": 0.1, "rtol": 0.05} if name == "autocast" else {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y, x, grad)) for y in (actual, expected)), **tolerance
    )


def test_a_channels_last_model_gets_no_copies():
    methods = []

    def backend(module, example_inputs):
        _backend.rewrite(module)
        methods.extend(node.target for node in module.graph.nodes if node.op == "call_method")
        return module.forward

    torch.compiler.reset()
    torch.compile(Block(BODIES["chain"][0]), backend=backend, fullgraph=True)(*inputs())
    assert methods == []


@pytest.mark.parametrize("activation", [F.relu, F.silu], ids=["relu", "silu"])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_parameter_that_changes_after_a_scaled_norm(name, activation):
    def body(m, x, scale):
        y = activation(m.norm(x) * scale + scale)
        with torch.no_grad():
            getattr(m.norm, name).mul_(1.5)
        return y

    def gradients(wrap):
        torch.compiler.reset()
        return torch.autograd.grad(wrap(copy.deepcopy(model))(*leaves).square().sum(), leaves)

    model = Block(body)
    model.norm = nn.InstanceNorm2d(4, affine=True)
    nn.init.normal_(model.norm.bias)
    leaves = [torch.randn(2, 4, side, side, requires_grad=True) for side in (3, 1)]
    expected, actual = gradients(lambda m: m), gradients(lambda m: rewritten(m, []))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x, scale, shift):
        return F.silu(self.norm(x) * scale + shift)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("shape", "fuses"),
    [((3, 4, 1, 1), True), ((1, 4, 1, 1), True), ((4, 1, 1), True), ((3, 1, 1, 1), False)],
    ids=str,
)
def test_it_takes_the_scales_and_shifts_that_convert_takes(shape, fuses, dynamic):
    stock, calls = randomize(Modulated()), []
    expected = [("silu" if fuses else None, False)]
    inputs = [torch.randn(each, requires_grad=True) for each in ((3, 4, 5, 5), shape, shape)]
    assert fused_calls(dn.convert(copy.deepcopy(stock)), *inputs) == expected
    torch.compiler.reset()
    outputs = [model(*inputs) for model in (rewritten(stock, calls, dynamic=dynamic), stock)]
    assert set(calls) == set(expected)  # With dynamic shapes, Dynamo may start again.
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), inputs)) for y in outputs))
