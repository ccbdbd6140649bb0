"""Backward is right whatever layout the saved tensors come back in."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn

from support.kernel_calls import EDGE_SHAPES, backward_into, forward_into
from support.marks import each_dtype
from support.oracle import ACTIVATIONS, LAYOUTS, assert_near, channels_last, exact, scrambled
from support.ranks import Ranks, in_one_graph

HOOKS = ["none", "planar", "channels_last", "scrambled"]
CHECKPOINTS = [None, "reentrant", "non-reentrant"]


def arranger(name, rng):
    arrange = LAYOUTS.get(name, lambda t: scrambled(t, rng))
    return lambda t: arrange(t) if t.dim() >= 2 else t


def check_case(device, seed, hook, checkpointing, compiled, recompute, sync):
    """Compares the gradients with stock's. With `sync`, each rank takes its share of the batch."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if sync else (1, 0)
    shape = (rng.choice([2, 3]) * ranks, rng.choice([3, 4, 17]), rng.choice([2, 5]), 5)
    activation = rng.choice(["relu", "relu", "leaky_relu", "relu6", "silu"])
    training = sync or rng.random() < 0.8
    x, residual, grad = 2 * torch.randn(3, *shape, generator=generator, dtype=torch.float64)

    stock = [exact(t, True) for t in (x, residual)]
    running = torch.zeros(shape[1]).double(), torch.ones(shape[1]).double()
    z = F.batch_norm(stock[0], *running, training=training) + stock[1]
    ACTIVATIONS[activation](z).square().backward(grad)

    def own(t):
        arrange = arranger(rng.choice(["channels_last", *HOOKS[1:]]), rng)
        return arrange(t.chunk(ranks)[rank].to(device))

    make = dn.SyncBatchNorm if sync else dn.BatchNorm2d
    layer = make(shape[1], activation=activation, device=device, dtype=torch.float64)
    layer.train(training)

    def block(x, residual):
        return layer(x, residual).square()

    if compiled:
        torch.compiler.reset()
        block = torch.compile(block, backend="aot_eager", fullgraph=in_one_graph(device))
    ours = [own(t).requires_grad_() for t in (x, residual)]
    with contextlib.ExitStack() as stack:
        if hook != "none":
            arrange = arranger(hook, rng)
            stack.enter_context(saved_tensors_hooks(lambda t: arrange(t.detach()), lambda t: t))
        if recompute:
            stack.enter_context(dn.recompute())
        if checkpointing:
            y = checkpoint(block, *ours, use_reentrant=checkpointing == "reentrant")
        else:
            y = block(*ours)
    y.backward(own(grad))
    for actual, expected in zip(ours, stock, strict=True):
        case = f"{seed=}, {hook=}, {checkpointing=}, {recompute=}, {activation}"
        assert_near(actual.grad, expected.grad.chunk(ranks)[rank], what=case)


def check_cases(device, compiled, sync):
    cases = list(itertools.product(HOOKS, CHECKPOINTS, [False, True]))
    # Compiling takes a good part of a second, so that takes a sample.
    cases = random.Random(sync).sample(cases[6:], 6) if compiled else 3 * cases
    for seed, (hook, checkpointing, recompute) in enumerate(cases):
        check_case(device, seed, hook, checkpointing, compiled, recompute, sync)


def test_hooks_checkpointing_and_recompute(backend):
    check_cases(backend, compiled=False, sync=False)


def test_the_same_compiled(device):
    check_cases(device, compiled=True, sync=False)


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_the_same_synchronized(device, tmp_path):
    ranks = Ranks(2, device, tmp_path)
    try:
        for compiled in (False, True):
            ranks.run(check_cases, compiled, sync=True)
    finally:
        ranks.stop()


@each_dtype
@pytest.mark.parametrize("shape", [*EDGE_SHAPES.values(), (5, 1, 3, 1, 7, 2)], ids=str)
def test_workspace_from_another_layout(backend, shape, dtype):
    rng = random.Random(0)
    x, grad = torch.randn(2, *shape).to(backend, dtype)
    for _ in range(2):
        y, dx = (torch.empty_like(scrambled(x, rng)) for _ in range(2))
        stats, workspace = forward_into(y, x)
        own_workspace = forward_into(torch.empty_like(dx), x, stats)[1]
        actual = backward_into(dx, grad, x, stats, workspace)
        expected_dx = torch.empty_like(dx)
        expected = backward_into(expected_dx, grad, x, stats, own_workspace)
        assert all(map(torch.equal, (dx, *actual), (expected_dx, *expected)))


@pytest.mark.large
@pytest.mark.parametrize("axes", [16, 17])
def test_as_many_axes_as_a_tag_can_name_and_more(backend, axes):
    x = channels_last(torch.randn([2] * axes, device=backend, dtype=torch.float64))
    x, stock_x, grad = x.requires_grad_(), exact(x, True), torch.randn_like(x)

    def layer(x):
        return dn.functional.batch_norm(x, None, None, training=True, activation="relu")

    with saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        y = checkpoint(layer, x, use_reentrant=False)
    expected = F.batch_norm(stock_x, None, None, training=True).relu()
    y.backward(grad)
    expected.backward(exact(grad))
    assert y.stride() == x.stride()
    assert_near(y, expected)
    assert_near(x.grad, stock_x.grad)


def test_workspace_that_forward_did_not_write():
    x = torch.randn(4, 3, 5)
    stats, workspace = forward_into(torch.empty_like(x), x)
    with pytest.raises(ValueError, match="workspace that forward wrote"):
        backward_into(torch.empty_like(x), x.clone(), x, stats, workspace.fill_(255))
