"""The check on a device's first use, with the CPU posing as a GPU through the emulator."""

import contextlib
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_dnnl_norm as dn
from torch_dnnl_norm import _self_check as self_check
from torch_dnnl_norm._core import devices, library
from torch_dnnl_norm.functional import batch_norm, local_response_norm

from support import ROOT, emulation
from support.emulation import Mutation, emulate
from support.oracle import assert_near, exact

WRONG_STATISTICS = Mutation("norm/stats.cu", "m2 / moments.count", "m2 / moments.count * 2")
BROKEN = {
    "statistics": WRONG_STATISTICS,
    "merge of blocks": Mutation("norm/reduce.cuh", "i < count;", "i + 1 < count;"),
    "backward": Mutation("norm/gradient_sums.cu", "plain += other", "plain -= other"),
    "masked statistics": Mutation("norm/stats.cu", "++s.count", "s.count += 2"),
    "masked backward": Mutation("norm/gradient_sums.cu", "count += other", "count -= other"),
    "lrn": Mutation("lrn/tiles.cu", "__syncthreads();", ""),
}
emulated = pytest.mark.emulator


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """No device has been used yet."""
    monkeypatch.delenv(self_check.SWITCH, raising=False)
    monkeypatch.setattr(devices, "_warned", set())
    before = library.VERDICTS.copy()
    library.VERDICTS.clear()
    yield
    library.VERDICTS.clear()
    library.VERDICTS.update(before)


@contextlib.contextmanager
def our_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if "torch_dnnl_norm" in str(w.message)]


def ours(x):
    return local_response_norm(batch_norm(x, None, None, training=True, activation="relu"), 3)


def check_values(function=ours, device="cpu"):
    x = torch.randn(6, 4, 9, device=device)
    stock = F.batch_norm(exact(x), None, None, training=True).relu()
    assert_near(function(x), F.local_response_norm(stock, 3))


@emulated
@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_sound_kernels_are_checked_once_and_leave_no_trace(multiprocessors):
    x = torch.randn(6, 4, 9)
    state = torch.get_rng_state()
    with emulate(multiprocessors=multiprocessors) as launches, our_warnings() as messages:
        ours(x)
        first = len(launches)
        ours(x)
    assert 0 < 10 * (len(launches) - first) < first
    assert not messages and torch.equal(torch.get_rng_state(), state)


@emulated
@pytest.mark.parametrize("mutation", BROKEN.values(), ids=BROKEN)
def test_broken_kernels_give_way_to_stock(mutation):
    broken = emulation.build(mutation=mutation)
    with emulate(broken, multiprocessors=132) as launches, our_warnings() as messages:
        check_values()
        launches.clear()
        check_values()
    assert not launches
    assert len(messages) == 1 and "differs from stock" in messages[0]


def converted(x):
    layers = nn.BatchNorm1d(4), nn.ReLU(), nn.LocalResponseNorm(3)
    return dn.convert(nn.Sequential(*layers))(x)


def in_threads(x):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(ours, [x] * 4))[-1]


@emulated
@pytest.mark.parametrize("function", [converted, in_threads])
def test_every_way_in_is_checked(function):
    with emulate(emulation.build(mutation=WRONG_STATISTICS)), our_warnings() as messages:
        check_values(function)
    assert len(messages) == 1


@emulated
@pytest.mark.parametrize("mutation", [None, WRONG_STATISTICS], ids=["sound", "broken"])
def test_first_use_under_compile(mutation):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(ours, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    with emulate(emulation.build(mutation=mutation)), our_warnings() as messages:
        check_values(compiled)
        check_values(compiled)
    assert len(graphs) == 1
    assert ("ops.dnnl_norm" in graphs[0], len(messages)) == ((False, 1) if mutation else (True, 0))


@emulated
def test_primitives_refuse_a_device_that_failed():
    x = torch.randn(6, 4)
    forward = dn.primitives.BatchNormForward(dn.PropKind.FORWARD_TRAINING, x)
    with (
        emulate(emulation.build(mutation=WRONG_STATISTICS)),
        pytest.warns(UserWarning, match="differs from stock"),
        pytest.raises(NotImplementedError, match="no working kernels"),
    ):
        forward.execute(x)


@emulated
def test_the_callers_modes_do_not_reach_the_check():
    x, saved = torch.randn(6, 4, 9), []
    with (
        emulate(),
        torch.inference_mode(),
        torch.autocast("cpu"),
        torch.device("meta"),
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
        FlopCounterMode(display=False),
    ):
        assert devices.serves(x.device)
    assert not saved


def test_the_check_makes_its_inputs_on_the_cpu_whatever_the_default_device():
    """No GPU is needed to make another device the default, but then only for this thread."""
    with torch.device("meta"):
        self_check.compare_with_stock(torch.device("cpu"))


AFTER_THE_MAIN_THREAD = """
import threading, torch

def first_use():
    threading.main_thread().join()
    import torch_dnnl_norm as dn
    dn._core.library.VERDICTS.clear()
    try:
        threading.Thread(target=int).start()
    except RuntimeError:  # The first releases of Python 3.12 start no thread by now.
        expected = {}
    else:
        expected = {-1: True}
    dn.BatchNorm1d(4)(torch.randn(6, 4)).sum().backward()
    print(dn._core.library.VERDICTS == expected)

threading.Thread(target=first_use).start()
"""


def test_first_use_in_a_thread_that_outlives_the_main_one():
    command = [sys.executable, "-c", AFTER_THE_MAIN_THREAD]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


def test_lack_of_a_thread_runs_stock_and_puts_the_check_off(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch, our_warnings() as messages:
        patch.setattr(threading.Thread, "start", refuse)
        check_values()
    assert not messages and not library.VERDICTS
    assert devices.serves(torch.device("cpu"))


@emulated
def test_switched_off_it_trusts_kernels_that_launch(monkeypatch):
    monkeypatch.setenv(self_check.SWITCH, "0")
    broken = emulation.build(mutation=WRONG_STATISTICS)
    with emulate(broken), pytest.raises(AssertionError, match="is off"):
        check_values()


@emulated
@pytest.mark.parametrize("switch", ["0", "1"])
def test_a_gpu_without_code_falls_back_with_one_warning(switch, monkeypatch):
    monkeypatch.setenv(self_check.SWITCH, switch)
    with emulate(has_code=False), our_warnings() as messages:
        check_values()
        check_values()
    assert len(messages) == 1
    assert "no kernel image" in messages[0] and "TORCH_CUDA_ARCH_LIST" in messages[0]


@emulated
def test_a_capture_runs_stock_and_puts_the_check_off(monkeypatch):
    with emulate() as launches:
        with monkeypatch.context() as patch:
            patch.setattr(devices, "_is_capturing", lambda device: True)
            check_values()
        assert not launches
        check_values()
    assert launches


def test_lack_of_memory_is_not_held_against_the_kernels(monkeypatch):
    def exhausted(device):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(self_check, "compare_with_stock", exhausted)
        check_values()
    assert devices.serves(torch.device("cpu"))


def test_a_build_without_kernels_warns_once_for_all_gpus(monkeypatch):
    monkeypatch.setattr(devices, "HAS_CUDA", False)
    monkeypatch.setattr(devices, "_is_capturing", lambda device: False)
    with our_warnings() as messages:
        assert not any(devices.serves(torch.device("cuda", index)) for index in (0, 1, 0))
    assert len(messages) == 1 and "without CUDA kernels" in messages[0]
    assert f"DNNL_NORM_CUDA=1 {library.REBUILD_COMMAND}" in messages[0]


@pytest.mark.gpu
def test_this_gpu_passes_and_its_random_state_is_kept():
    x = torch.randn(6, 4, 9, device="cuda")
    state = torch.cuda.get_rng_state()
    with our_warnings() as messages:
        ours(x)
    assert not messages and {x.device.index: True} == library.VERDICTS
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.gpu
def test_this_gpu_passes_when_it_holds_the_default_tensor_type():
    code = """if True:
        import torch, torch_dnnl_norm as dn
        torch.set_default_tensor_type(torch.cuda.FloatTensor)
        assert dn._core.devices.serves(torch.empty(1).device)
    """
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.gpu
def test_first_use_inside_a_real_capture():
    x, graph = torch.randn(6, 4, 9, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ours(x)
    assert not library.VERDICTS
    graph.replay()
    assert_near(y, ours(x), 1e-5)


ALLOCATOR = """
#include <cuda_runtime.h>
extern "C" {
int allocations;
void* take(size_t bytes, int, cudaStream_t) {
  void* data = nullptr;
  cudaMalloc(&data, bytes);
  return ++allocations, data;
}
void give(void* data, size_t, int, cudaStream_t) { cudaFree(data); }
}
"""
WITH_ALLOCATOR = """
import ctypes, sys, torch
allocator = torch.cuda.memory.CUDAPluggableAllocator(sys.argv[1], "take", "give")
torch.cuda.memory.change_current_allocator(allocator)
import torch_dnnl_norm as dn
x, count = torch.ones(9001, 8).cuda(), ctypes.c_int.in_dll(ctypes.CDLL(sys.argv[1]), "allocations")
for _ in range(2):
    before = count.value
    dn.functional.batch_norm(x, None, None, training=True)
assert count.value - before >= 3, "expected the output, the statistics and their partial sums"
"""


@pytest.mark.gpu
def test_scratch_comes_from_a_pluggable_allocator(tmp_path):
    (source := tmp_path / "allocator.cpp").write_text(ALLOCATOR)
    built = tmp_path / "allocator.so"
    subprocess.run(["nvcc", "-shared", "-Xcompiler=-fPIC", source, "-o", built], check=True)
    strict = "-Werror:torch_dnnl_norm"
    subprocess.run([sys.executable, strict, "-c", WITH_ALLOCATOR, built], cwd=ROOT, check=True)
