"""torch.compile(backend="dnnl_norm"). Inductor is slow, so most tests stop after autograd."""

import copy
import importlib.metadata
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from torch_dnnl_norm import _backend

from support.model_checks import assert_same_step, randomize, step

RELU, ADD_RELU, PLAIN, ADD = ("relu", False), ("relu", True), (None, False), (None, True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Net(nn.Module):
    """Runs `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.conv, self.conv2 = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.bn, self.bn2 = nn.BatchNorm2d(4), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.function(self, x)


def images(batch=2):
    return torch.randn(batch, 4, 5, 5, dtype=torch.float64) * 4


def rewritten(model, calls, **options):
    """`model` with our rewrite but without Inductor. Lists our operators in `calls`."""

    def backend(module, inputs):
        _backend.rewrite(module)
        for part in module.modules():
            for node in part.graph.nodes:
                if node.target is torch.ops.dnnl_norm.batch_norm.default:
                    calls.append((node.args[8], node.args[10] is not None))
                elif node.target is torch.ops.dnnl_norm.lrn.default:
                    calls.append("lrn")
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    return torch.compile(model, backend=backend, fullgraph=True, **options)


def check(function, expected, x=None):
    stock, calls = randomize(Net(function).double()), []
    ours = rewritten(copy.deepcopy(stock), calls)
    x = images() if x is None else x
    actual, wanted = step(ours, x), step(stock, x)
    assert_close(actual, wanted)
    assert [y.stride() for y in actual[0]] == [y.stride() for y in wanted[0]]
    assert calls == expected


@pytest.mark.parametrize(
    ("act", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (torch.relu, "relu"),
        (lambda y: y.relu_(), "relu"),
        (nn.ReLU6(), "relu6"),
        (F.relu6, "relu6"),
        (nn.LeakyReLU(0.3, inplace=True), "leaky_relu"),
        (lambda y: F.leaky_relu(y, negative_slope=0.4), "leaky_relu"),
        (nn.SiLU(inplace=True), "silu"),
        (nn.Hardswish(), "hardswish"),
        (nn.Hardtanh(0, 1), None),
        (torch.tanh, None),
    ],
)
def test_activations(act, name):
    check(lambda m, x: act(m.bn(m.conv(x)) + x), [(name, True)])


def shortcut_in_between(m, x):
    y = m.bn(m.conv(x))
    y += m.bn2(m.conv2(x))
    return F.relu(y, inplace=True)


def result_ignored(m, x):
    y = m.bn(x)
    y.add_(x)
    y.relu_()
    return y


def norm_is_read(m, x):
    y = m.bn(x)
    return y.relu(), y


def sum_is_read(m, x):
    y = m.bn(x)
    return y.add_(x).relu(), y


def residual_is_overwritten(m, x):
    total = m.conv(x)
    alias = total[0]
    total += m.bn(x)
    return total.relu(), alias.clone()


def input_changes_in_between(m, x):
    x = m.conv(x)
    with torch.no_grad():
        y = m.bn(x)
        x[0].mul_(2)
        y = (y + x).relu()
    return y * x


def norm_is_used_in_between(m, x):
    return (m.bn(m.conv(x)) + m.bn(m.conv2(x)).tanh()).relu()


def grad_mode_changes_in_between(m, x):
    y = m.bn(x)
    with torch.no_grad():
        y = y.relu()
    return y * x


def native(m, x):
    n = m.bn
    return torch.batch_norm(x, n.weight, n.bias, None, None, True, 0.1, 1e-3, False).relu()


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (shortcut_in_between, [PLAIN, ADD_RELU]),
        (result_ignored, [ADD_RELU]),
        (norm_is_read, [PLAIN]),
        (sum_is_read, [ADD]),
        (residual_is_overwritten, [PLAIN]),
        (input_changes_in_between, [PLAIN]),
        (norm_is_used_in_between, [PLAIN, PLAIN]),
        (grad_mode_changes_in_between, [PLAIN]),
        (native, [RELU]),
        (lambda m, x: x + m.bn(x), [ADD]),
        (lambda m, x: (x[:1] + m.bn(x)).relu(), [PLAIN]),
        (lambda m, x: (x.float() + m.bn(x)).relu(), [PLAIN]),
        (lambda m, x: torch.add(m.bn(x), x, alpha=2).relu(), [PLAIN]),
        (lambda m, x: ((y := m.bn(x)) + y).relu(), [PLAIN]),
        (lambda m, x: m.bn(x.transpose(2, 3)).relu().flatten(1), [RELU]),
        (lambda m, x: F.local_response_norm(m.conv(x), 2, 0.5, k=2.0), ["lrn"]),
    ],
)
def test_fuses_only_what_is_the_same_computation(function, expected):
    check(function, expected)


def viewed(m, x):
    y = m.bn(m.conv(x)).relu_()
    return y.view(2, -1).cumsum(1), m.conv2(y), y


def changed_through_a_view(m, x):
    y = m.bn(m.conv(x)).relu()
    y = y + 1
    y.view(2, -1)[:, :7] = 0
    return m.conv2(y)


def changed_behind_a_view(m, x):
    y = m.bn(m.conv(x))
    flat = y.view(2, -1)
    y += 1
    return flat * 2


def view_passes_through(m, x):
    flat = m.bn(m.conv(x)).flatten(1)
    return F.dropout(flat, training=False, inplace=True).cumsum(1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_outputs_keep_their_strides(layout):
    check(lambda m, x: m.bn(m.conv(x)).relu(), [RELU], images().contiguous(memory_format=layout))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (viewed, [RELU]),
        (changed_through_a_view, [RELU]),
        (changed_behind_a_view, [PLAIN]),
        (view_passes_through, [PLAIN]),
    ],
)
def test_views_survive_the_change_of_layout(function, expected):
    check(function, expected)


def test_converted_models_compile_whole():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, momentum=None), nn.SiLU())
    stock, calls = randomize(model.double()), []
    assert_same_step(stock, rewritten(dn.convert(copy.deepcopy(stock)), calls), images())
    assert calls == [("silu", False)]


@pytest.mark.parametrize("convert", [False, True])
def test_library_models_compile_whole(convert):
    models = pytest.importorskip("torchvision.models", reason="torchvision is not installed")
    stock = nn.Sequential(
        models.resnet.BasicBlock(4, 4, downsample=nn.Sequential(nn.BatchNorm2d(4))),
        models.DenseNet(4, (1,), 8, 2),
    )
    stock[1].features[0] = nn.Conv2d(4, 8, 1)
    stock, calls = randomize(stock.double()), []
    ours = copy.deepcopy(stock)
    assert_same_step(stock, rewritten(dn.convert(ours) if convert else ours, calls), images())
    assert calls == [RELU, PLAIN, ADD_RELU, RELU, RELU, RELU, RELU]


def test_converted_models_need_no_copies_between_layers():
    layers = (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()) * 3
    targets = []

    def backend(module, inputs):
        _backend.rewrite(module)
        targets.extend(node.target for node in module.graph.nodes)
        return module

    torch.compile(dn.convert(nn.Sequential(*layers)), backend=backend)(images().float())
    assert targets.count("contiguous") == 1 and targets[-2:] == ["contiguous", "output"]


def test_checkpointed_regions_are_fused():
    def function(m, x):
        return checkpoint(lambda x: m.bn(m.conv(x)).relu(), x, use_reentrant=False)

    model, calls, x = randomize(Net(function).double()), [], images()
    # Eager checkpointing updates the statistics twice, and a compiled graph once.
    stock = torch.compile(copy.deepcopy(model), backend="aot_eager")
    assert_same_step(stock, rewritten(model, calls), x)
    assert calls == [RELU]


def test_dynamic_shapes_need_one_graph():
    stock, calls = randomize(Net(shortcut_in_between).double()), []
    ours = rewritten(copy.deepcopy(stock), calls, dynamic=True)
    for batch in (3, 6):
        assert_same_step(stock, ours, images(batch))
    assert set(calls) == {PLAIN, ADD_RELU}
    compiled = len(calls)
    assert_same_step(stock, ours, images(7))
    assert len(calls) == compiled


def test_transforms_are_left_to_stock():
    model, calls = randomize(Net(lambda m, x: m.bn(x).relu()).double()).eval(), []
    mapped, x = torch.vmap(lambda x: model(x)), images()[:, None]
    assert_close(rewritten(mapped, calls)(x), mapped(x))
    assert calls == []


def test_forward_mode_is_left_to_stock():
    model, calls, x = nn.LocalResponseNorm(3, 0.5), [], images()

    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent

    assert_close(rewritten(tangent, calls)(x), tangent(x))
    assert calls == []


def test_autocast_keeps_stocks_dtypes():
    def function(m, x):
        return (y := m.bn(m.conv(x)).relu()), F.local_response_norm(y, 3), m.bn2(y) + x

    stock, calls, x = randomize(Net(function)).eval(), [], images().float()
    with torch.autocast("cpu"):
        assert_close(rewritten(stock, calls)(x), stock(x), atol=0.05, rtol=0.02)
    assert calls == [RELU, "lrn", PLAIN]


def two_blocks(m, x):
    y = m.bn(m.conv(x)).relu_()
    return F.adaptive_avg_pool2d(F.relu(m.bn2(m.conv2(y)) + y), 1).flatten(1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_inductor_runs_our_kernels_without_copies(layout, device):
    stock = Net(two_blocks)
    stock.conv2 = nn.Conv2d(4, 4, 3, padding=1, groups=4)
    stock = randomize(stock).to(device, memory_format=layout)
    ours = torch.compile(copy.deepcopy(stock), backend="dnnl_norm", fullgraph=True)
    x = images().to(device, torch.float32, memory_format=layout)
    with torch.backends.cudnn.flags(allow_tf32=False):
        actual, (forward, backward) = run_and_get_code(step, ours, x)
        assert_close(actual, step(stock, x))
    updates = re.findall(r"= torch\.ops\.dnnl_norm\._batch_norm_update\.default\((.*)\)", forward)
    assert len(updates) == backward.count("= torch.ops.dnnl_norm._batch_norm_backward.") == 2
    convolved = re.findall(r"(\w+) = extern_kernels\.convolution\(", forward)
    for arguments, output in zip(updates, convolved, strict=True):
        input, mean, var = arguments.split(", ")[:3]
        assert input == output and mean.startswith("primals") and var.startswith("primals")
    assert "(100, 25, 5, 1)" not in backward  # No gradient is planar.
    gradients = re.findall(r"(\w+) = (\w+)\[0\]", backward)
    kernels = re.findall(r"(\w+) = torch\.ops\.dnnl_norm\.", backward)
    read = re.findall(r"= torch\.ops\.aten\.convolution_backward\.default\((\w+)", backward)
    assert read == [gradient for gradient, source in gradients if source in kernels]


def test_inductor_takes_options():
    model, x = randomize(Net(lambda m, x: m.bn(x).relu()).double()).eval(), images()
    with torch.no_grad():
        ours = torch.compile(model, backend="dnnl_norm", options={"size_asserts": False})
        y, (code,) = run_and_get_code(ours, x)
        assert_close(y, model(x))
        assert "_batch_norm_forward" in code and "assert_size_stride(arg" not in code


def test_freezing_still_folds_batch_norm():
    model, x = randomize(Net(lambda m, x: m.bn(m.conv(x)))).eval(), images().float()
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        y, (code,) = run_and_get_code(torch.compile(model, backend="dnnl_norm"), x)
        assert_close(y, model(x))
    assert "ops.dnnl_norm" not in code


def test_entry_point_needs_no_import():
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="dnnl_norm"):
        pytest.skip("the package is not installed, so it has no entry point")
    code = "import torch; torch.compile(torch.nn.ReLU(), backend='dnnl_norm')"
    subprocess.run([sys.executable, "-c", code], check=True)
