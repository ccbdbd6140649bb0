"""The operators under opcheck and torch.compile."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import torch_dnnl_norm as dn

from support.oracle import assert_near, channels_last

ops = torch.ops.dnnl_norm
ARRANGEMENTS = {
    "planar": lambda t: t,
    "permuted": lambda t: t.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0),
    "sliced": lambda t: channels_last(t.repeat(1, 2, 1, 1))[:, : t.shape[1]],
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_opcheck_public_operators(device, arrange):
    x, residual = (arrange(t).requires_grad_() for t in torch.randn(2, 2, 3, 4, 5, device=device))
    mean, var, weight, bias = (torch.rand(3, device=device) for _ in range(4))
    layer = x, mean, var, weight.requires_grad_(), bias.requires_grad_()
    torch.library.opcheck(ops.batch_norm, (*layer, True, 0.1, 1e-5, "relu", 0.01, residual))
    torch.library.opcheck(ops.batch_norm, (*layer, False, 0.1, 1e-5, "silu"))
    torch.library.opcheck(ops.lrn, (x, 3))


def test_opcheck_private_operators(device):
    x, dy, out = (channels_last(t) for t in torch.randn(3, 2, 3, 4, 5, device=device))
    mean, var, weight = (torch.rand(3, device=device) for _ in range(3))
    layer = weight, None, None, 1e-5, "relu", 0.0
    _, stats, workspace = ops._batch_norm_forward(x, None, None, *layer, True)
    saved = dy, x, stats, workspace, *layer
    for operator, arguments in [
        (ops._batch_norm_forward, (x, None, None, *layer, True)),
        (ops._batch_norm_update, (x, mean, var, 0.1, *layer, True)),
        (ops._batch_norm_forward_into, (out, x, mean, var, 0.1, *layer, False)),
        (ops._batch_norm_stats, (x,)),
        (ops._batch_norm_backward, (*saved, False, None, [True, True, False, True], [])),
        (ops._batch_norm_backward_into, (out, *saved, False, [True, True, False])),
        (ops._batch_norm_grad_sums, (*saved, [])),
        (ops._lrn_forward, (x, 3)),
        (ops._lrn_backward, (dy, x, 3)),
        (ops._lrn_into, (out, dy, x, 3)),
    ]:
        torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 1), (1, 1, 4, 5)], ids=str)
def test_fake_strides_are_the_real_ones(shape, arrange):
    x = arrange(torch.randn(shape))
    for call in (lambda x: ops.batch_norm(x, None, None, training=True), lambda x: ops.lrn(x, 3)):
        with FakeTensorMode() as mode:
            fake = call(mode.from_tensor(x))
        assert fake.stride() == call(x).stride()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = dn.BatchNorm2d(4, activation="relu", inplace=True)
        self.cumulative = dn.BatchNorm2d(4, momentum=None, activation="hardswish")
        self.frozen = dn.BatchNorm2d(4, flags=dn.Flags.USE_GLOBAL_STATS | dn.Flags.FUSE_NORM_RELU)
        self.lrn = dn.LocalResponseNorm(3, 0.5)

    def forward(self, x):
        hidden = self.first(x.transpose(2, 3) * 2).transpose(2, 3)
        return self.lrn(self.frozen(self.cumulative(hidden, x)))


def compare_steps(eager, model, compiled, inputs):
    for x in inputs:
        results = []
        for network, call in (eager, eager), (model, compiled):
            y = call(x)
            grads = torch.autograd.grad(y.square().sum(), [x, *network.parameters()])
            results.append([y, *grads, *network.buffers()])
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("training", [True, False])
def test_inductor_with_dynamic_shapes(device, training):
    eager = Network().to(device).train(training)
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    shapes = [(3, 4, 5, 6), (7, 4, 9, 2), (5, 4, 3, 8)]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    with torch._dynamo.config.patch(error_on_recompile=True):
        compare_steps(eager, model, compiled, inputs)


def test_compiled_graph_holds_our_operators():
    graphs = []

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    with torch.no_grad():
        torch.compile(Network(), fullgraph=True, backend=record)(torch.randn(3, 4, 5, 6))
    assert graphs[0].count("ops.dnnl_norm.batch_norm") == 3
    assert graphs[0].count("ops.dnnl_norm.lrn") == 1


def test_checkpoint_inside_compile_updates_statistics_once():
    eager = dn.BatchNorm2d(4, activation="relu")
    model = copy.deepcopy(eager)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(x):
        return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)

    compare_steps(eager, model, compiled, [torch.randn(3, 4, 5, 6, requires_grad=True)])


def test_func_transform_inside_compile():
    layer, x = dn.BatchNorm1d(4, track_running_stats=False, activation="silu"), torch.randn(5, 4)
    gradient = torch.func.grad(lambda x: layer(x).square().sum())
    assert_near(torch.compile(gradient, fullgraph=True, backend="aot_eager")(x), gradient(x))


def test_compiled_autograd():
    model, x = Network(), torch.randn(3, 4, 5, 6, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    loss = model(x).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_near(x.grad, expected)
