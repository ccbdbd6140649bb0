"""PReLU in whole models: under convert, and under the compile backend."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn

from support.blocks import PLAIN, Parts, check_block, images, twins
from support.compiling import rewritten
from support.model_checks import assert_same_step, compiled_calls, fused_calls, randomize

PRELU, ADD_PRELU = ("prelu", False), ("prelu", True)


def block(forward):
    def __init__(self):
        Parts.__init__(self)
        self.one, self.each = nn.PReLU(), nn.PReLU(4)
        nn.init.normal_(self.each.weight)

    return type("Block", (Parts,), {"__init__": __init__, "forward": forward})


def modules(m, x):
    return m.one(m.bn2(m.conv2(m.each(m.bn(m.conv(x))))) + x)


def computed_slope(m, x):
    slope = torch.sigmoid(m.each.weight)
    first = slope[0]
    return F.prelu(m.bn(x), slope) * m.bn2(x).prelu(first)


def slope_that_the_norm_updates(m, x):
    with torch.no_grad():
        y = F.prelu(m.bn(x), m.bn.running_mean)
    return x * y


def slope_written_in_between(m, x):
    slope = m.each.weight * 1
    y = m.bn(x)
    slope.mul_(2)
    return F.prelu(y, slope)


CASES = {
    modules: [PRELU, ADD_PRELU],
    computed_slope: [PRELU, PRELU],
    slope_that_the_norm_updates: [PLAIN],
    slope_written_in_between: [PLAIN],
}


@pytest.mark.parametrize("forward", CASES)
def test_converted(forward):
    check_block(block(forward), CASES[forward])


@pytest.mark.parametrize("forward", CASES)
def test_the_backend(forward):
    torch.compiler.reset()
    stock, calls = randomize(block(forward)().double()), []
    assert_same_step(stock, rewritten(copy.deepcopy(stock), calls), images())
    assert calls == CASES[forward]


def test_a_converted_model_compiles_and_reports():
    stock, ours = twins(block(modules))
    for rows in dn.report(ours), dn.report(ours, images()):
        assert [(row.activation, row.residual) for row in rows] == CASES[modules]
    output, calls = compiled_calls(ours, x := images())
    assert_close(output, stock(x))
    assert calls == CASES[modules]


def test_with_recompute_a_checkpoint_and_channels_last():
    stock, ours = (each.to(memory_format=torch.channels_last) for each in twins(block(modules)))
    for model in stock, ours:
        model.forward = (lambda f: lambda x: checkpoint(f, x, use_reentrant=False))(model.forward)
    with dn.recompute():
        assert_same_step(stock, ours, images().contiguous(memory_format=torch.channels_last))


def test_under_autocast_it_has_stocks_dtype():
    for first, expected in (nn.Conv2d(4, 4, 1), PRELU), (nn.Identity(), PLAIN):
        stock, x = nn.Sequential(first, nn.BatchNorm2d(4), nn.PReLU()), images().float()
        ours = dn.convert(copy.deepcopy(stock))
        with torch.autocast("cpu"):
            assert_close(ours(x), stock(x))
            assert fused_calls(ours, x) == [expected]


@pytest.mark.parametrize(
    "slope", [torch.ones(3).double(), torch.ones(4), torch.ones(1, 4).double()]
)
def test_a_slope_that_stock_refuses_gets_stocks_error(slope):
    errors = []
    for model in twins(lambda m, x: F.prelu(m.bn(x), slope)):
        with pytest.raises(RuntimeError) as error:
            model(images())
        errors.append((str(error.value), model.state_dict()["bn.num_batches_tracked"].item()))
    assert errors[0] == errors[1]
