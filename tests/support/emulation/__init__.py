"""Compiles csrc/cuda for the host, against the shim in this folder, to serve CPU tensors."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch_dnnl_norm import _library

from support import ROOT

HERE = Path(__file__).resolve().parent
CACHE = ROOT / "build" / "emulation"
COMPILER = os.environ.get("CXX", "g++")
FLAGS = [
    *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-Wall", "-Wno-unknown-pragmas"),
]
SANITIZERS = [
    "-fsanitize=address,alignment,signed-integer-overflow,shift",
    "-fno-sanitize-recover=all",
]
LIBRARY_VARIABLE = "DNNL_NORM_EMULATOR"
_Observer = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.c_uint)


class Mutation(NamedTuple):
    """A deliberate bug: one occurrence of `old` in csrc/cuda/`file` becomes `new`."""

    file: str
    old: str
    new: str
    occurrence: int = 0

    def apply(self, text: str) -> str:
        start = [m.start() for m in re.finditer(re.escape(self.old), text)][self.occurrence]
        return text[:start] + self.new + text[start + len(self.old) :]


class Gpu(NamedTuple):
    """The emulated device. It is small, so that small tensors take several blocks and loops."""

    multiprocessors: int = 2
    threads_per_block: int = 1024
    outermost_blocks: int = 0  # If not 0, only this many blocks at each end of a grid run.


def _cached(name: str, key: list, make) -> Path:
    """The file that make(path) writes, kept under a hash of `key`. Safe across processes."""
    path = CACHE / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}-{name}"
    if not path.exists():
        unfinished = path.with_name(f"{os.getpid()}-{path.name}")
        make(unfinished)
        unfinished.replace(path)
    return path


def _run(*command: object, cwd: Path | None = None) -> str:
    done = subprocess.run([COMPILER, *map(str, command)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the emulator did not compile:\n{done.stderr}")
    return done.stdout


def _compile(tree: Path, source: Path, flags: list[str]) -> Path:
    command = [*FLAGS, *flags, "-I.", "-Iinclude", "-x", "c++", source.relative_to(tree)]
    # Keyed on the preprocessed text, so a mutation recompiles only the files that it reaches.
    key = [
        _run("--version"),
        flags,
        FLAGS,
        _run(*command, "-E", "-fno-working-directory", cwd=tree),
    ]
    return _cached(f"{source.stem}.o", key, lambda to: _run(*command, "-c", "-o", to, cwd=tree))


@functools.cache
def build(*, sanitize: bool = False, mutation: Mutation | None = None) -> Path:
    """Returns a library that exports dnnl_norm_backend, as the real one does."""
    CACHE.mkdir(parents=True, exist_ok=True)
    sanitizers = SANITIZERS if sanitize else []
    flags = ["-O1", "-g1", *sanitizers] if sanitize else ["-O2"]
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        for part in (ROOT / "csrc/common", ROOT / "csrc/cuda", HERE / "include"):
            shutil.copytree(part, tree / part.name)
        (tree / "cuda/stream.cpp").unlink()  # It needs torch. The runtime stands in for it.
        runtime = Path(shutil.copy(HERE / "runtime.cpp", tree))
        if mutation:
            target = tree / "cuda" / mutation.file
            target.write_text(mutation.apply(target.read_text()))
        sources = sorted([*tree.glob("cuda/**/*.cu"), *tree.glob("cuda/**/*.cpp")])
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
            objects = list(pool.map(lambda source: _compile(tree, source, flags), sources))
        objects.append(_compile(tree, runtime, ["-O2"]))
    return _cached(
        "kernels.so", objects, lambda to: _run("-shared", *sanitizers, *objects, "-o", to)
    )


def sanitizer_environment(library: Path) -> dict[str, str]:
    """For a Python process whose emulator is to be `library`, a sanitized build."""
    libraries = [
        _run(f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
    ]
    # Python leaks by design, and the sanitizer's fake stacks cannot follow fibers.
    options = "detect_leaks=0:detect_stack_use_after_return=0:redzone=64"
    settings = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options}
    return {**os.environ, **settings, LIBRARY_VARIABLE: str(library)}


@contextmanager
def emulate(library: Path | None = None, *, seed: int = 0, **gpu: int) -> Iterator[list]:
    """Serves CPU tensors from the CUDA kernels, and lists each launch's (blocks, threads).

    `seed` decides the order of blocks and threads, and the other keywords are Gpu's.
    """
    library = library or Path(os.environ.get(LIBRARY_VARIABLE) or build())
    launches = []
    observer = _Observer(lambda *grid: launches.append(grid))
    ctypes.CDLL(str(library)).dnnl_norm_emulate(*Gpu(**gpu), ctypes.c_uint(seed), observer)
    _library.use_kernels(library)
    try:
        yield launches
    finally:
        _library.use_kernels(_library.find(f"cpu_{_library.info().cpu_isa}"))
