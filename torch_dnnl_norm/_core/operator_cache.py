"""Finds the operator layer for this torch: the one shipped, or one compiled once for this user.

Machines may share the cache and not see each other's locks. So the lock only saves work: each build
has a folder of its own, and a library appears in one step, with its checksum in its name.
"""

import contextlib
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock

from . import operator_build

_LOG_CHARACTERS = 4000
_LONGEST_WAIT_SECONDS = 600  # Without flock, a lock outlives a holder that died on another machine.


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    extensions = os.environ.get("TORCH_EXTENSIONS_DIR") or f"{caches}/torch_extensions"
    # Machines that share a home folder may have different C libraries.
    system = "".join(platform.libc_ver()) or sys.platform
    return Path(extensions, "torch_dnnl_norm", system).absolute()


def obtain(libraries: Path) -> Path:
    """The library that fits, given the package's folder of libraries. It writes nothing there."""
    csrc = libraries / "csrc"
    name = operator_build.file_name(csrc)
    if (libraries / name).exists():
        return libraries / name
    folder, stem = cache_folder(), name.removesuffix(".so")
    try:
        if (cached := _find_whole(folder, stem)) is not None:
            return cached
        folder.mkdir(parents=True, exist_ok=True)
        with _lock_if_possible(folder / f"{stem}.lock"):
            return _find_whole(folder, stem) or _build(csrc, folder, stem)
    except OSError as error:
        raise ImportError(
            f"torch_dnnl_norm cannot keep its operators for torch {torch.__version__} in "
            f"{folder}: {error}. Set TORCH_EXTENSIONS_DIR to a folder that you can write."
        ) from error


def checksum(library: Path) -> str:
    return f"{zlib.crc32(library.read_bytes()):08x}"


def _is_whole(library: Path) -> bool:
    """Loading one that is cut short or overwritten would crash the process."""
    try:
        return library.name.endswith(f".{checksum(library)}.so")
    except FileNotFoundError:  # Another process has found it damaged.
        return False


def _find_whole(folder: Path, stem: str) -> Path | None:
    return next(filter(_is_whole, sorted(folder.glob(f"{stem}.*.so"))), None)


@contextlib.contextmanager
def _lock_if_possible(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The file system refuses, or the wait is over.
            stack.enter_context(FileLock(path, timeout=_LONGEST_WAIT_SECONDS))
        yield


def _build(csrc: Path, folder: Path, stem: str) -> Path:
    _announce(folder)
    prefix = f"{stem}.unfinished-"
    try:
        with tempfile.TemporaryDirectory("", prefix, folder, ignore_cleanup_errors=True) as work:
            _run_builder(csrc, work)
            built = Path(work, f"{stem}.so")
            with built.open("rb") as library:
                os.fsync(library.fileno())
            # Replacing a library would pull it from under another machine that has loaded it.
            cached = _find_whole(folder, stem) or built.replace(
                folder / f"{stem}.{checksum(built)}.so"
            )
    except (ImportError, OSError):
        if (finished := _find_whole(folder, stem)) is None:
            raise
        return finished  # Another machine was first, and has cleared this build away.
    # Only now is nobody in need of these, even if their builders are still running.
    for unfinished in folder.glob(f"{prefix}*"):
        shutil.rmtree(unfinished, ignore_errors=True)
    for damaged in itertools.filterfalse(_is_whole, folder.glob(f"{stem}.*.so")):
        damaged.unlink(missing_ok=True)
    return cached


def _announce(folder: Path) -> None:
    """Says that a build begins, or raises if it cannot."""
    compiler = operator_build.compiler()
    if shutil.which(shlex.split(compiler)[0]) is None:
        raise ImportError(
            f"torch_dnnl_norm has to compile its operators once for torch {torch.__version__}, "
            f"but the C++ compiler {compiler!r} was not found. Install g++ or clang++, or name one "
            f"in CXX, then run:\n    {sys.executable} -m torch_dnnl_norm"
        )
    print(
        f"torch_dnnl_norm: compiling its operators for torch {torch.__version__}, once, "
        f"into {folder} (about a minute)",
        file=sys.stderr,
        flush=True,
    )


def _run_builder(csrc: Path, work: str) -> None:
    """In another process, which keeps setuptools and its settings out of the user's."""
    start = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", start, operator_build.__file__, csrc, work],
        cwd=work,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        # A compiler names the cause first, and Python last.
        lines = done.stdout.splitlines()
        causes = [line for line in lines if "error:" in line.lower()] or lines
        raise ImportError(
            f"torch_dnnl_norm failed to compile its operators for torch {torch.__version__} with "
            f"{operator_build.compiler()!r}. Name a newer compiler in CXX, or upgrade "
            "torch_dnnl_norm. The build said:\n" + "\n".join(causes)[:_LOG_CHARACTERS]
        )
