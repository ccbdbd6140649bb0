"""Whatever a norm takes in, its result has stock's strides, even on axes of length 1."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm._norm.pointwise_layout import result_strides

from support import report_check


def strided(rng, shape):
    """In a usual order of axes or in any, and sometimes with gaps."""
    axes = list(range(len(shape)))
    order = rng.choice([axes, [0, *axes[2:], 1][: len(axes)], rng.sample(axes, len(axes))])
    whole = torch.empty_permuted([size + (rng.random() < 0.1) for size in shape], order)
    return whole.double().normal_()[tuple(slice(size) for size in shape)]


def test_the_rule_is_that_of_stocks_operators():
    rng = random.Random(0)
    for _ in range(3000):
        shape = torch.Size(rng.choices([1, 1, 2, 3], k=rng.randint(2, 5)))
        smaller = [rng.choice([1, size]) for size in shape[rng.choice([0, 1]) :]]
        x, other = strided(rng, shape), strided(rng, rng.choice([shape, smaller]))
        for operands in [x], [x, other], [other, x], [other.expand(shape), x]:
            expected = torch.add(*operands) if operands[1:] else x.relu()
            geometries = [(each.shape, each.stride()) for each in operands]
            assert result_strides(shape, *geometries) == expected.stride(), geometries


class Block(nn.Module):
    def __init__(self, norm, activation, step):
        super().__init__()
        self.norm, self.activation, self.step = norm, activation, step

    def forward(self, x, other, cells):
        if self.step == "in place, to the other":
            total = other.clone() * 2
            total += self.norm(x)
            return self.activation(total)
        z = self.norm(x)
        if self.step == "add":
            z = z + other
        elif self.step == "add first":
            z = other + z
        elif self.step == "in place":
            z += other
        elif self.step == "scale":
            z = z * cells + cells
        elif self.step == "scale first":
            z = cells + cells * z
        return self.activation(z)


ACTIVATIONS = [
    *(nn.Identity(), nn.ReLU(), nn.ReLU(True), nn.LeakyReLU(), nn.ReLU6(), nn.SiLU(), nn.GELU()),
    *(nn.SiLU(True), nn.Hardswish(), nn.GELU("tanh"), nn.Mish(), nn.ELU(), nn.PReLU()),
]
STEPS = [None, "add", "add first", "in place", "in place, to the other", "scale", "scale first"]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("kind", ["batch", "group", "ours"])
def test_a_block_gives_stocks_strides(kind, step):
    rng, fused = random.Random(f"{kind} {step}"), 0
    for activation in ACTIVATIONS:
        channels = rng.choice([1, 4, 4])
        norms = {"batch": nn.BatchNorm2d, "ours": dn.BatchNorm2d}
        norm = norms[kind](channels) if kind in norms else nn.GroupNorm(1, channels)
        stock = Block(norm, activation, step).double().eval()
        ours = dn.convert(copy.deepcopy(stock))
        for _ in range(25):
            shape = (rng.choice([1, 2, 2]), channels, *rng.choices([1, 1, 2], k=2))
            if kind == "group" and shape == (1, 1, 1, 1):
                continue
            inputs = [strided(rng, each) for each in (shape, shape, (*shape[:2], 1, 1))]
            with torch.set_grad_enabled(rng.random() < 0.5), report_check.recording() as calls:
                actual, expected = ours(*inputs), stock(*inputs)
            fused += any(call[1] is not None for call in calls)
            assert actual.stride() == expected.stride(), (activation, [x.stride() for x in inputs])
            assert_close(actual, expected)
    assert fused > 100 or (kind != "group" and step in ("scale", "scale first"))
