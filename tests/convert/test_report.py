"""What report says, with inputs and without."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support.blocks import images, twins
from support.model_checks import fused_calls


def depends_on_data(m, x):
    y = m.bn(x)
    if x.shape[0] > 1:
        y = F.relu(y)
    return F.relu(m.bn2(y))


def test_what_depends_on_the_input_is_unknown_until_it_runs():
    model = twins(depends_on_data)[1]
    first, second = rows = dn.report(model)
    assert first.activation is None and "unknown" in first.reason and second.activation == "relu"
    assert str(rows).endswith("1 unknown")
    assert dn.report(model, images())[0] == ("bn", True, "relu", False, None)
    assert dn.report(model, x=images()[:1])[0].activation is None


def test_inputs_show_a_residual_that_does_not_fit():
    model = twins(lambda m, x: (m.bn(x) + x.mean(0)).relu())[1]
    row = dn.report(model, images())[0]
    assert row[1:4] == (True, None, False) and "another shape or dtype" in row.reason
    assert not dn.report(model, images())[1].converted


def test_running_changes_nothing():
    def forward(m, x):
        m.calls = getattr(m, "calls", 0) + random.random()
        m.bn2.eval()
        return F.dropout(m.bn(x.mul_(2)).relu())

    model, x = twins(forward)[1], images()
    loss = model(x.clone()).sum()
    model.train()

    def state():
        modes = [module.training for module in model.modules()]
        return copy.deepcopy([x, model.state_dict(), modes, model.calls, torch.get_rng_state()])

    before, python_state, buffers = state(), random.getstate(), [*model.buffers()]
    assert dn.report(model, x)[0].activation == "relu"
    assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == python_state and all(p.grad is None for p in model.parameters())
    assert all(a is b for a, b in zip(buffers, model.buffers(), strict=True))
    loss.backward()


def test_an_error_in_the_model_changes_nothing():
    model = twins(lambda m, x: m.conv(m.bn(x)[:, :1]))[1]
    with pytest.raises(RuntimeError, match="channels"):
        dn.report(model, images())
    assert model.bn.num_batches_tracked == 0


def test_other_norms_get_a_row():
    model = nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(5))
    rows = dn.report(dn.convert(model))
    assert [row.converted for row in rows] == [True, True, False] and "LayerNorm" in rows[2].reason
    assert "2 of 3 norm layers" in str(rows)


class WithOurs(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.lrn = dn.BatchNorm2d(4, activation="silu"), nn.LocalResponseNorm(3)

    def forward(self, x):
        return self.lrn(self.norm(x, residual=x))


def test_our_own_layers_and_lrn():
    assert dn.report(dn.convert(WithOurs()), images().float()) == (
        ("norm", True, "silu", True, None),
        ("lrn", True, None, False, None),
    )


@pytest.mark.parametrize("with_inputs", [False, True])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (dn.revert, "call convert"),
        (lambda m: m[0].register_forward_hook(lambda *args: None), "it has a hook"),
        (lambda m: m[1].register_forward_hook(lambda *args: None), "ReLU after it has a hook"),
        (lambda m: m.insert(1, nn.Tanh()), "tanh comes first"),
        (lambda m: setattr(m, "forward", m[0].forward), "replaced forward"),
    ],
)
def test_reasons_say_what_to_do(change, reason, with_inputs):
    change(model := dn.convert(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())))
    (row,) = dn.report(model, *[images().float()] * with_inputs)
    assert row.activation is None and reason in row.reason


def collected(m, x):
    outputs = []
    outputs.append(m.bn(x))
    return outputs[0].relu()


def hidden_by(function):
    @functools.wraps(function)
    def wrapper(*args):
        return next(function(*each) for each in [args])

    return wrapper


@pytest.mark.parametrize("with_inputs", [False, True])
@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: F.silu(m.bn(x) * x + 1), "a multiplication comes first"),
        (lambda m, x: (m.bn(x) @ x).relu(), "a matrix product comes first"),
        (lambda m, x: m.bn(x).flatten(1).relu(), "flatten comes first"),
        (lambda m, x: m.bn(x)[0].relu(), "indexed"),
        (collected, "put in a list"),
        (hidden_by(lambda m, x: m.bn(x).relu()), "its decorator cannot be followed"),
    ],
)
def test_a_reason_names_what_came_between(forward, reason, with_inputs):
    row = dn.report(twins(forward)[1], *[images()] * with_inputs)[0]
    assert row.converted and row.activation is None and reason in row.reason


def test_a_type_checked_forward_is_reported_as_it_runs():
    jaxtyping, beartype = map(pytest.importorskip, ("jaxtyping", "beartype"))

    @jaxtyping.jaxtyped(typechecker=beartype.beartype)
    def forward(m, x: torch.Tensor) -> torch.Tensor:
        return m.bn(x).relu()

    model = twins(forward)[1]
    assert fused_calls(model, images()) == [(None, False)]
    assert "unknown" in dn.report(model)[0].reason
    assert "its decorator cannot be followed" in dn.report(model, images())[0].reason


def test_a_tensor_subclass_is_named():
    class Image(torch.Tensor):
        pass

    model = twins(lambda m, x: m.bn(x).relu())[1]
    reason = dn.report(model, images().as_subclass(Image))[0].reason
    assert "Image" in reason and "as_subclass" in reason


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("backend", ["dnnl_norm", "eager"])
def test_a_model_that_our_backend_compiles_needs_no_convert(backend, in_place):
    model = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
    model = (
        model.compile(backend=backend) or model
        if in_place
        else torch.compile(model, backend=backend)
    )
    for row in (*dn.report(model), *dn.report(model, images().float())):
        assert ("needs no convert" if backend == "dnnl_norm" else "call convert") in row.reason
