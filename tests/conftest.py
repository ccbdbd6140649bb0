import gc
import os
import re
import zlib

import pytest
import torch

import torch_dnnl_norm as dn
from torch_dnnl_norm._core import library as _library

from support import emulation
from support.gpu import prepare_gpu

CUDA = ["cuda"] if dn.info().cuda and torch.cuda.is_available() else []
BACKENDS = [*_library.usable_cpu_isas(), "cuda_emulated", *CUDA]
# How a skip's reason tells of a missing package or program. The first is importorskip's.
NOT_INSTALLED = re.compile("could not import|install|nvcc")
# The tests' tensors are small, and must take the same path under recompute as large ones.
os.environ.setdefault("DNNL_NORM_SMALLEST_REBUILT", "0")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        default=os.environ.get("DNNL_NORM_BACKEND") or ",".join(BACKENDS),
        help=f"the kernels to test, with commas between: any of {', '.join(BACKENDS)}. "
        "Default: $DNNL_NORM_BACKEND, or else all.",
    )
    parser.addoption(
        "--shard", default="0/1", metavar="I/N", help="run every Nth test, starting with number I"
    )


def chosen_backends(config):
    return config.getoption("backend").split(",")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a real GPU")
    config.addinivalue_line("markers", "on_device: would be marked gpu, were its backend cuda")
    config.addinivalue_line("markers", "emulator: builds and runs the CUDA emulator")
    if missing := set(chosen_backends(config)) - set(BACKENDS):
        raise pytest.UsageError(f"no backend {sorted(missing)} here, only {BACKENDS}")
    if "cuda" in chosen_backends(config):
        prepare_gpu()


def pytest_generate_tests(metafunc):
    backends = chosen_backends(metafunc.config)
    devices = sorted({"cuda" if name == "cuda" else "cpu" for name in backends})
    # A test may use either name for a parameter of its own.
    own = " ".join(str(mark.args[0]) for mark in metafunc.definition.iter_markers("parametrize"))
    for fixture, values in (("backend", backends), ("device", devices)):
        if fixture in metafunc.fixturenames and fixture not in re.findall(r"\w+", own):
            marks = {"cuda": pytest.mark.gpu}
            marked = [pytest.param(v, marks=marks.get(v, pytest.mark.on_device)) for v in values]
            metafunc.parametrize(fixture, marked, indirect=True)


@pytest.hookimpl(trylast=True)  # After -k and -m have chosen.
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[index::count]


def pytest_runtest_setup(item):
    for marker, needed in (("gpu", "cuda"), ("emulator", "cuda_emulated")):
        if item.get_closest_marker(marker) and needed not in chosen_backends(item.config):
            pytest.skip(f"needs the {needed} backend")


def fail_if_not_installed(report):
    """CI installs everything, so there such a skip would hide a test for good."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if NOT_INSTALLED.search(reason):
            report.outcome, report.longrepr = "failed", f"CI must install this. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_not_installed((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_not_installed((yield))


@pytest.fixture(autouse=True, scope="module")
def imports_set_aside():
    """Many tests call gc.collect(), which would take a second to visit all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def backend(request):
    """Runs a test on each kernel library in turn, and gives the device to put tensors on."""
    if request.param == "cuda":
        yield "cuda"
    elif request.param == "cuda_emulated":
        if request.node.get_closest_marker("large"):
            pytest.skip("too large to emulate")
        # Each test has its own order of threads and size of GPU, the same on every run.
        number = zlib.crc32(request.node.name.encode())
        with emulation.emulate(seed=number, multiprocessors=(1, 3, 132)[number % 3]):
            yield "cpu"
    else:
        _library.use_kernels(_library.find(f"cpu_{request.param}"))
        yield "cpu"
        _library.use_kernels(_library.find(f"cpu_{dn.info().cpu_isa}"))


@pytest.fixture
def device(request):
    """Each real device, for tests of what lies above the kernels."""
    return request.param


@pytest.fixture
def threads():
    """Sets torch's thread count for the length of a test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
