"""Threads and processes: ours, the user's, and how work would divide over many cores."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import torch_dnnl_norm as dn

from support import ROOT
from support.oracle import assert_near


def step(seed):
    x = torch.randn(
        8, 24, 20, 20, generator=torch.Generator().manual_seed(seed), requires_grad=True
    )
    with torch.enable_grad():
        y = dn.LocalResponseNorm(5, 0.5)(dn.BatchNorm2d(24, activation="relu")(x))
        return torch.stack([y.detach(), *torch.autograd.grad(y.square().sum(), x)])


def test_several_python_threads():
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(step, range(48)))
    assert all(torch.equal(result, step(seed)) for seed, result in enumerate(results))


def infer(seed):
    with torch.no_grad():
        x = torch.randn(8, 24, 20, 20, generator=torch.Generator().manual_seed(seed))
        return dn.LocalResponseNorm(5, 0.5)(dn.BatchNorm2d(24, activation="relu")(x))


@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
def test_forked_dataloader_workers():
    expected = [infer(seed) for seed in range(6)]  # Starts the thread pool before the fork.
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    results = list(DataLoader(range(6), batch_size=None, collate_fn=infer, **options))
    assert len(results) == 6 and all(map(torch.equal, results, expected))


def test_ddp_with_two_forwards(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        ours, stock = (
            dn.BatchNorm1d(3, activation="relu"),
            nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()),
        )
        inputs = torch.randn(2, 9, 3)
        for model in (nn.parallel.DistributedDataParallel(ours), stock):
            (model(inputs[0]) * model(inputs[1])).sum().backward()
    finally:
        dist.destroy_process_group()
    assert_near(ours.weight.grad, stock[0].weight.grad)


WORKING_THREADS = """
import os, torch, torch_dnnl_norm as dn
def ticks():
    fields = {t: open(f"/proc/self/task/{t}/stat").read().split(")")[-1].split()
              for t in os.listdir("/proc/self/task")}
    return {t: int(f[11]) + int(f[12]) for t, f in fields.items()}
torch.set_num_threads(2)
x = torch.ones(1, 3, 1000, 1000)
for layer in dn.BatchNorm2d(3), dn.LocalResponseNorm(3):
    before, used = ticks(), [0]
    while sum(used) < 60:
        layer(x)
        used = [n - before.get(t, 0) for t, n in ticks().items()]
    print(sum(n > 5 for n in used))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_both_threads_work():
    passive = os.environ | {"OMP_WAIT_POLICY": "passive"}  # A waiting thread must not look busy.
    command = [sys.executable, "-c", WORKING_THREADS]
    assert subprocess.check_output(command, env=passive, cwd=ROOT).split() == [b"2", b"2"]


@pytest.mark.parametrize("two_passes", [1, 0], ids=["whole layer", "one phase"])
def test_work_divides_over_64_threads(tmp_path, two_passes):
    program, sources = (
        tmp_path / "loads",
        ["tests/operators/partition_loads.cpp", "csrc/cpu/lrn/tiling.cpp"],
    )
    subprocess.run(["c++", "-std=c++17", "-Icsrc", *sources, "-o", program], cwd=ROOT, check=True)
    shapes = [
        *[(1, 3, 1024**2), (32, 3, 224**2), (1, 1, 2**21), (1, 64, 224**2), (1, 65, 201**2)],
        *[(32, 2048, 49), (256, 96, 49), (256, 2048, 4), (2, 130, 112**2), (512, 4096, 1)],
    ]
    shapes += [(outer * inner, channels, 1) for outer, channels, inner in shapes]
    lines = "".join(
        f"{outer} {channels} {inner} 64 {two_passes}\n" for outer, channels, inner in shapes
    )
    report = subprocess.check_output([program], input=lines, text=True).splitlines()
    for shape, line in zip(shapes, report, strict=True):
        assert all(1 <= float(load) <= 1.3 for load in line.split()), f"{shape}: {line}"
