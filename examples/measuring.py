"""How the training examples measure the memory of their process, on Linux."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


def _status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def watch_memory() -> Callable[[], float]:
    """Returns a function that says how far the process has grown from now at its peak, in MiB."""
    before = _status_mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    return lambda: _status_mib("VmHWM") - before


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """In this one, it would find memory that an earlier run had left."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
