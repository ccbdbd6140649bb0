"""Builds the operator library, a CPU kernel library per instruction set, and the CUDA kernels."""

import copy
import os
import platform
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
LIBRARIES = "torch_dnnl_norm._lib"
FLAGS = ["-O2", "-g0", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
# Contraction is off so that an element gets the same bits on every path through a kernel.
KERNEL_FLAGS = ["-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
EXTRA_KERNEL_FLAGS = os.environ.get("DNNL_NORM_FLAGS", "").split()  # For sanitizers.
CUDA_FLAGS = ["-O3", "-fmad=false", "-Xcompiler=-fvisibility=hidden"]
EXTRA_CUDA_FLAGS = os.environ.get("DNNL_NORM_NVCC_FLAGS", "").split()
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mbmi2", "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"]
X86_FLAGS = {"avx2": AVX2, "avx512": AVX512}
NO_TORCH = """
torch_dnnl_norm is compiled against the torch that will run it, and found none.
Install torch 2.11 or later first. With uv, also turn build isolation off:
    uv pip install torch setuptools ninja && uv pip install --no-build-isolation .
"""


def find_torch() -> bool:
    """Looks through pip's build isolation, into the environment being installed to."""
    if find_spec("torch") is None:
        paths = [sysconfig.get_path("platlib"), site.getusersitepackages()]
        for path in [*paths, *site.getsitepackages([sys.base_prefix])]:
            if Path(path, "torch").is_dir():
                sys.path += [*paths[:1], path]
                break
    return find_spec("torch") is not None


def sources(*patterns: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for p in patterns for path in ROOT.glob(p))


def library(name: str, *patterns: str) -> dict:
    return {
        "name": f"{LIBRARIES}.{name}",
        "sources": sources(*patterns),
        "depends": sources("csrc/**/*.h", "csrc/**/*.cuh"),
        "include_dirs": [str(ROOT / "csrc")],
        "py_limited_api": True,
    }


def find_cuda_toolkit(torch_cuda: str | None) -> Path | None:
    """The toolkit to build the CUDA kernels with, or None to leave them out."""
    choice = os.environ.get("DNNL_NORM_CUDA", "")
    if choice not in ("", "0", "1"):
        sys.exit(f"DNNL_NORM_CUDA must be 0 or 1, got {choice!r}")
    if choice == "0":
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
    nvcc = nvcc or (None if home else shutil.which("/usr/local/cuda/bin/nvcc"))
    if torch_cuda is None:
        problem = "this torch was built without CUDA"
    elif nvcc is None:
        problem = "nvcc was not found"
    else:
        # nvcc may be a wrapper script, so its own path says nothing about the toolkit's.
        command = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
        plan = subprocess.run(command, capture_output=True, text=True).stderr
        here = re.search(r"_HERE_=(.*)", plan)
        major = re.search(r"__CUDACC_VER_MAJOR__=(\d+)", plan)
        if here and major and major[1] == torch_cuda.split(".")[0]:
            return Path(home) if home else Path(here[1]).parent
        problem = f"{nvcc} does not match torch's CUDA {torch_cuda}"
    if choice == "1":
        sys.exit(f"DNNL_NORM_CUDA=1, but {problem}")
    print(f"torch_dnnl_norm: building for the CPU only, since {problem}")
    return None


def default_architectures(toolkit: Path) -> str:
    """Those that torch was built for and nvcc knows, and PTX for the GPUs that come after."""
    import torch

    command = [toolkit / "bin/nvcc", "--list-gpu-arch"]
    known = re.findall(r"compute_(\d+)", subprocess.check_output(command, text=True))
    # torch.cuda.get_arch_list() is empty where no GPU is visible, as in a container's build.
    wanted = re.findall(r"_(\d+)", torch._C._cuda_getArchFlags() or "")
    numbers = sorted(map(int, set(known) & set(wanted)))
    if not numbers:
        sys.exit("nvcc knows none of the GPUs that torch was built for: set TORCH_CUDA_ARCH_LIST")
    return ";".join(f"{number // 10}.{number % 10}" for number in numbers) + "+PTX"


def extension_options() -> dict:
    import torch

    if torch.__version__ < (2, 11):
        sys.exit(f"torch_dnnl_norm needs torch 2.11 or later, found {torch.__version__}")
    toolkit = find_cuda_toolkit(torch.version.cuda)
    if toolkit:
        os.environ["CUDA_HOME"] = str(toolkit)  # Read when cpp_extension is imported.
        if not os.environ.get("TORCH_CUDA_ARCH_LIST"):
            os.environ["TORCH_CUDA_ARCH_LIST"] = default_architectures(toolkit)
    from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

    # Without OpenMP, at::parallel_for is silently serial.
    openmp = ["-fopenmp"] if sys.platform == "linux" else ["-Xpreprocessor", "-fopenmp"]
    extensions = [
        CppExtension(
            **library("ops", "csrc/ops/**/*.cpp"),
            extra_compile_args=[*FLAGS, *openmp],
        )
    ]
    if Path(sysconfig.get_path("include"), "Python.h").exists():  # It only saves time per call.
        options = library("eager", "csrc/python/*.cpp") | {"py_limited_api": False}
        extensions.append(CppExtension(**options, extra_compile_args=FLAGS))
    # Separate libraries, so that the linker cannot hand the baseline an AVX copy of a function.
    isa_flags = {"default": [], **(X86_FLAGS if platform.machine() == "x86_64" else {})}
    extensions += [
        Extension(
            **library(f"cpu_{isa}", "csrc/cpu/**/*.cpp"),
            extra_compile_args=[*FLAGS, *KERNEL_FLAGS, *flags, *EXTRA_KERNEL_FLAGS],
            extra_link_args=EXTRA_KERNEL_FLAGS,
            language="c++",
        )
        for isa, flags in isa_flags.items()
    ]
    if toolkit:
        kernels = CUDAExtension(
            **library("cuda", "csrc/cuda/**/*.cu", "csrc/cuda/**/*.cpp"),
            extra_compile_args={"cxx": FLAGS, "nvcc": [*CUDA_FLAGS, *EXTRA_CUDA_FLAGS]},
        )
        kernels.libraries = ["cudart"]  # It uses nothing of torch's.
        extensions.insert(1, kernels)  # The slowest to compile, so it should start early.

    class Build(BuildExtension):
        def finalize_options(self) -> None:
            super().finalize_options()
            # ninja runs a compiler per core, but no library has the sources to keep many busy.
            if self.parallel is None and "MAX_JOBS" not in os.environ:
                self.parallel = (os.cpu_count() or 1) // 4

        def build_extension(self, extension: Extension) -> None:
            # The CPU libraries share their sources, so each needs its own folder of objects.
            own = copy.copy(self)  # Other threads are building the other libraries.
            own.build_temp = str(ROOT / "build" / "objects" / torch.__version__ / extension.name)
            own.force = True  # ninja knows what is stale; setuptools misses a change of torch.
            super(Build, own).build_extension(extension)

        def run(self) -> None:
            in_place = self.inplace
            shutil.rmtree(Path(self.build_lib, *LIBRARIES.split(".")), ignore_errors=True)
            folder = Path(self.get_ext_fullpath(extensions[0].name)).parent
            folder.mkdir(parents=True, exist_ok=True)
            super().run()
            if in_place and not toolkit:
                for stale in folder.glob("cuda.*"):
                    stale.unlink()
            (folder / "torch_version.txt").write_text(torch.__version__)

    return {"ext_modules": extensions, "cmdclass": {"build_ext": Build}}


if find_torch():
    setup(**extension_options())
elif {"sdist", "egg_info"} & set(sys.argv):  # Packing the sources compiles nothing.
    setup()
else:
    sys.exit(NO_TORCH)
