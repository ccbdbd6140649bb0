"""How much memory the pool keeps."""

import copy
import gc
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from torch_dnnl_norm._core import pool

from support.pooling import MIB, converted, faults, images, network, status, train, usual_pool

pytestmark = usual_pool


@pytest.fixture(autouse=True)
def grown(threads):
    """Gives the bytes that the pool has mapped since the test began."""
    threads(1)
    gc.collect()
    dn.empty_cache()
    before = pool.mapped_bytes()
    return lambda: pool.mapped_bytes() - before


def infer(model, x):
    with torch.no_grad():
        return model(x)


def recompute(model, x):
    with dn.recompute():
        return train(model, x)


def test_empty_cache_returns_all_but_the_live_tensors(grown):
    model = converted()
    for _ in range(2):
        train(model, images(256))
    kept = train(model, images())
    expected, resident, mapped = kept.clone(), status("VmRSS"), grown()
    dn.empty_cache()
    assert mapped > 128 * MIB and grown() <= 4 * MIB
    assert resident - status("VmRSS") > 0.9 * mapped and torch.equal(kept, expected)


def test_empty_cache_returns_the_pages_between_live_tensors():
    with pool.scope():
        tensors = [torch.full((MIB // 32,), float(index)) for index in range(512)]
    tensors, resident = tensors[::8], status("VmRSS")
    dn.empty_cache()
    assert resident - status("VmRSS") > 50 * MIB
    assert all((tensor == 8 * index).all() for index, tensor in enumerate(tensors))


def checkpointed(model, x):
    for part in model:
        x = checkpoint(part, x.requires_grad_(), use_reentrant=True)
    x.sum().backward()


def lone_layers():
    return nn.Sequential(*(dn.GroupNorm(2, 4) for _ in range(40)))


def converted_parts():
    return nn.Sequential(
        *(dn.convert(nn.Sequential(nn.BatchNorm2d(4), nn.ELU())) for _ in range(20))
    )


@pytest.mark.parametrize("step", [train, infer, recompute, checkpointed])
@pytest.mark.parametrize("build", [converted, converted_parts, lone_layers])
def test_one_large_step_leaves_nothing_behind(build, step, grown):
    model = build()
    step(model, images(2)[..., :2, :2])
    step(model, images(32))
    assert grown() <= 2 * MIB


def test_a_failed_step_leaves_nothing_behind(grown):
    model, x = converted(), images(64).requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(model, x)
    gc.collect()
    assert grown() == 0


def test_a_large_output_goes_back_when_it_is_dropped_after_later_steps(grown):
    model = converted()
    output = infer(model, images(256))
    for _ in range(3):
        infer(model, images(2))
    assert grown() >= 32 * MIB
    del output
    assert grown() <= 4 * MIB


@pytest.mark.parametrize("step", [train, infer, recompute])
@pytest.mark.parametrize("side", [64, 2], ids=["small steps", "steps that need no pool"])
def test_memory_that_recent_steps_have_not_needed_goes_back(step, side, grown):
    model, small = converted(), images()[..., :side, :side]
    for _ in range(2):
        step(model, images(128))
    sizes = []
    for _ in range(40):
        step(model, small)
        sizes.append(grown())
    assert sizes[10] > 32 * MIB and sizes[-1] <= 10 * MIB


@pytest.mark.parametrize(
    "remake", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
@pytest.mark.parametrize(
    "build",
    [
        lambda: dn.convert(nn.Sequential(nn.Conv2d(4, 64, 9), nn.BatchNorm2d(64), nn.ReLU())),
        lambda: dn.BatchNorm2d(4),
        lambda: dn.GroupNorm(2, 4),
        lambda: dn.LocalResponseNorm(3),
    ],
)
def test_freeing_the_model_returns_its_memory(build, remake, grown):
    model = remake(build())
    for _ in range(2):
        train(model, images(64).requires_grad_())
    assert grown() >= 4 * MIB
    del model
    assert grown() == 0


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("build", [network, lambda: nn.Linear(64, 256, bias=False)])
def test_freeing_a_stock_model_that_ran_in_a_block_returns_its_memory(build, autocast, grown):
    model = build()
    for _ in range(2):
        with torch.autocast("cpu", enabled=autocast):
            recompute(model, images(64))
    first = next(model.parameters())
    torch.utils.swap_tensors(first, other := nn.Parameter(first.detach()))
    assert grown() >= 4 * MIB
    del model, first, other
    assert grown() == 0


def test_a_converted_model_keeps_its_memory_when_its_parameters_get_new_data(grown):
    model = converted()
    for _ in range(3):
        recompute(model, images(64))
        for parameter in model.parameters():
            parameter.data = parameter.data - 0.01 * parameter.grad
    assert grown() >= 4 * MIB


@pytest.mark.parametrize("share", [0.5, 3])
@pytest.mark.parametrize("pieces", [1, 20])
def test_other_work_uses_the_idle_memory_before_the_process_grows(share, pieces, grown):
    model = converted()
    for _ in range(2):
        train(model, images(128))
    idle, resident = grown(), status("VmRSS")
    work = [torch.ones(int(share * idle / pieces), dtype=torch.uint8) for _ in range(pieces)]
    assert status("VmRSS") - resident <= max(0, share - 1) * idle + 8 * MIB
    del work
    assert 64 * MIB < grown() <= idle


def test_memory_goes_back_when_the_program_moves_on_to_other_work(grown):
    model = converted()
    for _ in range(2):
        train(model, images(64))
    mapped = grown()
    for _ in range(40):
        torch.empty(pool.mapped_bytes(), dtype=torch.uint8)
    assert mapped > 32 * MIB and grown() == 0


def test_blocks_that_do_not_fit_each_others_gaps_need_no_more_than_their_sum(grown):
    with pool.scope():
        tensor = torch.empty(8 * MIB, dtype=torch.uint8)
        for size in range(12, 64, 4):
            tensor = torch.empty(size * MIB, dtype=torch.uint8)
            assert grown() <= 2 * tensor.nbytes


@pytest.mark.parametrize("part", [converted, lambda: dn.BatchNorm2d(4)], ids=["blocks", "layers"])
def test_a_step_of_many_calls_keeps_its_memory(part, grown):
    parts, sizes = [part() for _ in range(200)], set()
    for step in range(4):
        for index, each in enumerate(parts):
            infer(each, images(2 if index else 128))
            if step:
                sizes.add(grown())
    assert min(sizes) >= 8 * MIB


@pytest.mark.parametrize("step", [train, recompute])
def test_a_steady_loop_with_its_optimizer_neither_grows_nor_faults(step, grown):
    model = dn.convert(nn.Sequential(*network(), nn.Flatten(), nn.Linear(8 * 64 * 64, 64)))
    optimizer = torch.optim.Adam(model.parameters())

    def loop(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            step(model, images(64))
            optimizer.step()

    loop(4)
    mapped, before = grown(), faults()
    loop(2)
    assert grown() == mapped and faults() - before < 100


@pytest.mark.parametrize("keep", [False, True], ids=["dropped", "kept"])
def test_changing_shapes_stay_bounded_over_thousands_of_steps(keep, grown):
    """Only the sizes matter here, so no tensor is written."""
    rng, model, kept, kept_bytes, most_live = random.Random(0), nn.Identity(), [], 0, 0
    for _ in range(3000):
        unit = rng.randrange(MIB // 16, MIB)
        with pool.scope(model):
            live = [torch.empty(n * unit, dtype=torch.uint8) for n in (8, 8, 2, 4, 4, 1, 2, 2)]
            output = torch.empty(MIB // 16 + unit // 8, dtype=torch.uint8)
            most_live = max(most_live, sum(tensor.nbytes for tensor in live))
            while live:
                torch.empty_like(live.pop())
        if keep:
            kept.append(output)
            kept_bytes += output.nbytes
        assert grown() <= 1.1 * kept_bytes + 2 * most_live + 4 * MIB


def test_a_model_with_changing_shapes_whose_outputs_are_kept(grown):
    rng, model = random.Random(0), converted()
    for _ in range(2):
        train(model, images(12))
    largest_step = grown()
    kept = [train(model, images(rng.randint(1, 12))) for _ in range(150)]
    assert grown() <= 1.1 * sum(output.nbytes for output in kept) + 2 * largest_step
