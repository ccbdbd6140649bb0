"""A small module whose forward is any function, and the check of its converted copy."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support.model_checks import fused_calls, randomize, step

RELU, ADD_RELU, PLAIN, ADD = ("relu", False), ("relu", True), (None, False), (None, True)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.conv2 = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.bn, self.bn2 = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.relu, self.skip = nn.ReLU(inplace=True), nn.Identity()


def images():
    return torch.randn(2, 4, 5, 5, dtype=torch.float64) * 3


def twins(forward):
    """A stock block and a converted copy. `forward` is a subclass of Parts, or its forward."""
    cls = forward if isinstance(forward, type) else type("Block", (Parts,), {"forward": forward})
    stock = randomize(cls().double())
    return stock, dn.convert(copy.deepcopy(stock))


def check_block(forward, expected=None):
    """Compares training, eval and inference. `expected` is what `fused_calls` should give."""
    stock, ours = twins(forward)
    x = images()
    for training in (True, False):
        assert_close(step(ours.train(training), x), step(stock.train(training), x))
    with torch.inference_mode():
        inputs = x.clone(), x.clone()
        assert_close(ours(inputs[0]), stock(inputs[1]))
        assert_close(*inputs)
    if expected is not None:
        assert fused_calls(ours.train(), x) == expected
    return ours
