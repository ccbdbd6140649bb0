"""torch.compile(backend="dnnl_norm"). Inductor is slow, so most tests stop after autograd."""

import copy
import re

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

from support.compiling import rewritten
from support.model_checks import assert_same_step, fused_calls, randomize, step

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


def several_adds(m, x):
    y = torch.add(m.bn(m.conv(x)), other=x)
    y += m.conv2(x)
    return F.silu(x * 2 + y)


def a_write_between_adds(m, x):
    term = m.conv2(x)
    y = m.bn(m.conv(x)) + term
    term.mul_(2)
    return (y + term).relu()


@pytest.mark.parametrize(
    ("function", "expected"), [(several_adds, [("silu", True)]), (a_write_between_adds, [ADD])]
)
def test_takes_in_the_same_adds_as_convert(function, expected):
    check(function, expected)
    assert fused_calls(dn.convert(Net(function).double()), images()) == expected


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


UNVERSIONED_WRITES = {
    "data": lambda y: y.data.clamp_(-0.5, 0.5),
    "a view of data": lambda y: y.flatten(1).data[:, 3:9].zero_(),
    "foreach": lambda y: torch._foreach_mul_([y], 2.0),
    "foreach on a chunk": lambda y: torch._foreach_add_([y.data.chunk(2)[1]], 1.0),
    "out": lambda y: torch.neg(y.data, out=y.data),
}


@pytest.mark.parametrize("write", UNVERSIONED_WRITES.values(), ids=UNVERSIONED_WRITES)
def test_writes_reach_later_readers(write):
    def function(m, x):
        y = m.bn(m.conv(x))
        write(y)
        return m.conv2(y)

    check(function, [PLAIN])


def sums_into_the_residual(m, x):
    total = m.conv2(x)
    total += F.silu(m.bn(m.conv(x)) + total)
    return total


def bias_changes_afterwards(m, x):
    y = F.hardswish(m.bn(x))
    with torch.no_grad():
        m.bn.bias.add_(1)
    return y


def statistics_are_read_in_between(m, x):
    return (m.bn(x) + x * m.bn.running_var.view(-1, 1, 1)).relu()


def transposed_in_place(m, x):
    y = m.bn(m.conv(x))
    rows = y.view(2, -1).cumsum(1)
    y.transpose_(1, 3)
    return rows, y * 2, m.bn2(m.conv2(x)).relu()


def pooled_with_indices(m, x):
    return F.max_pool2d(m.bn(m.conv(x)), 2, return_indices=True)[0].view(2, -1)


def upsampled_from_one_pixel(m, x):
    y = m.conv2(F.adaptive_avg_pool2d(m.bn(m.conv(x)), 1))
    return F.conv_transpose2d(y, m.conv.weight).view(2, -1)


def pooled_without_gradients(m, x):
    with torch.no_grad():
        y = F.adaptive_avg_pool2d(m.bn(m.conv(x)), 1)
    y += x[..., :1, :1]
    return y


def eps_of_zero_then_the_layer(m, x):
    statistics = m.bn.running_mean, m.bn.running_var
    return m.bn(torch.batch_norm(x, None, None, *statistics, True, 0.1, 0.0, False))


def given_statistics_change_afterwards(m, x):
    y = F.batch_norm(x, m.bn.running_mean, m.bn.running_var)
    m.bn.running_var.data.mul_(2)
    return y


def saved_input_changes_afterwards(m, x):
    y = m.bn(m.conv(x := x * 2))
    x.data.add_(1)
    return y


def rearranged_input_changes_afterwards(m, x):
    y = m.bn((x := x * 2)[..., ::2])
    x.data.mul_(2)
    return y


def statistics_in_one_tensor(m, x):
    both = x.new_ones(5)
    return F.batch_norm(x, both[:4], both[:4], training=True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (sums_into_the_residual, [ADD]),
        (bias_changes_afterwards, [("hardswish", False)]),
        (statistics_are_read_in_between, [PLAIN]),
        (transposed_in_place, [RELU]),
        (pooled_with_indices, [PLAIN]),
        (upsampled_from_one_pixel, [PLAIN]),
        (pooled_without_gradients, [PLAIN]),
        (eps_of_zero_then_the_layer, []),
        (given_statistics_change_afterwards, []),
        (saved_input_changes_afterwards, [PLAIN]),
        (rearranged_input_changes_afterwards, []),
        (statistics_in_one_tensor, []),
        (lambda m, x: torch.batch_norm(x[:1, :, 0, 0], *[None] * 4, True, 0.1, 1e-3, False), []),
        (lambda m, x: F.local_response_norm(x, 3, -0.5, 1.0), []),
        (lambda m, x: F.silu(m.bn(m.conv(x)) + m.conv2(x)), [("silu", True)]),
        (lambda m, x: (m.bn(x) + m.conv(x)).relu(), [ADD_RELU]),
    ],
)
def test_valid_programs_stay_valid(function, expected):
    check(function, expected)


def test_residual_may_change_after_the_graph():
    stock, calls = randomize(Net(lambda m, x: (F.silu(m.bn(x) + (r := x * 2)), r)).double()), []
    gradients = []
    for model in (stock, rewritten(stock, calls)):
        y, residual = model(x := images().fill_(1).cumsum(3).requires_grad_())
        residual += 1
        gradients += torch.autograd.grad((y * residual).sum(), x)
    assert_close(*gradients)
    assert calls == [ADD]


def test_cond_and_nested_regions_are_fused():
    def block(m, x):
        return m.bn(m.conv(x)).relu()

    region = torch.compiler.nested_compile_region(block)

    def function(m, x):
        y = torch.cond(x.sum() > 0, lambda x: block(m, x), lambda x: -block(m, x), (x,))
        return region(m, y)

    stock, calls = randomize(Net(function).double()).eval(), []
    assert_same_step(stock, rewritten(copy.deepcopy(stock), calls), images())
    assert calls == [RELU] * 3


def test_fallback_random_draws_eager_modes_mask():
    model, x = Net(lambda m, x: F.dropout(m.bn(m.conv(x)))), images().float()
    ours = torch.compile(model, backend="dnnl_norm", options={"fallback_random": True})
    outputs = []
    with torch.no_grad():
        for call in (model, ours):
            torch.manual_seed(0)
            outputs.append(call(x))
    assert_close(*outputs)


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
    norm = torch.ops.dnnl_norm.batch_norm.default
    assert [t for t in targets if t in (norm, "clone", "contiguous")] == [norm] * 3 + ["clone"]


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
    updates = re.findall(r"= torch\.ops\.dnnl_norm\._norm_update\.default\((.*)\)", forward)
    assert len(updates) == backward.count("= torch.ops.dnnl_norm._norm_backward.") == 2
    convolved = re.findall(r"(\w+) = extern_kernels\.convolution\(", forward)
    for arguments, output in zip(updates, convolved, strict=True):
        input, mean, var = arguments.split(", ")[:3]
        assert input == output and mean.startswith("primals") and var.startswith("primals")
    if device == "cpu" or layout is torch.channels_last:  # CUDA leaves planar float32 as it is.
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
        assert "_norm_forward" in code and "assert_size_stride(arg" not in code


def test_freezing_still_folds_batch_norm():
    model, x = randomize(Net(lambda m, x: m.bn(m.conv(x)))).eval(), images().float()
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        y, (code,) = run_and_get_code(torch.compile(model, backend="dnnl_norm"), x)
        assert_close(y, model(x))
    assert "ops.dnnl_norm" not in code


def test_a_weight_that_changes_through_data_after_a_norm_with_elu():
    def program(x, weight):
        y = F.elu(F.batch_norm(x, None, None, weight, training=True))
        weight.data.mul_(1.5)
        return y.pow(3).sum()

    x = torch.randn(2, 4, 3, 3, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(run(x, torch.ones(4, requires_grad=True)), x)
        for run in (torch.compile(program, backend="dnnl_norm"), program)
    )
    torch.testing.assert_close(actual, expected)
