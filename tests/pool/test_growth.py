"""How much memory the pool keeps."""

import gc
import random

import pytest
import torch
from torch import nn

import torch_dnnl_norm as dn
from torch_dnnl_norm._core import pool

from support.pooling import MIB, converted, faults, images, status, train, usual_pool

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


@pytest.mark.parametrize("step", [train, infer, recompute])
@pytest.mark.parametrize("side", [64, 2], ids=["small steps", "steps that need no pool"])
def test_the_memory_of_one_large_batch_goes_back_by_itself(step, side, grown):
    model = converted()
    step(model, images(128))
    sizes = []
    for _ in range(60):
        step(model, images()[..., :side, :side])
        sizes.append(grown())
    assert sizes[10] > 32 * MIB and sizes[-1] <= 10 * MIB


def test_memory_goes_back_when_the_program_moves_on_to_other_work(grown):
    train(converted(), images(64))
    mapped = grown()
    for _ in range(40):
        torch.empty(2 * pool.mapped_bytes(), dtype=torch.uint8)
    assert mapped > 32 * MIB and grown() == 0


@pytest.mark.parametrize("part", [converted, lambda: dn.BatchNorm2d(4)], ids=["blocks", "layers"])
def test_a_step_of_many_calls_keeps_its_memory(part, grown):
    parts, sizes = [part() for _ in range(200)], set()
    for _ in range(3):
        for index, each in enumerate(parts):
            infer(each, images(2 if index else 128))
            sizes.add(grown())
    assert min(sizes) >= 8 * MIB


def test_steady_steps_neither_grow_nor_fault(grown):
    model, x = converted(), images(160)  # malloc would map and unmap tensors of this size.
    for _ in range(2):
        train(model, x)
    mapped, before = grown(), faults()
    for _ in range(3):
        train(model, x)
    assert grown() == mapped and faults() - before < 1000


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
    train(model, images(12))
    largest_step = grown()
    kept = [train(model, images(rng.randint(1, 12))) for _ in range(150)]
    assert grown() <= 1.1 * sum(output.nbytes for output in kept) + 2 * largest_step
