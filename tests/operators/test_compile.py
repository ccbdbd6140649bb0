"""The operators under opcheck and torch.compile."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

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
    scale = torch.rand(2, 3, 1, 1, device=device, requires_grad=True)
    rest = 1e-5, "silu", 0.01, residual, None, scale, scale
    torch.library.opcheck(ops.group_norm, (x, 1, weight, bias, *rest))
    for use_input_stats in True, False:
        torch.library.opcheck(ops.instance_norm, (*layer, use_input_stats, 0.1, 1e-5, "relu"))


def test_opcheck_private_operators(device):
    x, dy, out = (channels_last(t) for t in torch.randn(3, 2, 3, 4, 5, device=device))
    mean, var, weight = (torch.rand(3, device=device) for _ in range(3))
    layer = weight, None, None, 1e-5, "relu", 0.0
    masked_prelu = weight, None, None, 1e-5, "prelu", 0.0, var[:1].clone(), x[:, 0] > 0
    _, stats, workspace = ops._norm_forward(x, None, None, True, *layer)
    saved, wanted = (dy, x, stats, workspace, False), [True, True, False, True, False, True]
    counting = 0.1, torch.tensor(3, device=device), True
    for operator, arguments in [
        (ops._norm_forward, (x, None, None, True, *layer)),
        (ops._norm_update, (x, mean, var, 0.1, True, *masked_prelu)),
        (ops._norm_forward_into, (out, x, mean, var, None, None, False, False, *layer)),
        (ops._norm_forward_into, (None, x, mean, var, *counting, True, *layer)),
        (ops._norm_stats, (x,)),
        (ops._norm_apply, (x, stats, *layer)),
        (ops._norm_backward, (*saved, [True] * 6, [], None, None, *masked_prelu)),
        (ops._norm_backward_into, (out, *saved, wanted, *layer)),
        (ops._lrn_forward, (x, 3)),
        (ops._lrn_backward, (dy, x, 3)),
        (ops._lrn_into, (out, dy, x, 3)),
    ]:
        assert torch.Tag.pt2_compliant_tag in operator.default.tags
        torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("inplace", [False, True])
def test_schema_of_the_eager_operator(inplace):
    x = torch.randn(4, 3)
    arguments = (
        x,
        None,
        None,
        True,
        0.1,
        inplace,
        None,
        False,
        False,
        *[None] * 3,
        1e-5,
        "relu",
        0.0,
    )
    with torch.inference_mode():  # Otherwise it is decomposed before the check sees it.
        torch.library.opcheck(ops._batch_norm_eager, arguments, test_utils="test_schema")
    output = ops._batch_norm_eager(*arguments)
    assert output is None if inplace else output.data_ptr() != x.data_ptr()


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

    with torch.no_grad(), torch._dynamo.config.patch(only_allow_pt2_compliant_ops=True):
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


def ours_and_stock(training):
    """Two functions of an input, a residual, a weight, a bias and the running statistics."""

    def ours(x, residual, weight, bias, *running):
        options = {"activation": "relu", "residual": residual, "inplace": True}
        y = dn.functional.batch_norm(x * 2, *running, weight, bias, training, **options)
        return dn.functional.local_response_norm(y, 3, 0.5)

    def stock(x, residual, weight, bias, *running):
        y = F.batch_norm(x * 2, *running, weight, bias, training) + residual
        return F.local_response_norm(y.relu(), 3, 0.5)

    return ours, stock


def compare_functions(actual, expected, device, *, tracks=True, arrange=torch.clone):
    x, residual = map(arrange, torch.randn(2, 7, 4, 5, 6, dtype=torch.float64, device=device))
    vectors, results = torch.rand(4, 4, dtype=torch.float64, device=device), []
    for function in (actual, expected):
        leaves = [t.clone().requires_grad_() for t in (x, residual, *vectors[:2])]
        running = [t.clone() for t in vectors[2:]]
        y = function(*leaves, *(running if tracks else [None, None]))
        results.append([y, *torch.autograd.grad(y.sin().sum(), leaves), *running])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
@pytest.mark.parametrize("traced_with_grad", [True, False])
@pytest.mark.parametrize("training,tracks", [(True, True), (True, False), (False, True)])
def test_backward_through_a_traced_graph(device, training, tracks, traced_with_grad, mode):
    ours, stock = ours_and_stock(training)

    def traced(*arguments):
        examples = [t if t is None else t.detach().clone() for t in arguments]
        for example in examples[:4]:
            example.requires_grad_(traced_with_grad)
        return make_fx(ours, tracing_mode=mode)(*examples)(*arguments)

    compare_functions(traced, stock, device, tracks=tracks, arrange=channels_last)


def test_statistics_that_were_given_are_not_silently_constant():
    x, layer = torch.randn(4, 3, requires_grad=True), (None, None, None, 1e-5, None, 0.0)
    with pytest.raises(RuntimeError, match="not differentiable"):
        ops._norm_forward(x, x.mean(0), x.var(0), False, *layer)
    y, _ = ops._norm_apply(x, ops._norm_stats(x.detach())[1:].view(2, 3), *layer)
    with pytest.raises(RuntimeError, match="not implemented"):
        y.sum().backward()


@pytest.mark.parametrize(
    "axis,arrange,compiler",
    [
        (0, torch.clone, "inductor"),
        (0, channels_last, "aot_eager"),
        (2, torch.clone, "aot_eager"),
        (3, lambda t: t.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0), "aot_eager"),
    ],
)
def test_sizes_that_depend_on_data(device, axis, arrange, compiler):
    def on_a_selection(function):
        def run(x, residual, *vectors):
            chosen = (x.movedim(axis, 0)[:, 0, 0, 0] > -0.5).nonzero()[:, 0]
            y = function(*(arrange(t.index_select(axis, chosen)) for t in (x, residual)), *vectors)
            return x.index_add(axis, chosen, y)

        return run

    ours, stock = map(on_a_selection, ours_and_stock(True))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compare_functions(torch.compile(ours, fullgraph=True, backend=compiler), stock, device)


CACHE_HITS = """
import concurrent.futures, torch, torch_dnnl_norm as dn
from torch import nn

def hits(model, backend="inductor"):
    torch.compiler.config.cache_key_tag = "the user's"
    (counters := torch._dynamo.utils.counters).clear()
    with torch.no_grad():
        torch.compile(model.eval(), backend=backend)(torch.randn(4, 3))
    return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]

assert torch.compiler.config.cache_key_tag == ""
with concurrent.futures.ThreadPoolExecutor(1) as thread:
    print(*thread.submit(hits, dn.BatchNorm1d(3)).result())
print(*hits(dn.convert(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()))))
print(*hits(nn.Sequential(nn.BatchNorm1d(3), nn.SiLU()), "dnnl_norm"))
"""


def test_compile_caches_miss_after_the_operators_change(tmp_path):
    package = shutil.copytree(Path(dn.__file__).parent, tmp_path / dn.__name__)
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def hits():
        command = [sys.executable, "-c", CACHE_HITS]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    hits()
    assert hits() == ["1", "1"] * 3
    with next(package.glob("_lib/ops.*so")).open("ab") as library:
        library.write(b"another build")
    assert hits() == ["0", "0"] * 3
