"""What the emulator shows of the CUDA kernels beyond their values, and that it catches bugs."""

import re
import subprocess
import sys

import pytest
import torch

from torch_dnnl_norm.functional import batch_norm, group_norm, local_response_norm

from support import ROOT, emulation
from support.emulation import Mutation, emulate
from support.group_checks import check_group_norm
from support.kernel_calls import (
    EDGE_SHAPES,
    GROUP_SHAPES,
    backward_into,
    forward_into,
    launch_every_kernel,
)
from support.layer_checks import batch_variance, check_batch_norm, check_lrn
from support.masking import check_masked
from support.oracle import LAYOUTS, assert_near, exact

KERNELS = ROOT / "csrc/cuda"
APPLY = "norm/apply.cu"
BARRIERS = [
    Mutation(str(path.relative_to(KERNELS)), "__syncthreads();", "", occurrence)
    for path in sorted(KERNELS.rglob("*.*"))
    for occurrence in range(path.read_text().count("__syncthreads();"))
]
RESNET_50 = [(64, 112), (256, 56), (64, 56), (512, 28), (128, 28), (1024, 14), (256, 14)]
RESNET_50 += [(2048, 7), (512, 7)]

pytestmark = pytest.mark.emulator


def run_sanitized(*arguments, mutation=None):
    """Runs pytest on the emulated backend, built with AddressSanitizer."""
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", "--backend=cuda_emulated", *arguments],
        env=emulation.sanitizer_environment(emulation.build(sanitize=True, mutation=mutation)),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


# A process takes long to start under the sanitizer, so there is one for each of two workers.
@pytest.mark.parametrize(
    "names",
    [("cuda/test_cuda_kernels.py", "primitives/test_primitives.py"), ("batch_norm", "lrn")],
    ids=lambda names: names[0],
)
def test_clean_under_address_sanitizer(names):
    done = run_sanitized(*(f"tests/{name}" for name in names), "-k", "cuda_emulated")
    assert done.returncode == 0, done.stdout[-8000:]


@pytest.mark.parametrize(
    "mutation,test,report",
    [
        (Mutation("lrn/registers.cu", "i < ahead) raw", "i <= ahead) raw"), "lrn", "heap-buffer"),
        (Mutation("lrn/tiles.cu", "at + ahead < tiling.cells", "true"), "lrn", "use-after-poison"),
    ],
    ids=["global", "shared"],
)
def test_catches_a_wrong_bound(mutation, test, report):
    done = run_sanitized(f"tests/cuda/test_cuda_kernels.py::test_{test}", mutation=mutation)
    assert f"AddressSanitizer: {report}" in done.stdout, done.stdout[-8000:]
    assert done.returncode != 0


def check_kernels_that_share_memory():
    for name in ("three channels", "long odd planes"):
        check_batch_norm("cpu", EDGE_SHAPES[name], activation="relu")
    check_masked("cpu", (3, 2, 500))
    for _ in range(3):  # In some orders of the warps, the one that reads comes last in any case.
        check_group_norm("cpu", *GROUP_SHAPES["small planes, a team of several warps"])
    check_lrn("cpu", (1, 2, 40, 41), torch.float32, LAYOUTS["planar"], 3, 0.7, 0.75, 2.0, True)
    for _ in range(4):  # In some orders of the warps, the counter is written last in any case.
        rows, running = torch.full((1, 601), 2.0, dtype=torch.float64), torch.zeros(2, 300)
        torch.ops.dnnl_norm._norm_merge(rows, *running, 0.0, torch.tensor(0), True)
        assert_near(running[0], torch.full((300,), 2.0))


@pytest.mark.parametrize("mutation", BARRIERS, ids=lambda m: f"{m.file}-{m.occurrence}")
def test_catches_a_removed_barrier(mutation):
    with emulate():
        check_kernels_that_share_memory()
    with emulate(emulation.build(mutation=mutation)), pytest.raises(AssertionError, match="is off"):
        check_kernels_that_share_memory()


@pytest.mark.parametrize(
    "mutation,error",
    [
        (Mutation(APPLY, "aligned, launch", "aligned || true, launch"), "misaligned address"),
        (Mutation(APPLY, "if (args.workspace) ", "if (batch.spots[i].size) "), "diverged"),
    ],
    ids=["alignment", "divergence"],
)
def test_catches_what_a_gpu_would_not_run(mutation, error):
    x = torch.randn(65)[1:].view(8, 8)
    with emulate(emulation.build(mutation=mutation)), pytest.raises(RuntimeError, match=error):
        forward_into(x, x)


def test_same_bits_in_any_order_of_threads():
    def results(seed, x):
        with emulate(seed=seed):
            y = batch_norm(x, None, None, training=True, activation="relu")
            z = local_response_norm(y.view(len(y), 3, -1), 7)
            return y, z, *torch.autograd.grad(z, x, z)

    for shape in [(9001, 3), (5, 3, 3001)]:
        x = torch.randn(shape, requires_grad=True)
        assert all(map(torch.equal, results(1, x), results(2, x)))


@pytest.mark.parametrize("shape", [(64, 1, 4096), (2**17, 2)], ids=str)
def test_a_blocks_sum_of_squares_may_exceed_the_range_of_float(shape):
    x = torch.randn(shape) * 1e17
    with emulate(multiprocessors=1, resident_threads=256):
        assert_near(batch_variance(x)[1], exact(x).var([0, *range(2, x.dim())]))


def test_failed_launch_raises_and_leaves_the_kernels_usable():
    with emulate(threads_per_block=128):
        with pytest.raises(RuntimeError, match="could not run the norm's statistics: invalid"):
            batch_norm(torch.randn(4, 4), None, None, training=True)
        with pytest.raises(RuntimeError, match="could not run the LRN: invalid configuration"):
            local_response_norm(torch.randn(4, 4, 4), 3)
        check_batch_norm("cpu", (2, 3, 64))


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_resnet_layers_fill_an_h100_in_few_launches(dtype, order):
    for channels, side in RESNET_50:
        # Never touched, but for the two blocks that run.
        x, y = (
            torch.empty(128, channels, side, side, dtype=dtype, memory_format=order) for _ in "xy"
        )
        with emulate(multiprocessors=132, outermost_blocks=1) as launches:
            stats, workspace = forward_into(y, x)
            forward = launches.copy()
            backward_into(y, y, x, stats, workspace)
        for phases in (forward, launches[len(forward) :]):
            assert len(phases) <= 3
            for blocks, threads, _ in (phases[0], phases[-1]):
                # Two blocks of 256 on each multiprocessor have 32 KB in flight there.
                assert blocks * threads >= 0.95 * 132 * 512, (channels, side)


@pytest.mark.parametrize("blocks_each", [1, 2, 5])
def test_grids_are_one_wave_of_the_blocks_that_fit(blocks_each):
    x, y = torch.empty(2, 2**18, 64)
    gpu = {"multiprocessors": 132, "resident_threads": 256 * blocks_each, "outermost_blocks": 1}
    with emulate(**gpu) as launches:
        backward_into(y, y, x, *forward_into(y, x))
    for blocks, *_ in (launches[index] for index in (0, 2, 3, 5)):  # The others are merges.
        assert 0.85 * 132 * blocks_each < blocks <= 132 * blocks_each


@pytest.mark.parametrize("shape", [(256, 512), (32, 512, 2, 2), (32, 512, 7, 7)], ids=str)
def test_small_planes_take_few_launches_and_no_more_threads_than_elements(shape):
    x, weight = torch.empty(shape, requires_grad=True), torch.ones(512, requires_grad=True)
    with emulate(multiprocessors=132, outermost_blocks=1) as launches:
        y = group_norm(x, 32, weight, activation="relu")
        assert len(launches) == 2
        y.backward(y)
    assert len(launches) <= 6
    assert all(launch.blocks * launch.threads <= x.numel() for launch in launches)


def test_the_step_of_the_gpu_tests_launches_every_kernel():
    """The sanitizers and the tests of streams and graphs rely on that."""
    sources = "".join(path.read_text() for path in KERNELS.rglob("*.*"))
    every_kernel = set(re.findall(r"__global__[^;{]*?(\w+_kernel)\(", sources))
    with emulate() as launches:
        launch_every_kernel(torch.randn(2, 24, 9, 9))
    names = emulation.kernel_names(emulation.build())
    assert {names[launch.kernel] for launch in launches} == every_kernel
    assert len(every_kernel) == sources.count("__global__")


def test_inference_is_one_launch():
    with emulate() as launches:
        batch_norm(torch.randn(1, 3, 9, 9), torch.zeros(3), torch.ones(3), activation="relu")
    assert len(launches) == 1
