"""Loads the compiled operators, and hands them the kernels for this machine."""

import ctypes
import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from . import operator_cache, torch_private

_FOLDER = Path(__file__).parents[1] / "_lib"
_CPU_ISAS = ("default", "avx2", "avx512")
REBUILD_COMMAND = (
    f"{sys.executable} -m pip install --force-reinstall --no-deps --no-cache-dir "
    "<the torch_dnnl_norm checkout, sdist or git URL>"
)
_NOT_BUILT_FOR_CUDA = "was built without CUDA kernels"


class Info(NamedTuple):
    """Which kernels are in use."""

    cpu_isa: str
    cuda: bool
    torch_version: str


def find(name: str) -> Path | None:
    return next(_FOLDER.glob(f"{name}.*so"), None)


def _load_operators() -> ctypes.CDLL:
    if not (_FOLDER / "csrc").exists():
        raise ImportError(
            f"torch_dnnl_norm in {_FOLDER.parent} is not compiled. If that is a checkout, run "
            f"`make build` there or import from another folder. To install:\n    {REBUILD_COMMAND}"
        )
    if torch.__version__ < "2.11.dev0":
        raise ImportError(f"torch_dnnl_norm needs torch 2.11 or later, found {torch.__version__}")
    path = operator_cache.obtain(_FOLDER)
    torch.ops.load_library(str(path))
    return ctypes.CDLL(str(path))


def use_kernels(path: Path | None, *, cuda: bool = False) -> None:
    """Serves a device's tensors from the kernel library at `path`."""
    if path is None:
        raise ImportError(
            "torch_dnnl_norm lacks the kernels for this CPU. In a checkout, run `make build`. "
            f"Otherwise, install it again:\n    {REBUILD_COMMAND}"
        )
    backend = ctypes.CDLL(str(path)).dnnl_norm_backend
    backend.restype = ctypes.c_void_p
    _operators.dnnl_norm_set_backend(int(cuda), ctypes.c_void_p(backend()))


def usable_cpu_isas() -> list[str]:
    """The instruction sets that were built and that torch allows here, the best one last."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    count = _CPU_ISAS.index(capability) + 1 if capability in _CPU_ISAS else 1
    return [isa for isa in _CPU_ISAS[:count] if find(f"cpu_{isa}")]


def _use_cuda_kernels() -> str | None:
    """Returns what stands in the way, if anything."""
    path = find("cuda")
    if path is None:
        return _NOT_BUILT_FOR_CUDA
    # They run on the CUDA runtime that torch has loaded.
    major = path.name.split(".")[1]
    if (torch.version.cuda or "").split(".")[0] != major:
        return f"has kernels for CUDA {major}, which torch {torch.__version__} was not built for"
    try:
        use_kernels(path, cuda=True)
    except OSError as error:
        return f"cannot load its CUDA kernels ({error})"
    return None


@functools.cache
def load_extension(name: str) -> ModuleType | None:
    """A module in csrc/python. A build without Python's headers has none."""
    if not hasattr(_operators, f"PyInit_{name}"):
        return None
    spec = importlib.util.spec_from_file_location(f"{__package__}._native.{name}", _operators._name)
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def load_short_cut(name: str, *first: Any) -> Callable[..., Any]:
    """A function of the module `eager`. Where that is missing, it declines every call."""
    if (module := load_extension("eager")) is None:
        return lambda *arguments: None
    return functools.partial(getattr(module, name), *first)


def info() -> Info:
    """Names the CPU instruction set in use, and says whether there are CUDA kernels that fit."""
    return Info(_CPU_ISA, HAS_CUDA, str(torch.__version__))


_operators = _load_operators()
OPERATORS_CHECKSUM = operator_cache.checksum(Path(_operators._name))
OPERATORS_PATH = _operators._name
_CPU_ISA = (usable_cpu_isas() or ["default"])[-1]
use_kernels(find(f"cpu_{_CPU_ISA}"))
_cuda_obstacle = _use_cuda_kernels()
HAS_CUDA = _cuda_obstacle is None
WHY_NO_CUDA = _cuda_obstacle or _NOT_BUILT_FOR_CUDA

ops = torch.ops.dnnl_norm
# Whether the kernels serve each device that has been used, by its index. devices.py fills it in.
CPU_INDEX = -1
VERDICTS = {CPU_INDEX: True}
# Takes a module and names. Gives those attributes, ten times as quickly as `__getattr__`.
# None if reading them might run any of the program's code.
plain_members = load_short_cut("members", torch.nn.Module.__getattr__, torch_private.TABLES)
