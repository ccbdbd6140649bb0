"""PReLU, whose slope is a parameter, against stock in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm.functional import batch_norm

from support.kernel_calls import EDGE_SHAPES
from support.marks import each_dtype, each_layout
from support.masking import pack, poisoned, random_mask, scatter
from support.oracle import LAYOUTS, assert_near, away_from_kinks, exact


def check_prelu(
    device, shape, dtype=torch.float32, layout=LAYOUTS["planar"], *, shared=False, adds=False,
    masks=False, training=True, run=batch_norm,
):  # fmt: skip
    wide, channels = torch.promote_types(dtype, torch.float32), shape[1]
    mask = random_mask(shape) if masks else torch.ones(shape[0], *shape[2:]).bool()

    def full(values):
        return layout(poisoned(values, mask).to(device, dtype))

    vectors = [
        torch.randn(size).to(device, wide)
        for size in (channels, channels, 1 if shared else channels)
    ]
    ours = [full(torch.randn(shape) + 1), *vectors, *[full(torch.randn(shape))] * adds]
    stock = [exact(t.requires_grad_(), True) for t in ours]
    running = (torch.rand(2, channels) + 0.5).to(device, wide)
    z = F.batch_norm(pack(stock[0], mask), *exact(running), *stock[1:3], training)
    z = z + pack(stock[4], mask) if adds else z
    expected = scatter(F.prelu(z, stock[3]), mask)
    y = run(
        *(ours[0], *running, *ours[1:3], training),
        activation="prelu",
        negative_slope=ours[3],
        residual=ours[4] if adds else None,
        mask=mask.to(device) if masks else None,
    )
    assert_near(y, expected)
    grad = full(away_from_kinks(torch.randn(shape), scatter(z, mask), "relu"))
    actual, wanted = (
        torch.autograd.grad(y, ours, grad),
        torch.autograd.grad(expected, stock, exact(grad)),
    )
    for each, right in zip(actual, wanted, strict=True):
        # Where a sum cancels, rounding still goes with the size of the terms in it.
        assert_near(each, right, floor=(z.numel() / each.numel()) ** 0.5 * z.abs().max().item())


@each_layout
@each_dtype
def test_every_kind_of_call(backend, dtype, layout):
    for option in ({}, {"shared": True}, {"adds": True}, {"training": False}):
        for masks in (False, True):
            check_prelu(backend, (3, 19, 45), dtype, layout, masks=masks, **option)


@pytest.mark.parametrize("shape", EDGE_SHAPES.values(), ids=EDGE_SHAPES)
def test_shapes(backend, shape):
    check_prelu(backend, shape)


@pytest.mark.large
@each_layout
def test_several_threads(backend, layout):
    check_prelu(backend, (8, 70, 30, 31), layout=layout, adds=True)


class Subclass(torch.Tensor):
    """Runs on the reference."""


def on_reference(x, *args, **kwargs):
    return batch_norm(x.as_subclass(Subclass), *args, **kwargs).as_subclass(torch.Tensor)


@pytest.mark.parametrize("masks", [False, True])
def test_the_reference_and_a_compiled_graph(masks):
    torch.compiler.reset()
    for run in on_reference, torch.compile(batch_norm, backend="aot_eager", fullgraph=True):
        check_prelu("cpu", (4, 3, 20), torch.float64, shared=masks, masks=masks, adds=True, run=run)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("slopes", [(), (1,), (3,)], ids=str)
def test_derivatives(device, slopes, training):
    def function(x, residual, weight, bias, slope):
        running = torch.ones(2, 3, dtype=torch.float64, device=device)
        options = {"activation": "prelu", "negative_slope": slope, "residual": residual}
        return batch_norm(x, *running, weight, bias, training, **options)

    make = functools.partial(torch.randn, dtype=torch.float64, device=device, requires_grad=True)
    inputs = [make(shape) for shape in ((2, 3, 3), (2, 3, 3), 3, 3, slopes)]
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_batched_grad=True)


def test_at_zero_and_nan_it_is_stocks(backend):
    results = []
    for run in (F.prelu, None):
        x = torch.tensor([[0.0, torch.nan, -1.0, torch.inf]], device=backend, requires_grad=True)
        slope, zero = torch.full_like(x[0], 0.25).requires_grad_(), torch.zeros_like(x[0])
        options = {"eps": 0.0, "activation": "prelu", "negative_slope": slope}
        y = run(x, slope) if run else batch_norm(x, zero, zero + 1, **options)
        results.append([y, *torch.autograd.grad(y.sum(), (x, slope))])
    assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_recompute_drops_the_output_and_keeps_the_bits(backend):
    x, slope = (torch.randn(s, device=backend, requires_grad=True) for s in ((3, 4, 40), ()))

    def run():
        h = x.cumsum(0)  # An input that is older than the block would have to be copied.
        y = batch_norm(h, None, None, training=True, activation="prelu", negative_slope=slope)
        return y.sin().sum(), torch.multiprocessing.reductions.StorageWeakRef(y.untyped_storage())

    plain, kept = run()
    with dn.recompute():
        loss, dropped = run()
    assert dropped.expired() and not kept.expired()
    slope.data.add_(1)
    grads = [torch.autograd.grad(each, [x, slope]) for each in (plain, loss)]
    assert_close(*grads, rtol=0, atol=0)


@pytest.mark.parametrize("run", [batch_norm, on_reference])
@pytest.mark.parametrize(
    "slope,error",
    [
        (0.25, TypeError),
        (None, TypeError),
        (torch.ones(2), RuntimeError),
        (torch.ones(3, device="meta"), RuntimeError),
    ],
)
def test_a_bad_slope_changes_nothing(slope, error, run):
    running = torch.ones(2, 3)
    with pytest.raises(error, match="slope"):
        run(torch.randn(4, 3), *running, training=True, activation="prelu", negative_slope=slope)
    assert running.eq(1).all()


@pytest.mark.parametrize("cls", [dn.BatchNorm2d, dn.SyncBatchNorm])
def test_modules_point_to_convert(cls):
    with pytest.raises(ValueError, match=r"nn\.PReLU.*dn\.convert"):
        cls(3, activation="prelu")
