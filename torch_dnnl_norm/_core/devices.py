"""Which devices the kernels may serve. A GPU has to pass a check on its first use."""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from . import self_check, torch_private
from .library import CPU_INDEX, HAS_CUDA, REBUILD_COMMAND, VERDICTS, WHY_NO_CUDA

SWITCH = "DNNL_NORM_SELF_CHECK"
_NOT_BUILT = (
    f"torch_dnnl_norm {WHY_NO_CUDA}, so CUDA tensors run on stock PyTorch. "
    "To get them, put an nvcc that matches torch on the PATH and run:\n"
    f"    DNNL_NORM_CUDA=1 {REBUILD_COMMAND}"
)
_CPU = torch.device("cpu")
_deciding = threading.Lock()
_warned: set[str] = set()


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
        problem = _NOT_BUILT if on_gpu and not HAS_CUDA else _find_problem(device)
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


def _find_problem(device: torch.device) -> str | None:
    """The warning that `device` deserves, if any."""
    check = self_check.try_launch if os.getenv(SWITCH) == "0" else self_check.compare_with_stock
    try:
        # A new thread is free of the caller's autocast, hooks, dispatch modes and tracers.
        with _waiting_allowed(), ThreadPoolExecutor(1) as thread:
            thread.submit(check, device).result()
    except torch.OutOfMemoryError:
        raise  # That says nothing about the kernels.
    except self_check.Mismatch as error:
        cause = f"{error}. Please report this. {SWITCH}=0 uses the kernels regardless"
    except RuntimeError as error:
        cause = str(error).removeprefix("torch_dnnl_norm: ")
    else:
        return None
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"torch_dnnl_norm's kernels fail on the {name}, so it runs stock PyTorch: {cause}"


@contextlib.contextmanager
def _waiting_allowed() -> Iterator[None]:
    """The check waits for the GPU, once, which a user may have told torch to treat as an error."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
