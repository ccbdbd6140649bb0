"""No program can tell that a norm ran late, or that it wrote over its input."""

import contextlib
import copy
import functools
import importlib.util
import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn

from support.blocks import ADD, ADD_RELU, PLAIN, RELU, Parts, check_block, images, twins
from support.model_checks import fused_calls, step


def changes_the_input(m, x):
    x = m.conv(x).detach()
    with torch.no_grad():
        y = m.bn(x)
        x.mul_(2)
        y = y.relu()
    return y * m.conv2(x)


def changes_the_residual(m, x):
    residual = m.conv(x)
    y = m.bn(x) + residual
    residual[0] = 1
    return y.relu()


def changes_a_parameter(m, x):
    y = m.bn(x)
    m.bn.bias.data += 1
    return y.relu()


def changes_the_layers_mode(m, x):
    y = m.bn(x)
    m.bn.training = not m.bn.training
    return y.relu()


def changes_the_grad_mode(m, x):
    with torch.no_grad():
        y = m.bn(x)
    return (y + m.conv(x)).relu()


def reads_the_statistics(m, x):
    view = m.bn.running_mean.view(1, 4, 1, 1).expand_as(x)
    first = m.bn(x) + view
    second = m.bn(x)
    if m.bn.num_batches_tracked % 4 == 2:
        second = second + x
    return first.relu() * second.relu()


def convolves_the_statistics(m, x):
    view = m.bn.running_var.view(1, 4, 1, 1)
    y = m.bn(x)
    with torch.no_grad():
        pass
    y = m.bn(y)
    z = F.avg_pool2d(view, 1)
    return y.relu() + z


def drops_the_output(m, x):
    m.bn(x)
    return m.conv(x)


def drops_the_output_in_an_operand(m, x):
    return m.conv(x) * (m.bn.running_mean.view(4, 1, 1) // ignores(m.bn(x)))


def ignores(y):
    return 0.01


def shares_a_norm(m, x):
    return (m.bn(x) + m.bn(m.conv(x))).relu()


def keeps_the_output(m, x):
    y = m.bn(x)
    alias = y
    return y.relu() + alias


def adds_into_an_alias(m, x):
    total = m.conv(x)
    alias = total[0]
    total += m.bn(x)
    return total.relu() + alias


def activates_an_alias_in_place(m, x):
    y = m.bn(x)
    alias = y
    y = m.relu(y)
    return y + 2 * alias


def overwrites_a_residual_after_silu(m, x):
    residual = m.conv(x)
    y = F.silu(m.bn(x) + residual)
    residual.mul_(2)
    with torch.no_grad():
        m.bn.bias.add_(1)
    return y + residual


def captures_the_output(m, x):
    y = m.bn(x)
    later = (y * factor for factor in (1, 2))
    z = F.relu(y)
    return z + sum(later)


def needs_the_output_in_a_handler(m, x):
    y = m.bn(x)
    try:
        y = m.conv(y.relu()[:, :3])
    except RuntimeError:
        return y
    return None


def needs_the_output_after_a_suppressed_error(m, x):
    with contextlib.suppress(RuntimeError):
        y = m.bn(x)
        y = m.conv(y.relu()[:, :3])
    return y


def shadows_relu(m, x):
    class F:
        relu = torch.tanh

    return F.relu(m.bn(x))


def looks_at_its_variables(m, x):
    y = m.bn(x)
    return locals()["y"].relu() + y


def adds_in_another_layout(m, x):
    y = x.contiguous(memory_format=torch.channels_last) + m.bn(m.conv(x))
    return y.permute(0, 2, 3, 1).view(2, -1)


class WithAProperty(Parts):
    @property
    def act(self):
        self.bn.bias.data.add_(1)
        return self.relu

    def forward(self, x):
        y = self.bn(x)
        return self.act(y)


class WithAGenerator(Parts):
    def layers(self):
        yield self.bn
        self.bn.bias.data.add_(1)
        yield self.relu

    def forward(self, x):
        for layer in self.layers():
            x = layer(x)
        return x


HAZARDS = {
    changes_the_input: [PLAIN],
    changes_the_residual: [ADD],
    changes_a_parameter: [PLAIN],
    changes_the_layers_mode: [PLAIN],
    changes_the_grad_mode: [PLAIN],
    reads_the_statistics: [PLAIN, PLAIN],
    convolves_the_statistics: [PLAIN, PLAIN],
    drops_the_output: [PLAIN],
    drops_the_output_in_an_operand: [PLAIN],
    shares_a_norm: [PLAIN, ADD_RELU],
    keeps_the_output: [PLAIN],
    adds_into_an_alias: [PLAIN],
    activates_an_alias_in_place: [RELU],
    overwrites_a_residual_after_silu: [("silu", True)],
    captures_the_output: [PLAIN],
    needs_the_output_in_a_handler: [PLAIN],
    needs_the_output_after_a_suppressed_error: [PLAIN],
    shadows_relu: [PLAIN],
    looks_at_its_variables: [PLAIN],
    adds_in_another_layout: [ADD],
    WithAProperty: [PLAIN],
    WithAGenerator: [PLAIN],
}


@pytest.mark.parametrize("block", HAZARDS, ids=lambda block: block.__name__)
def test_gives_stocks_result(block):
    check_block(block, HAZARDS[block])


def simple(m, x):
    y = m.bn(m.conv(x))
    z = m.conv2(x)
    return F.relu(y + z)


def test_autocast_is_that_of_the_norms_line():
    def forward(m, x):
        with torch.autocast("cpu"):
            y = m.bn(m.conv(x))
        return F.relu(y + x)

    stock, ours = (model.float() for model in twins(forward))
    assert_close(ours(x := images().float()), stock(x), atol=0.05, rtol=0.02)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda m: setattr(m, "bn", nn.BatchNorm2d(3).double()),
        lambda m: setattr(m, "bn", nn.BatchNorm2d(4)),
        lambda m: setattr(m, "bn", nn.BatchNorm1d(4).double()),
        lambda m: setattr(m.bn, "eps", -1.0),
        lambda m: setattr(m, "conv2", nn.Conv2d(3, 4, 1).double()),
        lambda m: setattr(m, "conv2", nn.Conv2d(4, 3, 1).double()),
        lambda m: setattr(m, "conv2", None),
        lambda m: delattr(m, "conv2"),
    ],
)
def test_errors_are_stocks_with_the_users_line_and_stocks_state(spoil):
    seen, x = [], images()
    for model in twins(simple):
        torch.manual_seed(0)
        spoil(model)
        with pytest.raises((RuntimeError, ValueError, TypeError, AttributeError)) as caught:
            model(x)
        frames = traceback.extract_tb(caught.value.__traceback__)
        places = [(f.filename, f.name, f.lineno) for f in frames if f.filename == __file__]
        seen.append((repr(caught.value), places, model.state_dict()))
    assert seen[0][:2] == seen[1][:2] and seen[0][1][-1][1] == "simple"
    assert_close(seen[0][2], seen[1][2])


def test_a_warning_names_the_users_line():
    def forward(m, x):
        warnings.warn("careful", stacklevel=1)
        return m.bn(x).relu()

    with pytest.warns(UserWarning, match="careful") as caught:
        twins(forward)[1](images())
    assert (caught[0].filename, caught[0].lineno) == (__file__, forward.__code__.co_firstlineno + 1)


@pytest.mark.parametrize("name", ["relu", "batch_norm", "conv2d"])
def test_a_patched_function_of_torchs_is_called(name, monkeypatch):
    original = getattr(F, name)
    stock, ours = twins(simple)
    patched = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs) + 1)
    monkeypatch.setattr(F, name, patched)
    assert_close(step(ours, x := images()), step(stock, x))


def test_a_function_mode_sees_stocks_calls():
    class Shifting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {})) + (func in (F.relu, F.batch_norm))

    stock, ours = twins(simple)
    x = images()
    with Shifting():
        outputs = ours(x), stock(x)
    assert_close(*outputs)
    with torch.device("cpu"):
        assert fused_calls(ours, x) == [ADD_RELU]


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.forward


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda path: path.write_text(path.read_text().replace("+", "-")), "source differs"),
        (lambda path: path.write_text("def forward(:"), "source differs"),
        (lambda path: path.unlink(), "source is not available"),
    ],
)
def test_a_file_that_changed_since_import_is_not_trusted(change, reason, tmp_path):
    (path := tmp_path / "block.py").write_text(
        "def forward(m, x):\n    return m.bn(x).relu() + x\n"
    )
    forward = load(path)
    change(path)
    assert reason in dn.report(check_block(forward, [PLAIN]))[0].reason


def test_report_names_what_stopped_it():
    assert "it uses locals" in dn.report(twins(looks_at_its_variables)[1])[0].reason


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("what", ["block", "norm", "lambda"])
def test_checkpoints_with_hooks_in_channels_last(what, reentrant):
    def forward(m, x):
        function = {"block": m.inner, "norm": m.bn, "lambda": lambda t: x + m.bn2(t).relu()}[what]
        return checkpoint(function, m.conv(x), use_reentrant=reentrant).relu()

    stock = twins(forward)[0]
    stock.inner = twins(lambda m, x: F.relu(x + m.bn(m.conv(x))))[0]
    ours = dn.convert(copy.deepcopy(stock.to(memory_format=torch.channels_last)))
    x = images().contiguous(memory_format=torch.channels_last)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_close(step(ours, x), step(stock, x))


def storages_made(model, x):
    """How many tensors of the input's size inference allocates, outside its convolutions."""
    with torch.inference_mode(), torch.profiler.profile(profile_memory=True) as profile:
        model(x)

    def is_ours(event):
        return event is not None and ("dnnl_norm" in event.name or is_ours(event.cpu_parent))

    return sum(e.self_cpu_memory_usage == x.nbytes for e in profile.events() if is_ours(e))


def test_inference_writes_over_a_convolutions_output():
    ours = twins(simple)[1].eval()
    assert storages_made(ours, images()) == 0
    ours.conv.register_forward_hook(lambda *args: None)
    assert storages_made(ours, images()) == 1


def normalizes_the_callers_tensor(m, x):
    return m.bn(m.skip(x)).relu()


def normalizes_a_skip_connection(m, x):
    y = m.conv(x)
    return m.bn(y).relu() + y


def normalizes_a_viewed_tensor(m, x):
    y = m.conv(x)
    view = y[0]
    return m.bn(y).relu() + view


def normalizes_a_stored_tensor(m, x):
    m.kept = y = m.conv(x)
    return m.bn(y).relu() + m.kept


@pytest.mark.parametrize(
    "block",
    [
        normalizes_the_callers_tensor,
        normalizes_a_skip_connection,
        normalizes_a_viewed_tensor,
        normalizes_a_stored_tensor,
    ],
)
def test_inference_leaves_alone_what_can_be_seen(block):
    assert storages_made(check_block(block, [RELU]).eval(), images()) == 1


def test_what_a_hook_or_a_mode_saw_stays():
    class Keeping(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if "conv" in func.name():
                seen.append((result, result.clone()))
            return result

    ours, seen = twins(simple)[1].eval(), []
    with torch.no_grad():
        with Keeping():
            ours(images())
        ours.conv.register_forward_hook(lambda m, i, output: seen.append((output, output.clone())))
        ours(images())
    assert len(seen) == 3 and all(torch.equal(*pair) for pair in seen)


def test_overwriting_keeps_the_bits():
    ours, x = twins(simple)[1].eval().float(), images().float()
    with torch.no_grad():
        overwritten = ours(x)
    assert torch.equal(overwritten, ours(x))
