"""Builds the package's libraries side by side. Only the operator layer needs torch.

setup.py calls this. Run by itself, it builds in place, and leaves alone what it was not asked for.
"""

import argparse
import functools
import importlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
IN_PLACE = ROOT / "torch_dnnl_norm" / "_lib"
OBJECTS = Path("build", "objects")
OPERATOR_FOLDERS = ("common", "ops", "python")

COMMON_FLAGS = ["-std=c++17", "-DNDEBUG", "-Icsrc"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
# Contraction is off so that an element gets the same bits on every path through a kernel.
CPU_FLAGS = [
    *("-O2", "-Wall", "-fwrapv", "-ftree-vectorize"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
]
CUDA_FLAGS = ["-O3", "-fmad=false", "--expt-relaxed-constexpr"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mbmi2", "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
# Separate libraries, so that the linker cannot hand the baseline an AVX copy of a function.
CPU_LIBRARIES = {"cpu_default": [], "cpu_avx2": AVX2, "cpu_avx512": AVX512}
NAMES = ("ops", *CPU_LIBRARIES, "cpu_native", "cuda")


class Kernels(NamedTuple):
    """A kernel library. Its paths are relative to the root, so that ccache serves any checkout."""

    file_name: str
    sources: list[Path]
    compile: list[str]
    link: list[str]

    def output(self, source: Path | None = None) -> Path:
        return OBJECTS / self.file_name / (f"{source}.o" if source else self.file_name)


def setting(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name) or default)


def sources(*patterns: str) -> list[Path]:
    return sorted(path.relative_to(ROOT) for pattern in patterns for path in ROOT.glob(pattern))


@functools.cache
def installed_torch() -> ModuleType | None:
    return importlib.import_module("torch") if find_spec("torch") else None


def cxx() -> list[str]:
    command = setting("CXX", "c++")
    if not shutil.which(command[0]):
        sys.exit(f"The C++ compiler {command[0]!r} was not found. Install g++, or name one in CXX.")
    return command


def predefined_macros(*flags: str) -> list[str]:
    command = [*cxx(), *flags, "-dM", "-E", "-x", "c++", os.devnull]
    return subprocess.check_output(command, text=True).split()


def cpu_names() -> list[str]:
    return list(CPU_LIBRARIES) if "__x86_64__" in predefined_macros() else ["cpu_default"]


def native_cpu_name() -> str:
    """The library that this machine would choose."""
    names = cpu_names()
    macros = predefined_macros("-march=native") if len(names) > 1 else []
    needs = {name: {f"__{flag[2:].upper()}__" for flag in CPU_LIBRARIES[name]} for name in names}
    return next(name for name in reversed(names) if needs[name].issubset(macros))


def cpu_kernels(name: str) -> Kernels:
    extra = setting("DNNL_NORM_FLAGS")  # For sanitizers.
    flags = [*COMMON_FLAGS, *HOST_FLAGS, *CPU_FLAGS, *CPU_LIBRARIES[name]]
    return Kernels(
        f"{name}.so",
        sources("csrc/cpu/**/*.cpp"),
        [*cxx(), *setting("CXXFLAGS"), *flags, *extra],
        [*cxx(), "-shared", *setting("LDFLAGS"), *extra],
    )


def torch_architectures(nvcc: str) -> list[str]:
    """Those that torch was built for and nvcc knows, and PTX for the GPUs that come after."""
    torch = installed_torch()
    if torch is None or torch.version.cuda is None:
        return []
    listed = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    # torch.cuda.get_arch_list() is empty where no GPU is visible, as in a container's build.
    wanted = re.findall(r"_(\d+)", torch._C._cuda_getArchFlags() or "")
    numbers = sorted(map(int, set(re.findall(r"compute_(\d+)", listed)) & set(wanted)))
    return [f"{n // 10}.{n % 10}{'+PTX' * (n == numbers[-1])}" for n in numbers]


def architecture_flags(nvcc: str) -> list[str]:
    chosen = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if chosen == ["native"]:
        return ["-arch=native"]
    flags = []
    for entry in chosen or torch_architectures(nvcc):
        if not (match := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)):
            sys.exit(f"TORCH_CUDA_ARCH_LIST takes 'native' or, say, '8.0;9.0+PTX', got {entry!r}")
        number = match[1] + match[2]
        kinds = ["sm", "compute"] if match[3] else ["sm"]
        flags += [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]
    return flags or ["-arch=all-major"]


def cuda_kernels() -> Kernels | None:
    """None, with the reason printed, if they cannot be built or this torch could not use them."""
    choice = os.environ.get("DNNL_NORM_CUDA", "")
    if choice not in ("", "0", "1"):
        sys.exit(f"DNNL_NORM_CUDA must be 0 or 1, got {choice!r}")
    if choice == "0":
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, places)), None)
    if nvcc is None:
        if choice == "1":
            sys.exit("DNNL_NORM_CUDA=1, but nvcc was not found")
        print("torch_dnnl_norm: building for the CPU only, since nvcc was not found")
        return None
    [major] = re.findall(r"release (\d+)", subprocess.check_output([nvcc, "--version"], text=True))
    torch = None if choice == "1" else installed_torch()
    if torch and (torch.version.cuda or "").split(".")[0] != major:
        print(f"torch_dnnl_norm: building for the CPU only, since torch is not for CUDA {major}")
        return None
    start = [nvcc, *(["-ccbin", os.environ["CC"]] if os.environ.get("CC") else [])]
    flags = [*COMMON_FLAGS, *CUDA_FLAGS, f"-Xcompiler={','.join(HOST_FLAGS)}"]
    return Kernels(
        f"cuda.{major}.so",
        sources("csrc/cuda/**/*.cu", "csrc/cuda/**/*.cpp"),
        [*start, *flags, *architecture_flags(nvcc), *setting("DNNL_NORM_NVCC_FLAGS")],
        [*start, "-shared", "--cudart=shared", "--no-device-link"],  # Torch has loaded the runtime.
    )


def run(command: Sequence[object]) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words, cwd=ROOT).returncode:
        sys.exit(f"error: this failed: {shlex.join(words)}")


def compile_source(kernels: Kernels, source: Path) -> None:
    """Does nothing if the same command has succeeded since its inputs last changed."""
    output = kernels.output(source)
    depends, record = output.with_suffix(".d"), ROOT / output.with_suffix(".command")
    command = [*kernels.compile, "-MMD", "-MF", depends, "-c", source, "-o", output]
    text = shlex.join(map(str, command))
    if record.exists() and record.read_text() == text:
        rule = (ROOT / depends).read_text().replace("\\\n", " ").partition(":")[2]
        inputs = [ROOT / name for name in shlex.split(rule)]
        if all(path.exists() and path.stat().st_mtime < record.stat().st_mtime for path in inputs):
            return
    record.parent.mkdir(parents=True, exist_ok=True)
    record.unlink(missing_ok=True)
    started = record.with_suffix(".started")  # So that an edit during the compile counts as later.
    started.write_text(text)
    run(["ccache", *command] if shutil.which("ccache") else command)
    started.replace(record)


def install(library: Path, target: Path) -> None:
    """Unlinks the earlier one, since writing over it would crash whoever has it loaded."""
    for earlier in target.parent.glob(f"{target.name.split('.')[0]}.*"):
        earlier.unlink()
    shutil.copy(library, target)


def build_operators(folder: Path) -> None:
    """Ships the layer's source, and the layer itself if there is a torch to build it for."""
    shutil.rmtree(folder / "csrc", ignore_errors=True)
    for name in OPERATOR_FOLDERS:
        shutil.copytree(ROOT / "csrc" / name, folder / "csrc" / name)
    torch = installed_torch()
    if (
        torch is None or torch.__version__ < "2.11.dev0"
    ):  # The installer may be about to upgrade it.
        print("torch_dnnl_norm: found no torch 2.11 or later, so the first import ends the build")
        return
    recipe = runpy.run_path(str(ROOT / "torch_dnnl_norm/_core/operator_build.py"))
    library = recipe["compile_library"](ROOT / "csrc", ROOT / OBJECTS / f"ops.{torch.__version__}")
    install(library, folder / recipe["file_name"](folder / "csrc"))


def build(folder: Path, names: Sequence[str] = ()) -> None:
    """Builds the named libraries into `folder`, or else fills it afresh with all of them."""
    wanted = [native_cpu_name() if name == "cpu_native" else name for name in names]
    wanted = wanted or ["ops", "cuda", *cpu_names()]
    libraries = [cpu_kernels(name) for name in CPU_LIBRARIES if name in wanted]
    if "cuda" in wanted and (cuda := cuda_kernels()):
        libraries.insert(0, cuda)
    if not names:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)

    units = [(kernels, source) for kernels in libraries for source in kernels.sources]
    units.sort(key=lambda unit: -(ROOT / unit[1]).stat().st_size)  # So that the cores end together.
    pool = ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1))
    try:
        jobs = [pool.submit(build_operators, folder)] if "ops" in wanted else []
        for job in as_completed(jobs + [pool.submit(compile_source, *unit) for unit in units]):
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)
    for kernels in libraries:
        run([*kernels.link, *map(kernels.output, kernels.sources), "-o", kernels.output()])
        install(ROOT / kernels.output(), folder / kernels.file_name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}. Default: all")
    parser.add_argument("--into", type=Path, default=IN_PLACE, help="another folder, for names")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no library {sorted(unknown)}, only {', '.join(NAMES)}")
    if args.into != IN_PLACE and not args.names:
        parser.error("--into needs the names of the libraries")
    build(args.into.absolute(), args.names)


if __name__ == "__main__":
    main()
