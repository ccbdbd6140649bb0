"""Masked BatchNorm is stock's on the packed positions."""

import contextlib
import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from torch_dnnl_norm.functional import batch_norm

from support.marks import each_dtype, each_layout
from support.masking import check_masked, pack, poisoned, random_mask, scatter
from support.model_checks import assert_same_step, randomize
from support.oracle import ACTIVATIONS, DTYPES, LAYOUTS, assert_near, scrambled

# On the edges of how the kernels divide their work.
SHAPES = [
    (9, 1),
    (70, 3),
    (5, 1100),
    (6, 70, 3),
    (4, 40, 32),
    (3, 5, 33),
    (3, 8, 136),
    (2, 3, 4, 50),
    (5, 45, 13),
]


@each_layout
@each_dtype
def test_every_activation(backend, dtype, layout):
    for activation in ACTIVATIONS:
        for residual in (False, True):
            options = {"activation": activation, "residual": residual, "kind": "padded"}
            check_masked(backend, (3, 5, 150), dtype, layout, **options)


@each_layout
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(backend, shape, layout):
    for dtype, activation in (
        (torch.float32, None),
        (torch.float64, "silu"),
        (torch.float16, "relu"),
    ):
        check_masked(backend, shape, dtype, layout, activation=activation, residual=True)


def test_any_order_of_axes_mode_and_choice_of_gradients(backend):
    rng = random.Random(0)
    for _ in range(40):
        spatial = [rng.choice([1, 2, 5, 17]) for _ in range(rng.randint(0, 3))]
        shape = rng.randint(8, 12), rng.choice([1, 2, 7]), *spatial
        check_masked(
            *(backend, shape, rng.choice(DTYPES), functools.partial(scrambled, rng=rng)),
            activation=rng.choice([None, *ACTIVATIONS]),
            residual=True,
            training=rng.random() < 0.5,
            trained=rng.sample(["x", "weight", "bias", "residual"], rng.randint(1, 3)),
        )


@each_layout
def test_several_blocks_per_channel_and_a_large_mean(backend, layout):
    check_masked(backend, (3, 2, 5000), layout=layout, kind="padded", mean=1e4, activation="relu")


@pytest.mark.large
@each_layout
@pytest.mark.parametrize("shape", [(8, 136, 1000), (3, 2, 200_001)], ids=str)
def test_large_inputs_have_the_same_bits_on_any_number_of_threads(backend, shape, layout, threads):
    check_masked(backend, shape, layout=layout, kind="padded", residual=True)
    x, mask = layout(torch.randn(shape, device=backend)).requires_grad_(), random_mask(shape)
    results = []
    for count in (1, 3):
        threads(count)
        y = batch_norm(x, None, None, training=True, mask=mask.to(backend))
        results.append([y, *torch.autograd.grad(y, x, x.detach().sin())])
    assert_close(*results, rtol=0, atol=0)


def test_an_outlier_that_comes_first_costs_no_accuracy(backend):
    for dtype in (torch.float32, torch.float64):
        x = torch.randn(4000, 2, dtype=dtype, device=backend)
        x[0], mask = 1e6, torch.ones(4000, dtype=torch.bool, device=backend)
        mean, var = torch.zeros(2, 2, dtype=dtype, device=backend)
        batch_norm(x, mean, var, training=True, momentum=1.0, mask=mask)
        assert_near(var, x.double().var(0), 4e-6 if dtype == torch.float32 else 1e-14)


@each_layout
@pytest.mark.parametrize("spread,size", [(1e15, 1e-20), (1e-15, 1e-28), (1e15, 1e25)])
def test_extreme_scales(backend, layout, spread, size):
    mask = random_mask((3, 4, 48))
    x, grad = (layout(poisoned(torch.randn(3, 4, 48) * each, mask)) for each in (spread, size))
    rows, ours = pack(x, mask).double().requires_grad_(), x.to(backend).requires_grad_()
    options = {"training": True, "eps": 1e-37}
    y = batch_norm(ours, None, None, **options, activation="silu", mask=mask.to(backend))
    y.backward(grad.to(backend))
    F.silu(F.batch_norm(rows, None, None, **options)).backward(pack(grad, mask).double())
    assert_near(ours.grad, scatter(rows.grad, mask))


class Subclass(torch.Tensor):
    """Runs on the reference."""


def on_reference(x, *args, **kwargs):
    return batch_norm(x.as_subclass(Subclass), *args, **kwargs).as_subclass(torch.Tensor)


@each_dtype
@pytest.mark.parametrize("training", [True, False])
def test_the_reference(dtype, training):
    options = {"activation": "silu", "residual": True, "training": training}
    check_masked("cpu", (4, 3, 20), dtype, run=on_reference, **options)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, dn.recompute], ids=["kernel", "python"]
)
def test_a_layer_counts_no_single_position(backend, context, momentum):
    layer, x = (
        dn.BatchNorm1d(3, momentum=momentum, device=backend),
        torch.randn(2, 3, 9).to(backend),
    )
    for count, counted in (1, 0), (0, 1), (2, 2):
        with context():
            layer(x, mask=torch.arange(18, device=backend).view(2, 9) < count)
        assert layer.num_batches_tracked == counted
        assert_close(layer.running_mean, x[0, :, :2].mean(1) * (count == 2) * (momentum or 0.5))


@pytest.mark.parametrize("run", [batch_norm, on_reference])
@pytest.mark.parametrize(
    "shape,count", [((2, 3, 40), 0), ((2, 3, 40), 1), ((1, 3), 1), ((0, 3), 0)]
)
def test_fewer_than_two_positions(backend, shape, count, run):
    mask = torch.zeros(shape[0], *shape[2:], dtype=torch.bool)
    mask.view(-1)[:count] = True
    x = poisoned(torch.randn(shape), mask).to(backend).requires_grad_()
    layer, mask = randomize(nn.BatchNorm1d(3, device=backend)), mask.to(backend)
    before = copy.deepcopy(layer.state_dict())
    y = run(x, layer.running_mean, layer.running_var, layer.weight, layer.bias, True, mask=mask)
    y.sum().backward()
    assert_close(y, scatter(layer.bias.expand(count, 3), mask))
    assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert not x.grad.any() and not layer.weight.grad.any() and (layer.bias.grad == count).all()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_second_derivatives(activation, training):
    shape, mask = (3, 2, 4), random_mask((3, 2, 4))
    x, weight, bias = (torch.randn(s, dtype=torch.float64).requires_grad_() for s in (shape, 2, 2))

    def run(x, weight=None, bias=None):
        running = torch.ones(2, 2, dtype=torch.float64)
        x = poisoned(x, mask)  # It is the residual too, so its gradient has two sources.
        return batch_norm(
            x, *running, weight, bias, training, activation=activation, residual=x, mask=mask
        )

    for inputs in (x, weight, bias), (x,):
        grad = poisoned(torch.randn(shape, dtype=torch.float64), mask)
        first = [
            torch.autograd.grad(run(*inputs), inputs, grad, create_graph=c) for c in (False, True)
        ]
        assert_close(*first)
        assert torch.autograd.gradgradcheck(run, inputs)


@pytest.mark.parametrize("run", [batch_norm, on_reference])
@pytest.mark.parametrize(
    "mask,error,message",
    [
        (torch.ones(4, 3, 5).bool(), RuntimeError, r"mask to have shape \[4, 5\]"),
        (torch.ones(1, 5).bool(), RuntimeError, r"mask to have shape \[4, 5\]"),
        (torch.ones(4, 5), TypeError, "mask to have dtype torch.bool"),
        (torch.ones(4, 5, device="meta").bool(), RuntimeError, "mask to be on the input's device"),
        ([[True] * 5] * 4, TypeError, "mask to be a tensor"),
    ],
)
def test_a_bad_mask_changes_nothing(mask, error, message, run):
    layer, x = dn.BatchNorm1d(3), torch.randn(4, 3, 5)
    with pytest.raises(error, match=message):
        run(x, layer.running_mean, layer.running_var, training=True, mask=mask)
    with pytest.raises(error, match=message):
        layer(x, mask=mask)
    with pytest.raises(RuntimeError, match="weight"):
        run(x, layer.running_mean, layer.running_var, torch.ones(1), None, True, mask=x[:, 0] > 0)
    assert_close(layer.state_dict(), nn.BatchNorm1d(3).state_dict())


class LargestResults(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self.sizes[func.name()] = max([self.sizes.get(func.name(), 0), *sizes])
        return result


def test_only_the_kernels_touch_full_size_tensors_and_nothing_reads_a_value():
    layer = dn.BatchNorm1d(8, momentum=None, activation="gelu")
    x, grad = torch.randn(4, 8, 50, requires_grad=True), torch.randn(4, 8, 50)
    mask = random_mask(x.shape)
    with LargestResults() as seen:
        torch.autograd.grad(layer(x, x.detach(), mask=mask), [x, layer.weight], grad)
    large = {name for name, size in seen.sizes.items() if size >= mask.numel()}
    assert large == {"dnnl_norm::_norm_update", "dnnl_norm::_norm_backward"}
    assert "aten::_local_scalar_dense" not in seen.sizes


class Encoder(nn.Module):
    """Zeros in its input's first channel mark the padding."""

    def __init__(self, make_norm):
        super().__init__()
        self.conv, self.conv2 = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 3, padding=1)
        self.bn, self.bn2 = make_norm(), nn.BatchNorm1d(4)

    def forward(self, x):
        return torch.relu(self.bn2(self.conv2(self.bn(self.conv(x), x, mask=x[:, 0] != 0))))


class Packing(nn.BatchNorm1d):
    def forward(self, x, residual, mask):
        return scatter(torch.relu(super().forward(pack(x, mask)) + pack(residual, mask)), mask)


def encoders(cls=dn.BatchNorm1d, **options):
    stock = randomize(Encoder(lambda: Packing(4, **options)).double())
    ours = Encoder(lambda: cls(4, activation="relu", **options)).double()
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def padded(length=40):
    x = torch.randn(3, 4, length, dtype=torch.float64)
    return x * random_mask(x.shape, "padded").unsqueeze(1)


@pytest.mark.parametrize("cls", [dn.BatchNorm1d, dn.SyncBatchNorm])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"track_running_stats": False}, {"affine": False}], ids=str
)
def test_modules_converted_and_reverted(cls, options):
    stock, ours = encoders(cls, **options)
    for change in (dn.convert, dn.revert):
        for training in (True, False):
            assert_same_step(stock.train(training), change(ours).train(training), padded())


def test_report_says_what_ran():
    _, ours = encoders()
    rows = dn.report(dn.convert(ours), padded())
    assert [row[:4] for row in rows] == [("bn", True, "relu", True), ("bn2", True, "relu", False)]
    assert [row[:3] for row in dn.report(ours)] == [row[:3] for row in rows]
    assert ours.bn.num_batches_tracked == 0


@pytest.mark.parametrize("compiler,momentum", [("aot_eager", None), ("inductor", 0.1)])
def test_it_compiles_in_one_graph(compiler, momentum):
    torch.compiler.reset()
    stock, ours = encoders(momentum=momentum)
    dynamic = compiler == "aot_eager"
    compiled = torch.compile(dn.convert(ours), backend=compiler, fullgraph=True, dynamic=dynamic)
    assert_same_step(stock, compiled, padded())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(stock, compiled, padded(50 if dynamic else 40))
    if dynamic:
        assert_same_step(stock.eval(), compiled.eval(), padded())


@pytest.mark.parametrize("training", [True, False])
def test_exporters_and_tracers(training):
    stock, ours = (model.train(training) for model in encoders())
    example = padded()
    program = torch.export.export(dn.convert(copy.deepcopy(ours)), (example,))
    assert "dnnl_norm" not in str(program.graph)
    results = [program.module(), torch.fx.symbolic_trace(copy.deepcopy(ours))]
    if not training:
        results += [torch.jit.script(ours), torch.jit.trace(ours, example)]
    x = padded()
    expected = stock(x), stock.state_dict()
    for module in results:
        assert_close((module(x), module.state_dict()), expected)


def test_tracers_refuse_a_mask_that_they_would_lose():
    layer, x = dn.BatchNorm1d(4), torch.randn(3, 4, 5)
    with pytest.raises(AssertionError, match="only for a layer that is part of another module"):
        torch.fx.symbolic_trace(layer)(x, mask=x[:, 0] > 0)
    with pytest.raises(torch.jit.Error, match=r"call eval\(\)"):
        torch.jit.script(layer)(x, mask=x[:, 0] > 0)
    assert layer.num_batches_tracked == 0


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("training", [True, False])
def test_recompute_drops_the_output_and_keeps_the_bits(backend, training, layout):
    layer = randomize(dn.BatchNorm1d(4, activation="silu", device=backend)).train(training)
    x = layout(torch.randn(3, 4, 40, device=backend)).requires_grad_()
    mask = random_mask(x.shape).to(backend)

    def run():
        y = layer(x.cumsum(0), mask=mask)  # A block would have to copy an input that is older.
        return y.sin().sum(), torch.multiprocessing.reductions.StorageWeakRef(y.untyped_storage())

    plain, kept = run()
    with dn.recompute():
        loss, dropped = run()
    assert dropped.expired() and not kept.expired()
    grads = [torch.autograd.grad(each, [x, layer.weight]) for each in (plain, loss)]
    assert_close(*grads, rtol=0, atol=0)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_with_a_guard_a_checkpoint_and_freezing(use_reentrant):
    stock, ours = encoders()
    dn.guard_statistics(dn.convert(ours))
    ours.forward = functools.partial(checkpoint, ours.forward, use_reentrant=use_reentrant)
    assert_same_step(stock, ours, padded())
    stock.bn.eval().requires_grad_(False)
    dn.freeze(ours.bn)
    assert_same_step(stock, ours.train(), padded())
