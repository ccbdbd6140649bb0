"""Finds the operator layer for this torch: the one shipped, or one compiled once for this user."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

from . import operator_build

_LOG_CHARACTERS = 4000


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
    cached = cache_folder() / name
    try:
        if not cached.exists():
            cached.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{cached}.lock"):  # The system frees it if its holder dies.
                if not cached.exists():
                    _compile(csrc, cached)
    except OSError as error:
        raise ImportError(
            f"torch_dnnl_norm cannot keep its operators for torch {torch.__version__} in "
            f"{cached.parent}: {error}. Set TORCH_EXTENSIONS_DIR to a folder that you can write."
        ) from error
    return cached


def _compile(csrc: Path, cached: Path) -> None:
    compiler = operator_build.compiler()
    if shutil.which(shlex.split(compiler)[0]) is None:
        raise ImportError(
            f"torch_dnnl_norm has to compile its operators once for torch {torch.__version__}, "
            f"but the C++ compiler {compiler!r} was not found. Install g++ or clang++, or name one "
            f"in CXX, then run:\n    {sys.executable} -m torch_dnnl_norm"
        )
    print(
        f"torch_dnnl_norm: compiling its operators for torch {torch.__version__}, once, "
        f"into {cached.parent} (about a minute)",
        file=sys.stderr,
        flush=True,
    )
    # Each try has a new folder, since the compilers of one that was killed may still be writing.
    prefix = f"{cached.name}.unfinished-"
    for abandoned in cached.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory("", prefix, cached.parent, ignore_cleanup_errors=True) as work:
        _run_builder(csrc, work)
        with open(Path(work, cached.name), "rb") as library:
            os.fsync(library.fileno())
        os.replace(library.name, cached)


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
