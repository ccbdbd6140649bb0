"""GroupNorm's and InstanceNorm's values on every backend, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from torch_dnnl_norm.functional import group_norm, instance_norm

from support.group_checks import OPTIONAL, check_group_norm, definition
from support.marks import each_dtype, each_layout
from support.oracle import ACTIVATIONS, DTYPES, LAYOUTS, assert_near, exact, scrambled

EVERY_ACTIVATION = [*ACTIVATIONS, "prelu"]
# Planes of up to 128 elements, or 64 on CUDA, have kernels of their own.
each_plane = pytest.mark.parametrize("plane", [(4, 7), (3, 43)], ids=["small planes", "large"])


def test_the_definition_is_stocks():
    x, (weight, bias) = torch.randn(2, 6, 5).double(), torch.randn(2, 6).double()
    assert_near(definition(x, 3, weight=weight, bias=bias)[1], F.group_norm(x, 3, weight, bias))
    assert_near(definition(x, 6)[1], F.instance_norm(x))


@each_layout
@each_dtype
@pytest.mark.parametrize("activation", EVERY_ACTIVATION)
@each_plane
def test_every_fusion(backend, plane, activation, dtype, layout):
    for groups, present in (3, OPTIONAL), (None, OPTIONAL[:2]):
        options = {"activation": activation, "present": present}
        check_group_norm(backend, (2, 12, *plane), groups, dtype, layout, **options)


def large(*case):
    return pytest.param(*case, marks=pytest.mark.large)


@each_layout
@pytest.mark.parametrize(
    "shape,groups",
    [
        *[((2, 1), 1), ((3, 5), 5), ((1, 6), 2), ((37, 12), 3), ((2, 6, 1, 1), 6)],
        *[((1, 1, 33), 1), ((2, 1, 32), 1), ((3, 7, 5, 3), 1), ((3, 7, 5, 3), 7)],
        *[((2, 130, 2, 4), 2), ((2, 130, 4, 4), 1), ((5, 66, 17), 3), ((2, 3, 4, 4, 6), None)],
        *[((1, 2, 9001), 1), ((2, 6, 2, 3, 2, 4), 2), ((3, 24, 7, 7), 4), ((2, 3, 1040), None)],
        *[((131, 10), 2), ((3, 1100), 100), ((2, 600, 2), 1), ((2, 66, 9, 9), 3), ((5, 3, 131), 1)],
        *[large((2, 1040, 8, 8), 1), large((40, 83, 129), 1), large((9000, 16), 8)],
        *[large((70, 83, 27), 1), large((900, 30), 5), large((130, 96, 3), 24)],
        *[large((2, 4112, 3, 3), 2), large((3, 4096, 2), 1024), large((5, 320, 16, 16), 32)],
        *[large((1, 3, 225, 223), 1), large((3, 10, 40, 40, 21), None)],
    ],
    ids=str,
)
def test_shapes(backend, shape, groups, layout):
    for activation, dtype, present in (
        ("relu", torch.bfloat16, OPTIONAL),
        ("relu", torch.float32, OPTIONAL[:2]),
        ("silu", torch.float32, OPTIONAL),
    ):
        options = {"activation": activation, "present": present}
        check_group_norm(backend, shape, groups, dtype, layout, **options)


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_axes_and_choice_of_arguments_and_gradients(backend, seed):
    rng = random.Random(seed)
    for _ in range(12):
        groups, size = rng.choice([1, 2, 3]), rng.choice([1, 2, 8])
        spatial = [rng.choice([1, 2, 5, 9]) for _ in range(rng.randint(0, 2))]
        check_group_norm(
            backend,
            (rng.choice([1, 2, 3]), groups * size, 8, *spatial),
            rng.choice([groups, groups, None]),
            rng.choice(DTYPES),
            lambda x: scrambled(x, rng),
            activation=rng.choice(EVERY_ACTIVATION),
            present=[name for name in OPTIONAL if rng.random() < 0.6],
            frozen=[name for name in ("x", *OPTIONAL) if rng.random() < 0.3],
        )


@each_layout
@pytest.mark.parametrize("groups", [2, None])
@pytest.mark.parametrize("mean,deviation", [(1e4, 1), (0, 1e30), (1e30, 1e29)], ids=str)
@each_plane
def test_extreme_scales(backend, plane, mean, deviation, groups, layout):
    options = {"mean": mean, "deviation": deviation, "activation": "silu"}
    check_group_norm(backend, (2, 8, *plane), groups, torch.float32, layout, **options)


@each_layout
@each_plane
def test_channels_of_a_group_far_apart(backend, plane, layout):
    x = layout(torch.randn(2, 4, *plane) + torch.tensor([1e4, -3e3, 0, 1]).view(4, 1, 1))
    assert_near(group_norm(x.to(backend), 2), definition(exact(x), 2)[1])


@each_layout
@each_dtype
@each_plane
def test_a_constant_input_gives_the_bias(backend, plane, dtype, layout):
    x = layout(torch.full((2, 6, *plane), 1234.5, dtype=dtype, device=backend)).requires_grad_()
    weight, bias = torch.randn(2, 6).to(backend, dtype)
    y = group_norm(x, 2, weight, bias)
    assert torch.equal(y, bias.view(6, 1, 1).expand_as(y))
    y.backward(torch.randn_like(y))
    assert x.grad.isfinite().all()


@each_layout
@each_plane
def test_a_weight_or_a_scale_of_zero(backend, plane, layout):
    weight, scale = torch.tensor([0.0, 1, 0, 0]), torch.tensor([[1.0, 2, 3, 4], [1, 0, 1, 0]])
    given = {"x": layout(torch.randn(2, 4, *plane)), "weight": weight, "sample_scale": scale}
    ours = {name: t.to(backend).requires_grad_() for name, t in given.items()}
    stock, grad = {name: exact(t, True) for name, t in given.items()}, torch.randn(2, 4, *plane)
    x, *rest = ours.values()
    group_norm(x, 2, rest[0], sample_scale=rest[1]).backward(grad.to(backend))
    definition(groups=2, **stock)[1].backward(exact(grad))
    for name in given:
        assert_near(ours[name].grad, stock[name].grad, what=name)


@each_layout
@each_plane
def test_nan_stays_in_its_group(backend, plane, layout):
    x = torch.randn(2, 8, *plane)
    x[1, 5, 0, 0] = torch.nan
    y = group_norm(layout(x).to(backend), 4, activation="relu")
    assert torch.equal(y.isnan().cpu(), F.group_norm(x, 4).isnan())


@each_layout
@pytest.mark.parametrize("momentum", [0.0, 0.1, 1, 1.5])
@each_plane
def test_running_statistics(backend, plane, momentum, layout):
    x = layout(3 * torch.randn(3, 8, *plane) + 2).to(backend).requires_grad_()
    running, weight = (torch.rand(2, 8) + 1).to(backend).unbind(), torch.randn(8).to(backend)
    stock, stock_x = [exact(t) for t in running], exact(x, True)
    scale, grad = torch.randn(3, 8, 1, 1).to(backend), torch.randn_like(x)
    for use_input_stats in True, False:
        settings = use_input_stats, momentum
        y = instance_norm(
            x, *running, weight, None, *settings, activation="elu", sample_scale=scale
        )
        z = F.instance_norm(stock_x, *stock, exact(weight), None, *settings)
        expected = F.elu(z * exact(scale))
        assert_near(y, expected)
        assert_near(torch.stack(running), torch.stack(stock))
        assert_near(
            *torch.autograd.grad(y, x, grad), *torch.autograd.grad(expected, stock_x, exact(grad))
        )


@each_layout
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@each_plane
def test_in_place(backend, plane, activation, layout):
    x, residual = (layout(torch.randn(3, 8, *plane)).to(backend) for _ in range(2))
    options = {"activation": activation, "residual": residual}
    expected = group_norm(x, 2, **options)
    assert group_norm(x, 2, inplace=True, **options) is x
    assert torch.equal(x, expected)
    needed = x.requires_grad_() * 1
    assert group_norm(needed, 2, inplace=True) is not needed


@pytest.mark.large
@each_layout
@pytest.mark.parametrize(
    "shape,groups",
    [
        ((1, 4, 300, 301), 1),
        ((5, 64, 24, 24), 8),
        ((300, 48, 4, 4), 3),
        ((2, 6, 100_000), 6),
        ((9001, 15), 3),
        ((301, 3, 131), 3),
    ],
    ids=str,
)
def test_bits_do_not_depend_on_the_threads(backend, threads, shape, groups, layout):
    x, grad = (layout(torch.randn(shape, dtype=torch.float64)).to(backend) for _ in range(2))
    inputs = [t.requires_grad_() for t in (x, *torch.randn(2, shape[1]).to(x))]
    results = []
    for count in 1, 2, 3, 7:
        threads(count)
        y = group_norm(x, groups, *inputs[1:], activation="leaky_relu")
        results.append([y, *torch.autograd.grad(y, inputs, grad)])
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("first,second", [list(LAYOUTS), list(LAYOUTS)[::-1]])
@each_plane
def test_a_hook_may_change_the_saved_layout(backend, plane, activation, first, second):
    def rearranged(t):
        return LAYOUTS[second](t) if t.dim() == 4 else t

    with torch.autograd.graph.saved_tensors_hooks(rearranged, lambda t: t):
        options = {"activation": activation, "present": OPTIONAL}
        check_group_norm(backend, (3, 8, *plane), 2, torch.float32, LAYOUTS[first], **options)


@each_plane
@each_dtype
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_saved_statistics_repeat_the_bits_in_any_layout(backend, activation, dtype, plane):
    """`recompute` rebuilds an output that way."""
    ops, x = torch.ops.dnnl_norm, (torch.randn(3, 8, *plane) * 3 + 100).to(backend, dtype)
    layer = *torch.randn(2, 8).to(x), None, 1e-5, activation, 0.0, None, None, 4
    y, stats, _ = ops._norm_forward(x, None, None, True, *layer)
    for arrange in LAYOUTS.values():
        assert torch.equal(ops._norm_apply(arrange(x), stats, *layer)[0], y)


def test_one_tensor_for_both_running_statistics():
    x, ours, stock = torch.randn(3, 4, 6), torch.ones(4), torch.ones(4)
    torch.ops.dnnl_norm.instance_norm(x, ours, ours)
    torch.nn.functional.instance_norm(x, stock, stock)
    torch.testing.assert_close(ours, stock)


def test_running_statistics_that_partly_overlap_are_refused():
    memory = torch.ones(6)
    with pytest.raises((RuntimeError, ValueError), match="running_mean"):
        torch.ops.dnnl_norm.instance_norm(torch.randn(3, 4, 6), memory[:4], memory[2:])
    assert memory.eq(1).all()


def test_running_statistics_within_an_overwritten_input_are_refused():
    x = torch.randn(3, 4, 6)
    before, variance = x.clone(), x[0, 0, :4]
    with pytest.raises((RuntimeError, ValueError), match="running statistics"):
        instance_norm(x, torch.zeros(4), variance, inplace=True)
    assert torch.equal(x, before)
