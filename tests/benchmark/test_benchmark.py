"""dn.benchmark. How fast anything is stays out of these."""

import copy
import dataclasses
import itertools
import math
import pickle
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm._benchmark import comparison

from support.blocks import Parts


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(comparison, "_MOST_ROUNDS", 7)


@dataclasses.dataclass
class Boxes:
    corners: torch.Tensor
    label: str = "box"


class Net(Parts):
    def forward(self, x, *, scale=1.0):
        y = self.conv2(F.dropout(F.silu(self.bn(self.conv(x.mul_(scale)))), 0.0))
        return {"y": (F.dropout(y, training=self.training), None), "more": [Boxes(y), y.argmax()]}


def test_training_rows_and_an_untouched_model(device):
    model, x = dn.convert(Net().to(device)), torch.randn(8, 4, 16, 16, device=device)

    def state():
        return copy.deepcopy([model.state_dict(), x, torch.get_rng_state()])

    before, cls = state(), type(model)
    with torch.no_grad():
        stock, converted, recomputed = rows = dn.benchmark(model, x, scale=2.0)
    assert_close(state(), before, rtol=0, atol=0)
    assert type(model) is cls and all(p.grad is None for p in model.parameters())
    assert [row.name for row in rows] == ["stock", "converted", "recompute"]
    assert stock.speedup == 1 and converted.speedup == stock.seconds / converted.seconds
    assert stock.error == 0 and 0 < converted.error == recomputed.error < 1e-5
    # The norm's input and output, the activation's output, and dropout's mask or its bits.
    tensors = [row.memory / x.nbytes for row in rows]
    mask = 1 if device == "cpu" else 0.25
    assert tensors == pytest.approx([3 + mask, 2 + mask, 1 + 1 / 32], abs=0.02)
    columns = ["name", "time", "speedup", "memory", "peak", "error"]
    assert str(rows).splitlines()[1].split() == columns
    assert all(len(row) == 5 and row.peak > row.memory for row in rows)
    assert [row.peak for row in pickle.loads(pickle.dumps(rows))] == [row.peak for row in rows]


def test_inference_under_the_callers_autocast():
    model, seen = Net().eval(), set()
    model.register_forward_hook(lambda m, i, output: seen.add(output["y"][0].dtype))
    with torch.autocast("cpu"), torch.inference_mode():
        rows = dn.benchmark(model, torch.randn(2, 4, 5, 5))
    assert [(row.name, row.memory) for row in rows] == [("stock", 0), ("converted", 0)]
    assert seen == {torch.bfloat16} and rows[1].error < 0.05


def pretend_times(monkeypatch, times):
    def time(race, name, step):
        step.time()
        return times.get(name, [2.0] * 7)

    monkeypatch.setattr(comparison._Race, "time", time)


def test_says_when_a_difference_is_noise(monkeypatch):
    times = {"stock": [2.0] * 7, "converted": [1.9, 2.1] * 3 + [1.9], "recompute": [1.9] * 7}
    pretend_times(monkeypatch, times)
    rows = dn.benchmark(Net(), torch.randn(2, 4, 5, 5))
    assert rows.within_noise == ("converted",)
    assert str(rows).endswith("\nconverted: the difference in time is within the noise")


@pytest.mark.parametrize(("patience", "shown"), [(math.inf, False), (0, True)])
def test_shows_progress_only_when_it_is_slow(patience, shown, monkeypatch, capsys):
    monkeypatch.setattr(comparison, "_QUIET_SECONDS", patience)
    dn.benchmark(Net(), torch.randn(2, 4, 5, 5))
    assert ("round 7 of 7" in capsys.readouterr().err) == shown


def test_each_contender_takes_its_steps_in_a_row():
    model, callers = Net(), []
    model.register_forward_pre_hook(lambda module, _: callers.append(module))
    dn.benchmark(model, torch.randn(2, 4, 5, 5))
    runs = [len(list(run)) for _, run in itertools.groupby(callers)]
    assert len(runs) == len(set(callers)) == 4 and min(runs) > 7


def test_peak_is_the_most_that_is_alive_at_once(device):
    class Scratch(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2**18))

        def forward(self, x):
            total = sum(copy.sum() for copy in [x.clone() for _ in range(5)])
            return self.weight * total

    model, x = Scratch().to(device), torch.ones(2**18, device=device)
    for training in True, False:
        for row in dn.benchmark(model.train(training), x):
            assert row.peak / x.nbytes == pytest.approx(5, abs=0.01) and row.memory < 100


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([nn.ReLU()], ["The model has no norm layer"]),
        (
            [nn.LayerNorm(5), nn.LayerNorm(5)],
            ["No layer runs on our kernels. For 1 and 1 more: LayerNorm"],
        ),
        (
            [nn.BatchNorm2d(4), nn.LayerNorm(5)],
            ["Nothing was fused. For 1: layer_norm comes first"],
        ),
        ([nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4)], []),
        ([nn.LocalResponseNorm(3)], []),
    ],
)
def test_advice_when_nothing_is_converted_or_fused(layers, expected, monkeypatch):
    pretend_times(monkeypatch, {})
    rows = dn.benchmark(nn.Sequential(nn.Conv2d(4, 4, 1), *layers), torch.randn(2, 4, 5, 5))
    for sentence, start in zip(rows.advice, expected, strict=True):
        assert sentence.startswith(start) and str(rows).endswith(sentence)


@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm])
@pytest.mark.parametrize("width", [32, 512])
def test_a_model_without_our_norms_is_told_what_recompute_holds(norm, width, monkeypatch):
    pretend_times(monkeypatch, {})
    layers = [(nn.Linear(width, width), norm(width), nn.GELU()) for _ in range(3)]
    model = nn.Sequential(*itertools.chain(*layers), nn.Linear(width, 1))
    x = torch.randn(2**18 // width, width)
    stock, _, recomputed = rows = dn.benchmark(model, x)
    assert recomputed.memory < 0.6 * stock.memory and recomputed.error == 0

    assert rows.held_by[0] == ("linear", pytest.approx(3 * x.nbytes, rel=0.01))
    sizes = [size for _, size in rows.held_by]
    assert sum(sizes) == recomputed.memory and sizes == sorted(sizes, reverse=True)
    assert "linear 3.0 MiB" in str(rows)
    assert pickle.loads(pickle.dumps(rows)).held_by == rows.held_by

    assert "dn.recompute()" in rows.advice[0] and "dn.recompute()" in str(dn.report(model, x))
    assert any("checkpointing" in sentence for sentence in rows.advice) == (width == 512)
    assert dn.benchmark(model.eval(), x).held_by == ()


def test_what_is_held_is_named_as_in_torch_nn_functional(monkeypatch):
    pretend_times(monkeypatch, {})
    model = nn.Sequential(
        *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.Dropout(), nn.Conv2d(8, 8, 1)),
    )
    held = dict(dn.benchmark(model, torch.randn(4, 8, 128, 128)).held_by)
    assert held.keys() >= {"conv2d", "max_pool2d", "dropout", "batch_norm", "group_norm"}
    assert all(hasattr(F, name) for name, size in held.items() if size > 1000), held


@pytest.mark.parametrize("rank", [2, 3])
def test_advice_on_channels_last(rank, monkeypatch):
    conv, norm = getattr(nn, f"Conv{rank}d")(4, 4, 3), getattr(nn, f"BatchNorm{rank}d")(4)
    model, x = nn.Sequential(conv, norm, nn.ReLU()), torch.randn(2, 4, *[5] * rank)
    for times in [1.9] * 7, [1.0] * 4 + [2.5] * 3:
        pretend_times(monkeypatch, {"channels-last": times})
        assert dn.benchmark(model, x).advice == ()
    pretend_times(monkeypatch, {"channels-last": [1.0] * 7})
    viewing = nn.Sequential(*model, nn.Identity())
    viewing[3].register_forward_hook(lambda _, inputs, y: y.view(2, -1))
    assert dn.benchmark(viewing, x).advice == ()
    [sentence] = dn.benchmark(model, x).advice
    assert "2.00x as fast" in sentence and conv.weight.is_contiguous()
    names = {"torch": torch, "model": model, "x": x}
    exec("\n".join(line.strip() for line in sentence.splitlines()[1:]), names)
    assert names["x"].stride(1) == 1 and dn.benchmark(model, names["x"]).advice == ()


def with_reparametrization(wrap):
    def change(model):
        wrap(model.conv)

    return change


def with_cached_outputs(model):
    model.last = SimpleNamespace(features={"y": [model.conv(torch.randn(2, 4, 5, 5))]})


def with_what_cannot_be_copied(model):
    model.lock, model.library = threading.Lock(), torch
    model.log = SimpleNamespace(stream=sys.stderr, steps=(n for n in range(9)))


def with_a_hook_that_feeds_the_model(model):
    model.taps = {}
    model.conv.register_forward_hook(lambda _, inputs, y: model.taps.update(y=y))
    model.conv2.register_forward_hook(lambda _, inputs, y, taps=model.taps: y + taps.pop("y"))


def with_a_patched_forward(model):
    original = model.bn.forward
    model.bn.forward = lambda x: original(x) * 2


def with_a_distribution_for_output(model):
    model.register_forward_hook(lambda _, inputs, y: torch.distributions.Normal(y["y"][0], 1))


def with_a_sparse_output(model):
    model.register_forward_hook(lambda _, inputs, y: (y, y["y"][0].detach().to_sparse()))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "change",
    [
        with_reparametrization(nn.utils.spectral_norm),
        with_reparametrization(nn.utils.weight_norm),
        with_reparametrization(nn.utils.parametrizations.spectral_norm),
        with_reparametrization(lambda conv: prune.l1_unstructured(conv, "weight", 0.5)),
        with_cached_outputs,
        with_what_cannot_be_copied,
        with_a_hook_that_feeds_the_model,
        with_a_patched_forward,
        with_a_distribution_for_output,
        with_a_sparse_output,
    ],
)
def test_any_model_that_trains_is_measured_and_left_alone(change):
    model, x = Net(), torch.randn(2, 4, 5, 5)
    change(model)
    model(x)
    before = copy.deepcopy(model.state_dict())
    assert all(row.error < 1e-5 and row.memory > 0 for row in dn.benchmark(model, x))
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


def test_a_hook_that_closes_over_the_model_feeds_the_copy():
    class Tapped(Parts):
        def __init__(self):
            super().__init__()
            self.taps = []
            self.bn.register_forward_hook(lambda _, inputs, y: self.taps.append(y))

        def forward(self, x):
            return self.conv2(self.bn(x)) + self.taps.pop()

    model = Tapped()
    assert dn.benchmark(model, torch.randn(2, 4, 5, 5))[1].error < 1e-5 and not model.taps


def test_bad_input():
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="no profiler"):
        dn.benchmark(Net(), torch.randn(2, 4, 5, 5))
    with pytest.raises(TypeError, match=r"expected model to be an nn\.Module"):
        dn.benchmark(torch.relu, torch.ones(1))
    with pytest.raises(ValueError, match=r"call eval\(\)"):
        dn.benchmark(nn.ReLU(), torch.ones(1))
