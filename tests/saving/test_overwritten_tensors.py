"""A fused layer keeps only what stock keeps, so a program may overwrite all the rest.

DNNL_NORM_COMPILED_BLOCKS sets how many random blocks are compiled.
"""

import copy
import functools
import itertools
import os
import random
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support import overwriting
from support.compiling import rewritten
from support.model_checks import fused_calls, randomize
from support.ranks import Ranks

SHAPE = 3, 4, 5, 5
COMPILED_BLOCKS = int(os.environ.get("DNNL_NORM_COMPILED_BLOCKS", "8"))


class FrozenBatchNorm(nn.Module):
    def __init__(self, centers):
        super().__init__()
        self.centers = centers
        self.register_buffer("mean", torch.randn(4, 1, 1))
        self.register_buffer("gain", torch.rand(4, 1, 1) + 0.5)
        self.weight = nn.Parameter(torch.rand(4, 1, 1) + 0.5)
        self.bias = nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x):
        if self.centers:
            return (x - self.mean) * self.gain * self.weight + self.bias
        return x * self.weight + self.bias


NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "batch in eval": lambda: nn.BatchNorm2d(4).eval(),
    "plain batch": lambda: nn.BatchNorm2d(4, affine=False),
    "frozen": lambda: FrozenBatchNorm(False),
    "frozen and centered": lambda: FrozenBatchNorm(True),
    "group": lambda: nn.GroupNorm(2, 4),
    "plain group": lambda: nn.GroupNorm(2, 4, affine=False),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "instance in eval": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True).eval(),
}
ACTIVATIONS = {
    "none": nn.Identity,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "elu in place": lambda: nn.ELU(inplace=True),
    "prelu": lambda: nn.PReLU(4),
}
ADDS = [(), ("residual",)]
MODULATIONS = [("scale",), ("shift",), ("scale", "shift", "residual")]


class Block(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        self.norm, self.activation = randomize(NORMS[norm]()), ACTIVATIONS[activation]()

    def forward(self, x, scale=None, shift=None, residual=None):
        y = self.norm(x)
        if scale is not None:
            y = y * scale
        if shift is not None:
            y = y + shift
        if residual is not None:
            y = y + residual
        return self.activation(y)


class Case(NamedTuple):
    """A Block, the operands that it is given, and the names of all that needs a gradient."""

    model: nn.Module
    operands: tuple
    trained: tuple
    autocast: bool = False
    layout: torch.memory_format = torch.contiguous_format

    def forward(self, model, call=None):
        """A forward for `overwriting`. Each run first restores what the last one overwrote."""
        dtype = torch.bfloat16 if self.autocast else model.dtype

        def run():
            model.load_state_dict(self.model.state_dict())
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(name in self.trained)
            inputs = {}
            for name in ("x", *self.operands):
                shape = (*SHAPE[:2], 1, 1) if name in ("scale", "shift") else SHAPE
                values = torch.randn(shape).to(dtype, memory_format=self.layout)
                inputs[name] = values.requires_grad_(name in self.trained)
            with torch.autocast("cpu", enabled=self.autocast):
                return overwriting.step_of(
                    model, (model if call is None else call)(**inputs), **inputs
                )

        return run

    def __str__(self):
        return f"{self.model} with {self[1:]}"


def block(norm, activation, dtype=torch.float64):
    model = Block(norm, activation).to(dtype)
    model.dtype = dtype
    return model


def operand_sets(norm):
    return ADDS + (MODULATIONS if "group" in norm or "instance" in norm else [])


def choices(model, operands):
    """Each choice of up to two things that need a gradient, and all of them together."""
    names = ("x", *operands, *dict(model.named_parameters()))
    return {*itertools.combinations(names, 1), *itertools.combinations(names, 2), names}


def full_size_tensors(forward):
    """How many a step holds. The output counts, since the next layer would keep it."""
    held = set()

    def pack(tensor):
        held.add(tensor.untyped_storage())

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        (output,) = forward().outputs
    held.add(output.untyped_storage())
    return sum(each.nbytes() >= output.nbytes for each in held)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("norm", NORMS)
def test_converted_block(norm, activation):
    model = block(norm, activation)
    stock, ours = copy.deepcopy(model), dn.convert(copy.deepcopy(model))
    routes = itertools.cycle(overwriting.ROUTES)
    for operands in operand_sets(norm):
        for index, trained in enumerate(sorted(choices(model, operands))):
            layout = torch.channels_last if index % 4 == 3 else torch.contiguous_format
            case = Case(model, operands, trained, layout=layout)
            forwards = case.forward(stock), case.forward(ours)
            try:
                overwriting.check(*forwards, routes=[next(routes)], create_graph=index % 3 == 2)
                assert full_size_tensors(forwards[1]) <= full_size_tensors(forwards[0])
            except AssertionError as error:
                raise AssertionError(str(case)) from error


@pytest.mark.parametrize("activation", ["relu", "silu", "prelu"])
@pytest.mark.parametrize("norm", ["batch", "frozen", "group", "instance"])
def test_converted_block_under_autocast(norm, activation):
    """Stock rounds after each operator, so the exact reference is our own undisturbed gradient."""
    model = block(norm, activation, torch.float32)
    stock, ours = copy.deepcopy(model), dn.convert(copy.deepcopy(model))
    for operands in operand_sets(norm)[-2:]:
        for trained in sorted(choices(model, operands)):
            case = Case(model, operands, trained, autocast=True)
            names = overwriting.unsaved(case.forward(stock))
            actual = overwriting.gradients(case.forward(ours), names)
            expected = overwriting.gradients(case.forward(ours))
            assert_close(actual, expected, rtol=0, atol=0, msg=str(case))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("norm", ["batch", "frozen", "group"])
def test_backward_that_is_differentiated_again(norm, activation):
    """A program may refill the vector that it gave to backward, as a stochastic estimator does."""
    model = block(norm, activation)

    def forward(net, operands):
        step = Case(model, operands, ("x", "norm.bias")).forward(net)()
        vector, x = torch.randn(SHAPE, dtype=torch.float64), step.reachable["x"]
        (gradient,) = torch.autograd.grad(step.outputs, x, vector, create_graph=True)
        return overwriting.Step([gradient * x], step.reachable | {"vector": vector})

    nets = copy.deepcopy(model), dn.convert(copy.deepcopy(model))
    for operands in operand_sets(norm):
        overwriting.check(*(functools.partial(forward, net, operands) for net in nets))


def random_case(seed):
    rng = random.Random(seed)
    norm = rng.choice(list(NORMS))
    model = block(norm, rng.choice(list(ACTIVATIONS)[1:]))
    operands = rng.choice(operand_sets(norm))
    return Case(model, operands, rng.choice(sorted(choices(model, operands))))


def check_compiled(case, compiler, ours):
    torch.compiler.reset()
    forwards = []
    for wrap in (lambda model: model, compiler, ours):
        model = copy.deepcopy(case.model)
        forwards.append(case.forward(model, wrap(model)))
    eager, compiled, ours = forwards
    overwriting.check(eager, ours, also=[compiled], routes=["in place", "pointer"])


AOT_EAGER = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
WAYS = {
    "converted": lambda model: AOT_EAGER(dn.convert(model)),
    "backend": lambda model: rewritten(model, []),
}


@pytest.mark.parametrize("seed", range(COMPILED_BLOCKS))
@pytest.mark.parametrize("way", WAYS)
def test_compiled_block(way, seed):
    check_compiled(random_case(seed), AOT_EAGER, WAYS[way])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("norm", "operands", "trained"),
    [("group", ("scale",), ("x", "scale")), ("instance", (), ("x", "norm.weight"))],
)
def test_compiled_block_keeps_copies_of_its_parameters(way, norm, operands, trained):
    check_compiled(Case(block(norm, "silu"), operands, trained), AOT_EAGER, WAYS[way])


def test_inductor_keeps_every_copy():
    """It drops a plain clone. Eager stock saves only the slopes here, and so may we."""
    case = Case(block("instance", "prelu"), ("scale",), ("activation.weight", "scale"))
    model = copy.deepcopy(case.model)
    torch.compiler.reset()
    ours = case.forward(model, torch.compile(dn.convert(model), fullgraph=True))
    names = overwriting.check(case.forward(copy.deepcopy(case.model)), ours, routes=["pointer"])
    assert {"x", "norm.weight", "norm.bias", "scale"} <= names


class Shortcut(nn.Module):
    def __init__(self, shortcut):
        super().__init__()
        self.conv, self.norm, self.shortcut = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), shortcut

    def forward(self, x):
        residual = self.shortcut(x)
        return F.silu(self.norm(self.conv(x)) + residual)


@pytest.mark.parametrize("shortcut", [lambda x: x, torch.clone], ids=["itself", "clone"])
@pytest.mark.parametrize("trains_convolution", [False, True])
def test_backend_keeps_the_callers_residual_only_if_stock_reads_it(shortcut, trains_convolution):
    model, calls = Shortcut(shortcut), []
    model.conv.requires_grad_(trains_convolution)
    torch.compiler.reset()
    rewritten(model, calls)(torch.randn(SHAPE, requires_grad=True))
    assert calls == [("silu" if trains_convolution else None, True)]


def test_a_copy_lets_the_first_layer_fuse():
    model = dn.convert(nn.Sequential(nn.InstanceNorm2d(4), nn.PReLU()))
    assert fused_calls(model, torch.randn(SHAPE)) == [("prelu", False)]


def test_changing_what_stock_saves_still_raises():
    for name in ("norm.weight", "activation.weight"):
        model = dn.convert(block("batch", "prelu", torch.float32))
        y = model(torch.randn(SHAPE))
        model.get_parameter(name).detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def synchronized_blocks(device):
    """Every rank has the same batch, so the gradients are those of a plain BatchNorm."""
    for activation in ("relu", "silu", "prelu"):
        torch.manual_seed(0)
        model = block("batch", activation)
        ours = dn.convert(dn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)))
        for trained in sorted(choices(model, ("residual",))):
            case = Case(model, ("residual",), trained)
            forwards = case.forward(copy.deepcopy(model)), case.forward(ours)
            overwriting.check(*forwards, routes=["pointer"])


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_synchronized_block(tmp_path):
    ranks = Ranks(2, "cpu", tmp_path)
    try:
        ranks.run(synchronized_blocks)
    finally:
        ranks.stop()


def test_overwriting_finds_a_tensor_that_stock_does_not_save():
    class Scale(torch.autograd.Function):
        """Saves the factor that it has no use for, and reads it."""

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2 + 0 * ctx.saved_tensors[0]

    def forward(function):
        x = torch.randn(3, requires_grad=True)
        return overwriting.step_of(None, function(x), x=x)

    for route in overwriting.ROUTES:
        with pytest.raises(AssertionError, match="after overwriting"):
            overwriting.check(
                lambda: forward(lambda x: x * 2), lambda: forward(Scale.apply), routes=[route]
            )
