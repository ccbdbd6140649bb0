"""Which devices the kernels may serve. A GPU has to pass a check on its first use."""

import threading
import warnings
from collections.abc import Callable

import torch

from . import torch_private
from .library import CPU_INDEX, HAS_CUDA, REBUILD_COMMAND, VERDICTS, WHY_NO_CUDA

_NOT_BUILT = (
    f"torch_dnnl_norm {WHY_NO_CUDA}, so CUDA tensors run on stock PyTorch. "
    "To get them, put an nvcc that matches torch on the PATH and run:\n"
    f"    DNNL_NORM_CUDA=1 {REBUILD_COMMAND}"
)
_CPU = torch.device("cpu")
_deciding = threading.Lock()
_warned: set[str] = set()
_find_problem: Callable[[torch.device], str | None]


class CannotCheckNow(Exception):
    """The check could not start, which says nothing about the kernels."""


def check_with(find_problem: Callable[[torch.device], str | None]) -> None:
    """The package hands over the check, which calls operators and so cannot be imported here."""
    global _find_problem
    _find_problem = find_problem


@torch_private.constant_when_traced
def serves(device: torch.device) -> bool:
    """Whether the kernels run on `device`. The first no for each cause comes with a warning."""
    if device == _CPU:  # Quicker than asking for its type.
        index = CPU_INDEX
    elif device.type == "cuda":
        index = device.index
    else:
        return False
    verdict = VERDICTS.get(index)
    return _decide(device, index) if verdict is None else verdict


def _decide(device: torch.device, index: int) -> bool:
    on_gpu = device.type == "cuda"
    if on_gpu and HAS_CUDA and not torch.cuda.is_available():
        return True  # Only a fake tensor can be there, so nothing will run.
    if _is_capturing(device):
        return False  # For this call only: a capture forbids the check.
    with _deciding:
        if index in VERDICTS:
            return VERDICTS[index]
        try:
            problem = _NOT_BUILT if on_gpu and not HAS_CUDA else _find_problem(device)
        except CannotCheckNow:
            return False  # For this call only.
        VERDICTS[index] = problem is None
        if problem is not None and problem not in _warned:
            _warned.add(problem)
            warnings.warn(problem, stacklevel=2)
    return problem is None


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
