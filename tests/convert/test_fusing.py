"""The ways of writing a block that must fuse."""

import ast
import copy
import functools
import linecache
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from torch_dnnl_norm._core.activations import ROWS

from support import ROOT, program_fuzzer
from support.blocks import ADD, ADD_RELU, PLAIN, RELU, Parts, check_block, images, twins
from support.model_checks import compiled_calls, fused_calls


def as_functions(m, x):
    return F.relu(m.bn(m.conv(x))) * torch.relu_(m.bn2(x))


def as_methods(m, x):
    return m.bn(x).relu() * m.bn2(x).add(x).relu_()


def as_statements(m, x):
    y = m.bn(m.conv(x))
    y.add_(x)
    m.relu(y)
    return y


def added_on_either_side(m, x):
    y = F.relu(x + m.bn(m.conv(x)))
    return F.relu(input=torch.add(m.bn2(m.conv2(y)), other=y))


def with_a_projection(m, x):
    y = m.bn(m.conv(x))
    if m.conv2 is not None and y.shape[1] == x.size(1):
        x = m.bn2(m.conv2(x))
    y += x
    return m.relu(y)


def with_a_padded_shortcut(m, x):
    y = m.bn(m.conv(x))
    y += F.pad(x[:, 1:-1], (0, 0, 0, 0, 1, 1)) * 0.5
    return y.relu()


def summed_branches(m, x):
    total = 0
    for conv, norm in zip((m.conv, m.conv2), (m.bn, m.bn2)):  # noqa: B905
        total += norm(conv(x))
    return F.relu(total + x)


def across_a_loop(m, x):
    layers = [m.conv, m.bn, m.skip, m.relu, m.conv2]
    for index, layer in enumerate(layers):
        x = layer(x) if index < len(layers) - 1 else x
    return x


def in_a_comprehension(m, x):
    return torch.cat([F.relu(norm(x)) for norm in (m.bn, m.bn2)])


def in_a_mode(m, x):
    with torch.enable_grad():
        y = m.bn(x)
        y = F.relu(y)
    return {"y": y, "z": F.relu(m.bn2(y))}


def through_a_local_function(m, x):
    def body(x):
        y = m.bn(m.conv(x))
        y += x
        return y

    return m.relu(body(x))


def normalized(x, conv, norm):
    return norm(conv(x))


def through_a_global_function(m, x):
    return F.dropout(normalized(x, m.conv, m.bn), 0.0).relu()


def without_an_activation(m, x):
    return x + m.bn(m.conv(x))


def as_a_function_of_torchs(m, x):
    return F.batch_norm(x, None, None, m.bn.weight, training=True).relu()


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


double = Doubling.apply


def among_ordinary_python(m, x):
    y, parts, options = m.bn(x), [], {"dim": 1}
    batch, channels, *_ = y.shape
    if channels != 4 or torch.backends.cudnn.benchmark:
        raise ValueError(f"got {channels}")
    parts.append(Doubling.apply(y.view(batch, -1).cumsum(**options).view_as(x)))
    parts.extend(part.sin() for part in x.chunk(2, options.get("dim")))
    y = m.bn2(torch.ops.aten.mul(parts.pop(0), math.sqrt(2)))
    y = F.relu(y + F.avg_pool2d(x, 1))
    scale = lambda t: t * x.mean()  # noqa: E731
    return scale(y)[..., None], functools.partial(torch.cat, dim=1)(parts)


@torch.enable_grad()
def decorated(m, x):
    return m.bn(x).relu()


class WithHelpers(Parts):
    def forward(self, x):
        return self.__finish(self.start(x), x)

    def start(self, x):
        return self.bn(self.conv(x))

    def __finish(self, y, x):
        return self.relu(y + x)


class Start(Parts):
    def forward(self, x):
        return self.bn(self.conv(x))


class Inheriting(Start):
    def forward(self, x):
        return super().forward(x).relu() + super(Inheriting, self).forward(x)  # noqa: UP008


class NamingItsBase(Start):
    def forward(self, x):
        return Start.forward(self, x).relu()


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Sequential(Start(), nn.Dropout2d(0.0)), nn.Identity())
        self.end = nn.Sequential(nn.Sequential(nn.ReLU()))

    def forward(self, x):
        return self.end(self.body(x))


BLOCKS = {
    as_functions: [RELU, RELU],
    as_methods: [RELU, ADD_RELU],
    as_statements: [ADD_RELU],
    added_on_either_side: [ADD_RELU, ADD_RELU],
    with_a_projection: [PLAIN, ADD_RELU],
    with_a_padded_shortcut: [ADD_RELU],
    summed_branches: [PLAIN, ADD_RELU],
    across_a_loop: [RELU],
    in_a_comprehension: [RELU, RELU],
    in_a_mode: [RELU, RELU],
    through_a_local_function: [ADD_RELU],
    through_a_global_function: [RELU],
    without_an_activation: [ADD],
    as_a_function_of_torchs: [RELU],
    among_ordinary_python: [PLAIN, ADD_RELU],
    decorated: [RELU],
    WithHelpers: [ADD_RELU],
    Inheriting: [RELU, ADD],
    NamingItsBase: [RELU],
    Nested: [RELU],
}
each_block = pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.__name__)


@each_block
def test_fuses_and_keeps_the_norms_class(block):
    model = check_block(block, BLOCKS[block])
    used = [m for m in model.modules() if getattr(m, "num_batches_tracked", 0) > 0]
    assert all(type(norm) is nn.BatchNorm2d for norm in used)


@each_block
def test_dynamo_sees_the_same_fusions_in_one_graph(block):
    stock, ours = twins(block)
    output, calls = compiled_calls(ours, x := images())
    assert_close(output, stock(x))
    assert_close(ours.state_dict(), stock.state_dict())
    assert calls == BLOCKS[block]


@pytest.mark.skipif(torch.__version__ < (2, 12), reason="its Dynamo cannot tell that alias's type")
def test_dynamo_traces_an_alias_of_an_autograd_function():
    stock, ours = twins(lambda m, x: double(m.bn(x).relu()))
    output, calls = compiled_calls(ours, x := images())
    assert_close(output, stock(x))
    assert calls == [RELU]


def test_a_graph_break_while_a_norm_waits():
    def forward(m, x):
        y = F.relu(m.bn(m.conv(x)))
        z = m.bn2(y)
        torch._dynamo.graph_break()
        return F.relu(z + y)

    stock, ours = twins(forward)
    output, calls = compiled_calls(ours, x := images(), fullgraph=False)
    assert_close(output, stock(x))
    assert_close(ours.state_dict(), stock.state_dict())
    assert calls == [RELU, PLAIN]


@pytest.mark.parametrize(
    ("name", "spelling"),
    [(name, spelling) for name, row in ROWS.items() for spelling in row.spellings],
    ids=lambda value: getattr(getattr(value, "callee", None), "__name__", None),
)
def test_every_spelling_in_the_table_fuses_as_what_it_computes(name, spelling):
    callee, arguments = spelling.callee, spelling.required

    def forward(m, x):
        y = m.bn(x)
        if name == "prelu":
            return y.prelu(m.bn2.bias) if isinstance(callee, str) else callee(y, weight=m.bn2.bias)
        if isinstance(callee, str):
            return y.relu_() if callee == "relu_" else y.relu()
        return callee(y, **arguments)

    check_block(forward, [(name, False)])


class WithFeatures(Parts):
    def features(self, x):
        return F.relu(self.bn(self.conv(x)))

    def forward(self, x):
        return self.features(x).mean()


def test_another_method_is_an_entry_too():
    (stock, ours), x = twins(WithFeatures), images()
    for model in (ours, copy.deepcopy(ours)):
        assert fused_calls(model.features, x) == [RELU]
        assert_close(model.features(x), stock.features(x))


SOURCE = """\
import torch, torch_dnnl_norm as dn
import torch.nn.functional as F
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = torch.nn.BatchNorm1d(3)
    def forward(self, x):
        return F.relu(self.bn(x))
activation = dn.report(dn.convert(Block()), torch.randn(4, 3))[0].activation
"""


def test_in_a_script(tmp_path):
    (tmp_path / "script.py").write_text(f"{SOURCE}assert activation == 'relu'")
    command = f"import runpy; runpy.run_path({str(tmp_path / 'script.py')!r}, run_name='__main__')"
    subprocess.run([sys.executable, "-c", command], check=True, cwd=ROOT)


def test_in_a_notebook(monkeypatch):
    """IPython keeps a cell's text in linecache, and compiles each statement alone."""
    name, namespace = "<ipython-input-1-abc>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(True), name))
    for statement in ast.parse(SOURCE).body:
        exec(compile(ast.Module([statement], []), name, "exec"), namespace)
    assert namespace["activation"] == "relu"


@pytest.mark.parametrize("first", [0, 100, 200, 300])
def test_random_programs_agree_with_their_unconverted_selves(first):
    counts = program_fuzzer.fuzz(range(first, first + 100))
    assert min(counts[kind] for kind in ("activations", "residuals", "overwrites")) > 40
    assert counts["report rows checked"] > 0.8 * counts["report rows"] > 400
