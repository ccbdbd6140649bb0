import pytest
import torch

import torch_dnnl_norm as dn
from torch_dnnl_norm import _library

CUDA = ["cuda"] if dn.info().cuda and torch.cuda.is_available() else []
BACKENDS = [*_library.usable_cpu_isas(), *CUDA]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs a test on each kernel library in turn, and gives the device to put tensors on."""
    if request.param == "cuda":
        yield "cuda"
        return
    _library.use_kernels(_library.find(f"cpu_{request.param}"))
    yield "cpu"
    _library.use_kernels(_library.find(f"cpu_{dn.info().cpu_isa}"))


@pytest.fixture(params=["cpu", *CUDA])
def device(request):
    """Each real device, for tests of what lies above the kernels."""
    return request.param


@pytest.fixture
def threads():
    """Sets torch's thread count for the length of a test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
