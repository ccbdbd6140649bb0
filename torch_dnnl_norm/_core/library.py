"""Loads the compiled operators, and hands them the kernels for this machine."""

import ctypes
import functools
import importlib
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

_FOLDER = Path(__file__).parents[1] / "_lib"
_CPU_ISAS = ("default", "avx2", "avx512")
REBUILD_COMMAND = (
    f"{sys.executable} -m pip install --force-reinstall --no-deps --no-cache-dir "
    "<the torch_dnnl_norm checkout, sdist or git URL>"
)


class Info(NamedTuple):
    """Which kernels are in use."""

    cpu_isa: str
    cuda: bool
    torch_version: str


def find(name: str) -> Path | None:
    return next(_FOLDER.glob(f"{name}.*so"), None)


def _load_operators() -> ctypes.CDLL:
    path, stamp = find("ops"), _FOLDER / "torch_version.txt"
    if path is None or not stamp.exists():
        raise ImportError(
            f"torch_dnnl_norm in {_FOLDER.parent} is not compiled. If that is a checkout, run "
            f"`make build` there or import from another folder. To install:\n    {REBUILD_COMMAND}"
        )
    if (built_for := stamp.read_text()) != str(torch.__version__):
        raise ImportError(
            f"torch_dnnl_norm was built for torch {built_for}, but torch {torch.__version__} is "
            f"installed. Rebuild it:\n    {REBUILD_COMMAND}"
        )
    torch.ops.load_library(str(path))
    # Compile caches look a graph up by our public operators, but store calls of the private ones.
    torch.compiler.config.cache_key_tag += f"+dnnl_norm.{zlib.crc32(path.read_bytes()):08x}"
    return ctypes.CDLL(str(path))


def use_kernels(path: Path | None, *, cuda: bool = False) -> None:
    """Serves a device's tensors from the kernel library at `path`."""
    if path is None:
        raise ImportError(f"torch_dnnl_norm lacks its kernels. Rebuild it:\n    {REBUILD_COMMAND}")
    backend = ctypes.CDLL(str(path)).dnnl_norm_backend
    backend.restype = ctypes.c_void_p
    _operators.dnnl_norm_set_backend(int(cuda), ctypes.c_void_p(backend()))


def usable_cpu_isas() -> list[str]:
    """The instruction sets that were built and that torch allows here, the best one last."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    allowed = _CPU_ISAS[: _CPU_ISAS.index(capability) + 1] if capability in _CPU_ISAS else ()
    return ["default", *(isa for isa in allowed[1:] if find(f"cpu_{isa}"))]


def _load_short_cut() -> Callable[..., torch.Tensor | None]:
    """The function in csrc/python. A build without Python's headers lacks it, and declines all."""
    try:
        return importlib.import_module(".._lib.eager", __package__).batch_norm
    except ModuleNotFoundError:
        return lambda *arguments: None


def info() -> Info:
    """Names the CPU instruction set in use, and says whether CUDA kernels were built in."""
    return Info(_CPU_ISA, HAS_CUDA, str(torch.__version__))


_operators = _load_operators()
_CPU_ISA = usable_cpu_isas()[-1]
use_kernels(find(f"cpu_{_CPU_ISA}"))
HAS_CUDA = find("cuda") is not None
if HAS_CUDA:
    use_kernels(find("cuda"), cuda=True)

ops = torch.ops.dnnl_norm
# Whether the kernels serve each device that has been used, by its index. devices.py fills it in.
CPU_INDEX = -1
VERDICTS = {CPU_INDEX: True}
short_cut = functools.partial(_load_short_cut(), VERDICTS)
