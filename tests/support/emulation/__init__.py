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

from filelock import FileLock

from torch_dnnl_norm._core import library as _library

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
RENAME_ENTRY = "-Ddnnl_norm_backend=dnnl_norm_cuda_backend"  # runtime.cpp wraps it.
LIBRARY_VARIABLE = "DNNL_NORM_EMULATOR"
_Observer = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p)


class Mutation(NamedTuple):
    """A deliberate bug: one occurrence of `old` in csrc/cuda/`file` becomes `new`."""

    file: str
    old: str
    new: str
    occurrence: int = 0

    def apply(self, text: str) -> str:
        start = [m.start() for m in re.finditer(re.escape(self.old), text)][self.occurrence]
        return text[:start] + self.new + text[start + len(self.old) :]


class Launch(NamedTuple):
    blocks: int
    threads: int
    kernel: int  # Its address. See kernel_names().


class Gpu(NamedTuple):
    """The emulated device. It is small, so that small tensors take several blocks and loops."""

    multiprocessors: int = 2
    threads_per_block: int = 1024
    outermost_blocks: int = 0  # If not 0, only this many blocks at each end of a grid run.
    resident_threads: int = 768  # Of any kernel, on one multiprocessor.
    has_code: bool = True  # If not, the kernels were built for other GPUs.


def _cached(name: str, key: list, make) -> Path:
    """The file that make(path) writes, kept under a hash of `key`. Safe across processes."""
    path = CACHE / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}-{name}"
    with FileLock(f"{path}.lock"):  # A second worker waits, and does not compile it again.
        if not path.exists():
            unfinished = path.with_name(f"unfinished-{path.name}")
            make(unfinished)
            unfinished.replace(path)
    return path


def _run(*command: object, cwd: Path | None = None) -> str:
    done = subprocess.run([COMPILER, *map(str, command)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the emulator did not compile:\n{done.stderr}")
    return done.stdout


@functools.cache
def _compiler_version() -> str:
    return _run("--version")


def _command(source: str, flags: list[str]) -> list[str]:
    return [*FLAGS, *flags, "-I.", "-Iinclude", "-x", "c++", source]


def _preprocess(tree: Path, source: str) -> str:
    return _run(*_command(source, ["-E", "-P"]), cwd=tree)


def _compile(tree: Path, source: str, text: str, flags: list[str]) -> Path:
    command = _command(source, flags)
    key = [_compiler_version(), command, text]
    name = f"{Path(source).stem}.o"
    return _cached(name, key, lambda to: _run(*command, "-c", "-o", to, cwd=tree))


@functools.cache
def build(*, sanitize: bool = False, mutation: Mutation | None = None) -> Path:
    """Returns a library that exports dnnl_norm_backend, as the real one does."""
    CACHE.mkdir(parents=True, exist_ok=True)
    sanitizers = SANITIZERS if sanitize else []
    flags = [RENAME_ENTRY, *(["-O1", "-g1", *sanitizers] if sanitize else ["-O2"])]
    jobs = int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        tree = Path(folder)
        for part in (ROOT / "csrc/common", ROOT / "csrc/cuda", HERE / "include"):
            shutil.copytree(part, tree / part.name)
        shutil.copy(HERE / "runtime.cpp", tree)
        paths = sorted([*tree.glob("cuda/**/*.cu"), *tree.glob("cuda/**/*.cpp")])
        sources = [str(path.relative_to(tree)) for path in paths]
        preprocess = functools.partial(_preprocess, tree)
        texts = originals = list(pool.map(preprocess, sources))
        if mutation:
            target = tree / "cuda" / mutation.file
            target.write_text(mutation.apply(target.read_text()))
            texts = list(pool.map(preprocess, sources))

        def compile_kernels(source: str, text: str, original: str) -> Path:
            # A mutation recompiles only the files that it reaches, and they run too briefly to
            # repay the optimizer.
            return _compile(tree, source, text, flags if text == original else [*flags, "-O0"])

        objects = list(pool.map(compile_kernels, sources, texts, originals))
        objects.append(_compile(tree, "runtime.cpp", preprocess("runtime.cpp"), ["-O2"]))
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


def kernel_names(library: Path) -> dict[int, str]:
    """The name of each kernel, without its template arguments, by its address in this process."""
    symbols = subprocess.check_output(["nm", "--demangle", "--defined-only", library], text=True)
    anchor = ctypes.cast(ctypes.CDLL(str(library)).dnnl_norm_emulate, ctypes.c_void_p).value
    base = anchor - int(re.search(r"(\w+) T dnnl_norm_emulate", symbols)[1], 16)
    kernels = re.findall(
        r"^(\w+) [tTW] (?:void )?[\w:]*?(?:\(.*?\)::)?(\w+_kernel)[<(]", symbols, re.M
    )
    return {base + int(offset, 16): name for offset, name in kernels}


@contextmanager
def emulate(library: Path | None = None, *, seed: int = 0, **gpu: int) -> Iterator[list]:
    """Serves CPU tensors from the CUDA kernels, and lists their launches.

    `seed` decides the order of blocks and threads, and the other keywords are Gpu's.
    """
    library = library or Path(os.environ.get(LIBRARY_VARIABLE) or build())
    launches = []
    observer = _Observer(lambda *launch: launches.append(Launch(*launch)))
    fields = (ctypes.c_int * len(Gpu._fields))(*Gpu(**gpu))
    ctypes.CDLL(str(library)).dnnl_norm_emulate(fields, ctypes.c_uint(seed), observer)
    _library.use_kernels(library)
    try:
        yield launches
    finally:
        _library.use_kernels(_library.find(f"cpu_{_library.info().cpu_isa}"))
