"""`recompute` in compiled code: what it holds, and that every gradient keeps its bits."""

import contextlib
import copy
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from benchmarks.memory import allocations
from torch_dnnl_norm._recompute.graph_recipes import recipe_for

from support import compiled_recompute_fuzzer, overwriting

same_bits = partial(assert_close, rtol=0, atol=0, equal_nan=True)
compile = partial(torch.compile, backend="aot_eager", fullgraph=True)
SHAPE = 4, 8, 16, 16
TENSOR = 4 * torch.Size(SHAPE).numel()  # In bytes.


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(forward, model, x, block=contextlib.nullcontext):
    """The output and the gradients, and what was held in multiples of one tensor."""
    found = []

    def loss():
        torch.manual_seed(0)
        with block():
            output = forward(x)
        found[:] = [output.detach().sum(0)[:1].clone()]
        return (output * 0.7).sum()

    loss().backward()  # This compiles both passes.
    model.zero_grad()
    found.clear()  # Or else freeing the first output could count against the second run.
    held, _ = allocations(loss, "cpu")
    found += [p.grad for p in model.parameters()]
    model.zero_grad()
    return found, (held - found[0].nbytes) / TENSOR


class Between(nn.Module):
    """Runs `middle` between two convolutions. The second saves its result."""

    def __init__(self, middle, *, frozen=False):
        super().__init__()
        self.first, self.middle = nn.Conv2d(8, 8, 1), middle
        self.last = nn.Conv2d(8, 8, 1).requires_grad_(not frozen)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -1, 1)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def written_out_rms_norm(x):
    return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * 1.5


def written_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x.pow(3))))


def attention(x):
    """Its scores have four times the input's size, and stock holds them three times over."""
    q = x.view(4, 8, 32, 8)
    return F.scaled_dot_product_attention(q, q, q, dropout_p=0.1).view(x.shape)


# What comes between the convolutions, whether the second is frozen, and the most that may be held.
CASES = {
    "LayerNorm": (partial(nn.LayerNorm, 16), False, 1.2),
    "RMSNorm": (partial(nn.RMSNorm, 16), False, 1.2),
    "RMSNorm, written out": (lambda: written_out_rms_norm, False, 1.2),
    "our LRN": (partial(dn.LocalResponseNorm, 3), False, 1.05),
    "our BatchNorm": (partial(dn.BatchNorm2d, 8, activation="silu"), False, 1.05),
    "stock BatchNorm": (partial(nn.BatchNorm2d, 8), False, 1.05),
    "stock BatchNorm in evaluation": (lambda: nn.BatchNorm2d(8).eval(), False, 1.05),
    "stock GroupNorm": (partial(nn.GroupNorm, 2, 8), False, 1.05),
    "stock InstanceNorm": (partial(nn.InstanceNorm2d, 8, affine=True), False, 1.05),
    "GELU, written out": (lambda: written_out_gelu, False, 1.05),
    "Hardswish": (nn.Hardswish, False, 1.05),
    "PReLU": (nn.PReLU, False, 1.05),
    "softmax": (lambda: lambda x: x.sin().softmax(-1), False, 1.05),
    "a copy": (lambda: lambda x: x.sin().transpose(2, 3).contiguous(), False, 1.05),
    "dropout": (lambda: nn.Sequential(nn.GELU(), nn.Dropout(0.3)), False, 1.05),
    "attention": (lambda: attention, False, 3.2),
    "max pooling": (partial(nn.MaxPool2d, 3, 1, 1), False, 1.3),
    "ReLU before a pool": (lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), False, 0.4),
    "ReLU before a frozen layer": (nn.ReLU, True, 0.05),
    "a frozen layer": (nn.Identity, True, 0.01),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_rebuilt_or_packed(name):
    make, frozen, most = CASES[name]
    model, x = Between(make(), frozen=frozen), torch.randn(SHAPE)
    compiled = compile(model)
    expected, stock = step(compiled, model, x)
    actual, ours = step(compiled, model, x, dn.recompute)
    same_bits(actual, expected)
    assert ours <= most and ours < 0.9 * stock


@pytest.mark.parametrize("name", ["dropout", "ReLU before a pool", "ReLU before a frozen layer"])
def test_dynamic_sizes_in_channels_last(name):
    model = Between(CASES[name][0](), frozen=CASES[name][1])
    compiled = compile(model, dynamic=True)
    for index, shape in enumerate([(4, 8, 18, 14), (3, 8, 16, 20)]):
        x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            (expected, _), (actual, held) = (
                step(compiled, model, x, block) for block in (contextlib.nullcontext, dn.recompute)
            )
        same_bits(actual, expected)
        assert held <= CASES[name][2]


def test_stocks_group_norm_in_channels_last_whose_traced_strides_are_wrong():
    model = Between(nn.Sequential(nn.GroupNorm(2, 8), nn.ReLU()), frozen=True)
    compiled, x = compile(model), torch.randn(SHAPE).contiguous(memory_format=torch.channels_last)
    (expected, _), (actual, held) = (
        step(compiled, model, x, block) for block in (contextlib.nullcontext, dn.recompute)
    )
    same_bits(actual, expected)
    assert held < 1.05


def test_inductor():
    middle = nn.Sequential(
        *(nn.LayerNorm(16), nn.Dropout(0.2), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.MaxPool2d(2))
    )
    model, x = Between(middle, frozen=True), torch.randn(SHAPE)
    x = x.contiguous(memory_format=torch.channels_last)  # Or Inductor would hold such a copy.
    compiled = torch.compile(model, fullgraph=True)
    expected, stock = step(compiled, model, x)
    actual, ours = step(compiled, model, x, dn.recompute)
    assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    assert ours < 1.3 < 2.5 < stock


def test_no_product_is_rebuilt_without_convolutions():
    model, x = Between(attention), torch.randn(SHAPE)
    held = [
        step(compile(model), model, x, partial(dn.recompute, convolutions=each))[1]
        for each in (True, False)
    ]
    assert held[0] + 3 < held[1]


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch with CUDA")
@pytest.mark.parametrize("benchmark", [False, True])
def test_a_convolution_that_cudnn_would_time_anew_is_stored(benchmark):
    with FakeTensorMode():
        x, weight = (torch.empty(shape, device="cuda") for shape in (SHAPE, (32, 8, 1, 1)))
        graph = make_fx(lambda x, weight: F.conv2d(x, weight))(x, weight).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark):
        assert (recipe_for(node, convolutions=True) is None) == benchmark


def normalizing():
    return Between(nn.Sequential(nn.BatchNorm2d(8), nn.SiLU()))


def inside(model):
    def forward(x):
        with dn.recompute():
            return model(x)

    return forward


@pytest.mark.parametrize("breaks", [False, True], ids=["one graph", "graph break"])
@pytest.mark.parametrize("how", ["around", "inside", "decorator", "convert"])
def test_every_way_to_ask_rebuilds(how, breaks):
    model, x = normalizing(), torch.randn(SHAPE)
    if breaks:
        model.first.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    compiler = partial(compile, fullgraph=not breaks)
    plain = dn.convert(copy.deepcopy(model))
    expected, stock = step(compiler(plain), plain, x)
    dn.convert(model, recompute=how == "convert")
    forward = {"inside": inside(model), "decorator": dn.recompute()(model.forward)}.get(how, model)
    block = dn.recompute if how == "around" else contextlib.nullcontext
    actual, ours = step(compiler(forward), model, x, block)
    same_bits(actual, expected)
    assert ours < 1.05 and stock > 2


def test_a_block_has_its_own_graph_in_its_own_thread():
    model, x, held = normalizing(), torch.randn(SHAPE), []
    compiled = compile(model)

    def measure(block=contextlib.nullcontext):
        held.append(step(compiled, model, x, block)[1])

    measure(), measure(dn.recompute)
    with torch.compiler.set_stance("fail_on_recompile"):
        measure(), measure(dn.recompute)
        with dn.recompute():
            thread = threading.Thread(target=measure)
            thread.start(), thread.join()
    assert held == pytest.approx([held[0], held[1]] * 2 + [held[0]]) and held[1] < 0.5 * held[0]


def test_dynamo_traces_the_same_graph_within_a_block():
    graphs = []

    def backend(module, inputs):
        graphs.append(module.code)
        return module

    def weighted_loss(x, weight):
        assert not torch.overrides.has_torch_function((x,))
        return F.l1_loss(x, -x, weight=weight)

    compiled, x = compile(weighted_loss, backend=backend), torch.randn(5, requires_grad=True)
    for block in (contextlib.nullcontext, dn.recompute):
        with block():
            compiled(x, torch.rand(5))
    assert len(graphs) == 2 and graphs[0] == graphs[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_runs_the_same_graph_again_after_the_block(reentrant):
    model, x = normalizing(), torch.randn(SHAPE, requires_grad=True)
    forward = partial(checkpoint, compile(model), use_reentrant=reentrant)
    same_bits(step(forward, model, x, dn.recompute)[0], step(forward, model, x)[0])


def test_the_users_own_pass_and_cache_tag_stay():
    config, seen = torch._functorch.config, []

    def users_pass(module, inputs):
        seen.append(torch.compiler.config.cache_key_tag)
        return module

    model = normalizing()
    with config.patch(joint_custom_pass=users_pass), torch.compiler.config.patch(cache_key_tag="a"):
        assert step(compile(model), model, torch.randn(SHAPE), dn.recompute)[1] < 1.05
        assert config.joint_custom_pass is users_pass
        assert torch.compiler.config.cache_key_tag == "a"
    assert len(seen) == 1 and seen[0].startswith("a+")


class Exposing(nn.Module):
    """Each forward has a cheap value whose operand stock does not save."""

    def __init__(self, program):
        super().__init__()
        self.program, self.conv = program, nn.Conv2d(8, 8, 1)
        self.wide, self.bias = nn.Conv2d(8, 32, 1), nn.Parameter(torch.randn(16))
        self.norm = nn.BatchNorm2d(8)
        self.register_buffer("scale", torch.rand(16))

    def forward(self, x):
        return self.program(self, x)


def changes_its_input(m, x):
    x -= 0.5
    return m.wide(x / 0.25).sin()


def changes_its_buffer(m, x):
    y = (m.conv(x).exp() + m.scale).sin()
    m.scale.mul_(2)
    return y


def returns_an_operand(m, x):
    h = m.conv(x)
    return h, (h + 1).sin() * (h * 2).cos()


EXPOSING = {
    "input": lambda m, x: m.conv(F.relu(x)),
    "input, twice": lambda m, x: m.conv(x * 2) * m.conv(x + 1),
    "part of the input": lambda m, x: m.wide(F.pad(x[:, :, 2:5], (0, 0, 9, 9))).sin(),
    "clone of the input": lambda m, x: m.conv(F.interpolate(x.clone(), scale_factor=2.0)),
    "convolution's bias": lambda m, x: m.wide(x).sin(),
    "parameter": lambda m, x: (m.conv(x).exp() + m.bias).sin(),
    "buffer": lambda m, x: (m.conv(x).exp() + m.scale).sin(),
    "norm's bias": lambda m, x: m.conv(m.norm(x)),
    "changed input": changes_its_input,
    "changed buffer": changes_its_buffer,
    "output": returns_an_operand,
}


@pytest.mark.parametrize("name", EXPOSING)
def test_the_caller_may_overwrite_what_stock_does_not_save(name):
    original = dn.convert(Exposing(EXPOSING[name]))
    state, compiled = copy.deepcopy(original.state_dict()), compile(original)

    def forward(call, block=contextlib.nullcontext):
        original.load_state_dict(state)
        leaf = torch.randn(SHAPE, requires_grad=True)
        x = leaf.clone()
        with block():
            return overwriting.step_of(original, call(x), x=x, leaf=leaf)

    eager, stock = partial(forward, original), partial(forward, compiled)
    ours = partial(forward, compiled, dn.recompute)
    assert overwriting.check(eager, ours, also=[stock], routes=["in place", "pointer"])


def test_random_programs():
    assert compiled_recompute_fuzzer.fuzz(range(8))["rebuilding"] >= 2
