"""A guarded model ends up with the statistics of stock's, given each sound batch once."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_dnnl_norm as dn

from support.blocks import ADD_RELU, images
from support.model_checks import assert_same_step, compiled_calls, fused_calls
from support.placements import FUSED, PLACEMENTS, copies, placed

_KEEP_CONVOLUTIONS = [torch.ops.aten.convolution.default]
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, _KEEP_CONVOLUTIONS),
    },
}


class Checkpointed(nn.Module):
    def __init__(self, inner, kind):
        super().__init__()
        self.inner, self.options = inner, CHECKPOINTS[kind]

    def forward(self, x):
        return checkpoint(self.inner, x, **self.options)


def check_overflow(stock, model, run=None):
    """One channel of the norm's input overflows."""
    before, x = copy.deepcopy(stock.bn), images()
    for each in (stock, model):
        each.conv.bias.data[1] = torch.inf
    output = (model if run is None else run)(x)
    assert_close(output, stock(x), equal_nan=True)
    assert output[:, 1].isnan().all() and stock.bn.running_var[1].isnan()
    stock.bn.running_mean[1], stock.bn.running_var[1] = (
        before.running_mean[1],
        before.running_var[1],
    )
    assert_close(dict(model.named_buffers()), dict(stock.named_buffers()))
    for each in (stock, model):
        each.conv.bias.data[1] = 0


@pytest.mark.parametrize("setting_first", [False, True])
@pytest.mark.parametrize("name", PLACEMENTS)
def test_it_holds_in_copies_and_pickles(name, setting_first):
    original, guarded = placed(name, dn.guard_statistics, setting_first)
    for model in copies(guarded):
        stock = copy.deepcopy(original)
        for momentum in (None, 0.1):
            stock.bn.momentum = model.bn.momentum = momentum
            for kind in CHECKPOINTS:
                assert_same_step(stock, Checkpointed(model, kind).train(), images())
        check_overflow(stock, model)
        assert_same_step(stock.eval(), model.eval(), images())


@pytest.mark.parametrize("name", ["stock", "converted", "unfused", "ours"])
def test_without_it_a_rerun_counts_as_for_stock(name):
    stock, model = placed(name, dn.guard_statistics)
    dn.guard_statistics(model, enabled=False)
    assert type(model.bn) is type(placed(name, lambda model: model)[1].bn)
    assert_same_step(Checkpointed(stock, "reentrant"), Checkpointed(model, "reentrant"), images())
    assert model.bn.num_batches_tracked == 2


@pytest.mark.parametrize("name", FUSED)
def test_it_still_fuses(name):
    _, model = placed(name, dn.guard_statistics)
    x = images()
    assert dn.report(model, x)[0][1:4] == dn.report(model)[0][1:4] == (True, "relu", True)
    assert model.bn.num_batches_tracked == 0
    assert fused_calls(model, x) == compiled_calls(model, x)[1] == [ADD_RELU]


@pytest.mark.parametrize(
    "name,compiler",
    [("stock", "eager"), ("stock", "aot_eager"), ("timm converted", "aot_eager"),
     ("ours", "aot_eager"), ("converted", "inductor")],
)  # fmt: skip
def test_compiled_within_and_around_a_checkpoint(name, compiler):
    torch.compiler.reset()
    stock, model = placed(name, dn.guard_statistics)
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    assert_same_step(stock, Checkpointed(compiled, "reentrant"), images())
    assert_same_step(stock, Checkpointed(compiled, "non-reentrant"), images())
    if compiler == "aot_eager":
        around = torch.compile(
            Checkpointed(model, "non-reentrant"), backend=compiler, fullgraph=True
        )
        assert_same_step(stock, around, images())
    check_overflow(stock, model, compiled)


@pytest.mark.parametrize("name", ["stock", "converted", "ours"])
def test_exporters_and_tracers_take_it(name):
    stock, model = placed(name, dn.guard_statistics)
    x = images()
    program = torch.export.export(copy.deepcopy(model), (x,))
    assert "dnnl_norm" not in str(program.graph)
    twin, exported = copy.deepcopy(stock), program.module()
    check_overflow(twin, exported)
    assert_same_step(twin, exported, x)
    if name == "stock":
        check_overflow(copy.deepcopy(stock), torch.fx.symbolic_trace(copy.deepcopy(model)))
    expected = stock.eval()(x)
    assert_close(torch.fx.symbolic_trace(model).eval()(x), expected)
    assert_close(torch.jit.script(model.eval())(x), expected)


def test_it_needs_no_host_sync():
    """A meta tensor has no values to read."""
    layer = dn.guard_statistics(nn.BatchNorm2d(4, device="meta"))
    assert layer(torch.empty(2, 4, 3, 3, device="meta")).is_meta


@pytest.mark.parametrize("guard_first", [False, True])
def test_it_outlasts_a_parametrization(guard_first):
    stock, model = placed("converted", dn.guard_statistics if guard_first else lambda model: model)
    parametrize.register_parametrization(model.bn, "weight", nn.Identity())
    model = copy.deepcopy(dn.guard_statistics(model))
    check_overflow(copy.deepcopy(stock), copy.deepcopy(model))
    parametrize.remove_parametrizations(model.bn, "weight")
    check_overflow(stock, model)


def test_layers_without_statistics_are_left_to_work_and_lazy_ones_refused():
    x = images().float()
    layer = dn.guard_statistics(nn.BatchNorm2d(4, track_running_stats=False))
    assert_close(layer(x), nn.BatchNorm2d(4)(x))
    model = nn.Sequential(nn.BatchNorm2d(4), nn.LazyBatchNorm2d())
    with pytest.raises(ValueError, match="cannot guard 1: it is lazy"):
        dn.guard_statistics(model)
    assert type(model[0]) is nn.BatchNorm2d
