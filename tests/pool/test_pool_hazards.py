"""The pool beside the rest of a program."""

import copy
import ctypes
import os
import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torch_dnnl_norm as dn
from torch_dnnl_norm._core import pool

from support.pooling import MIB, converted, images, large, network, status, train, usual_pool
from support.processes import in_new_process

pytestmark = [usual_pool, pytest.mark.filterwarnings("ignore:.*(fork|worker)")]


def c10(symbol, result, *arguments):
    library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so")
    return ctypes.CFUNCTYPE(result, *arguments)((symbol, library))


cpu_allocator = c10("_ZN3c1015GetCPUAllocatorEv", ctypes.c_void_p)
default_allocator = c10("_ZN3c1022GetDefaultCPUAllocatorEv", ctypes.c_void_p)


def pooled(values):
    with pool.scope():
        tensor = values.clone()
    assert pool.holds(tensor)
    return tensor


def allocations(work):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    return [e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]"]


def has_huge_page_advice(tensor):
    address, inside = tensor.data_ptr() + tensor.nbytes // 2, False
    with open("/proc/self/smaps") as lines:
        for first, *rest in map(str.split, lines):
            if "-" in first:
                begin, end = (int(part, 16) for part in first.split("-"))
                inside = begin <= address < end
            elif inside and first == "VmFlags:":
                return "hg" in rest


@in_new_process()
def test_nothing_is_installed_until_the_first_call():
    model, earlier = converted(), large()
    dn.empty_cache()
    train(network(), images())
    assert cpu_allocator() == default_allocator()
    output = train(model, images(64))
    assert cpu_allocator() != default_allocator()
    assert has_huge_page_advice(output) == os.path.exists("/sys/kernel/mm/transparent_hugepage")
    with pool.scope():
        assert not pool.holds(earlier.resize_(2 * MIB))


@in_new_process(DNNL_NORM_POOL="0")
def test_turned_off():
    with dn.recompute():
        output = train(converted(), images())
    dn.empty_cache()
    assert cpu_allocator() == default_allocator() and not pool.holds(output)


@in_new_process(DNNL_NORM_POOL="poison", DNNL_NORM_HUGE_PAGES="0")
def test_poisoned_and_without_huge_pages():
    with pool.scope():
        torch.zeros(10)
        assert torch.empty(10).isnan().all()
    output = dn.BatchNorm2d(4)(images(128))
    assert pool.holds(output) and not has_huge_page_advice(output)


@in_new_process()
def test_another_allocator_stays_in_charge():
    other = c10("_ZN3c1028GetDefaultMobileCPUAllocatorEv", ctypes.c_void_p)()
    c10("_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh", None, ctypes.c_void_p, ctypes.c_uint8)(
        other, 0
    )
    with dn.recompute():
        output = train(dn.BatchNorm2d(4), images())
    assert cpu_allocator() == other and not pool.holds(output)


@in_new_process()
def test_with_no_memory_left_the_error_is_torchs_and_training_goes_on():
    model, x, too_many = converted(), images(), images(2048)
    expected = train(model, x)
    for _ in range(2):
        train(model, images(512))
    idle = pool.mapped_bytes()
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 32 * MIB, hard))
    assert idle > 256 * MIB and torch.empty(idle // 2, dtype=torch.uint8).numel()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="DefaultCPUAllocator: can't allocate memory"):
            train(model, too_many)
        output = train(model, x)
        assert pool.holds(output) and torch.equal(output, expected)


def test_an_impossible_size_gets_torchs_error():
    for size in 1 << 43, 1 << 62:
        with pool.scope(), pytest.raises(RuntimeError, match="can't allocate memory"):
            torch.empty(size, dtype=torch.uint8)


@in_new_process()
def test_exit_with_live_tensors_an_open_scope_and_a_thread_that_frees_late():
    sys.kept = converted()(images())
    pool.scope().__enter__()
    late = [large() for _ in range(100)]
    threading.Thread(target=lambda: (threading.main_thread().join(), late.clear())).start()


def test_convolutions_take_scratch_and_blocks_outlive_the_scope():
    """oneDNN's tensors come from raw_allocate."""
    x, conv = images(16), nn.Conv2d(4, 32, 3)
    outside, expected = x.to_mkldnn(), conv(x)
    with pool.scope():
        dn.empty_cache()
        before = pool.mapped_bytes()
        inside = images(512).to_mkldnn(), conv(x)
        del outside
    dn.empty_cache()
    assert pool.mapped_bytes() - before >= 32 * MIB and torch.equal(inside[1], expected)
    del inside
    dn.empty_cache()
    assert pool.mapped_bytes() <= before


@pytest.mark.parametrize("side", [64, 5], ids=["the pool's block", "torch's block"])
def test_backward_still_writes_over_the_gradient(side):
    x, incoming = torch.rand(4, 4, side, side, requires_grad=True), torch.rand(4, 4, side, side)
    with pool.scope():
        output = -dn.BatchNorm2d(4)(x)
    sizes = allocations(lambda: output.backward(incoming))
    assert sizes.count(x.nbytes) == 1 and pool.holds(x.grad) == (side == 64)


def test_threads_train_at_once_and_free_each_others_tensors():
    model, inputs = converted(), [images(1 + index % 5) for index in range(24)]
    expected = [train(model, x).clone() for x in inputs]

    def step(x):
        dn.empty_cache()
        return train(copy.deepcopy(model), x)

    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(step, inputs), expected))


def test_a_child_inherits_live_tensors_but_no_lock_idle_memory_or_scope():
    kept, stop = pooled(torch.ones(MIB)), threading.Event()
    dn.empty_cache()
    needed = pool.mapped_bytes()

    def churn():
        # Through CDLL, this is in the pool's lock and out of the interpreter's nearly all the time.
        release = ctypes.CDLL(dn._core.library.OPERATORS_PATH).dnnl_norm_pool_release
        while not stop.is_set():
            with pool.scope():
                torch.empty(16 * MIB)[:: 1 << 19] = 0
            release()

    def child_is_sound():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        with pool.scope():
            served = pool.holds(large())
        return served and not pool.is_serving() and kept.numpy().all()

    def in_child(check):
        if (pid := os.fork()) == 0:
            try:
                os._exit(0 if check() else 1)
            finally:
                os._exit(2)
        return os.waitpid(pid, 0)[1] == 0

    with pool.scope():
        torch.empty(16 * MIB)
        assert pool.mapped_bytes() > needed and in_child(lambda: pool.mapped_bytes() <= needed)
        thread = threading.Thread(target=churn)
        thread.start()
        try:
            assert all(in_child(child_is_sound) for _ in range(10))
        finally:
            stop.set(), thread.join()


def test_dataloader_workers_run_a_model_and_share_its_outputs():
    model, inputs = converted().eval().requires_grad_(False), [images() for _ in range(6)]
    expected = [model(x) for x in inputs]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    results = list(DataLoader(inputs, batch_size=None, collate_fn=model, **options))
    torch.testing.assert_close(results, expected)


def test_shared_memory_resizing_and_lazy_clones():
    values = torch.rand(MIB)
    shared, resized, clone = pooled(values).share_memory_(), pooled(values), pooled(values)
    assert shared.is_shared() and not pool.holds(shared)
    with pool.scope():
        assert pool.holds(resized.resize_(2 * MIB))
    dn.empty_cache()
    assert not pool.holds(resized.resize_(3 * MIB))
    lazy = clone._lazy_clone()
    clone.zero_().untyped_storage().resize_(0)
    dn.empty_cache()
    assert all(torch.equal(tensor[:MIB], values) for tensor in (shared, resized, lazy))


def test_views_from_other_libraries_keep_their_block():
    values = torch.rand(MIB)
    array, capsule = pooled(values).numpy(), pooled(values).__dlpack__()
    dn.empty_cache()
    others = [pooled(torch.zeros(MIB)) for _ in range(4)]
    assert (array == values.numpy()).all() and torch.equal(torch.from_dlpack(capsule), values)
    assert not any(other.any() for other in others)


def test_the_profiler_sees_what_it_sees_of_torchs_allocator():
    def work():
        return torch.empty(MIB + 1).size(), torch.empty(5).size()

    with pool.scope():
        assert allocations(work) == [4 * MIB + 4, -4 * MIB - 4, 20, -20]
    assert allocations(work) == [4 * MIB + 4, -4 * MIB - 4, 20, -20]
