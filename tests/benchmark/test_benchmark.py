"""dn.benchmark. How fast anything is stays out of these."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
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
    # The norm's input and output, the activation's output, and dropout's mask.
    tensors = [row.memory / x.nbytes for row in rows]
    mask = 1 if device == "cpu" else 0.25
    assert tensors == pytest.approx([3 + mask, 2 + mask, 1 + mask], abs=0.02)
    assert str(rows).splitlines()[1].split() == ["name", "time", "speedup", "memory", "error"]


def test_inference_under_the_callers_autocast():
    model, seen = Net().eval(), set()
    model.register_forward_hook(lambda m, i, output: seen.add(output["y"][0].dtype))
    with torch.autocast("cpu"), torch.inference_mode():
        rows = dn.benchmark(model, torch.randn(2, 4, 5, 5))
    assert [(row.name, row.memory) for row in rows] == [("stock", 0), ("converted", 0)]
    assert seen == {torch.bfloat16} and rows[1].error < 0.05


def test_says_when_a_difference_is_noise(monkeypatch):
    times = {"stock": [2.0] * 7, "converted": [1.9, 2.1] * 3 + [1.9], "recompute": [1.9] * 7}
    monkeypatch.setattr(comparison, "_race", lambda *_: times)
    rows = dn.benchmark(Net(), torch.randn(2, 4, 5, 5))
    assert rows.within_noise == ("converted",)
    assert str(rows).endswith("\nconverted: the difference in time is within the noise")


@pytest.mark.parametrize(("patience", "shown"), [(math.inf, False), (0, True)])
def test_shows_progress_only_when_it_is_slow(patience, shown, monkeypatch, capsys):
    monkeypatch.setattr(comparison, "_QUIET_SECONDS", patience)
    dn.benchmark(Net(), torch.randn(2, 4, 5, 5))
    assert ("round 7 of 7" in capsys.readouterr().err) == shown


def test_bad_input():
    with pytest.raises(TypeError, match=r"expected model to be an nn\.Module"):
        dn.benchmark(torch.relu, torch.ones(1))
    with pytest.raises(ValueError, match=r"call eval\(\)"):
        dn.benchmark(nn.ReLU(), torch.ones(1))
