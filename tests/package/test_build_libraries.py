"""The build script without torch, on a tree of one-line sources."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
import torch

from support import ROOT

SOURCE = """#include "common/answer.h"
extern "C" __attribute__((visibility("default"))) int answer() { return ANSWER + MORE; }
"""


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "tools", root / "tools")
    for name in "common", "ops", "python", "cpu", "cuda":
        (root / "csrc" / name).mkdir(parents=True)
    (root / "csrc/common/answer.h").write_text("#define ANSWER 1\n")
    (root / "csrc/cpu/answer.cpp").write_text(SOURCE)
    (root / "csrc/cuda/kernel.cu").write_text("__global__ void kernel() {}\n")
    return root


def build(tree, *names, **settings):
    """Returns what it printed, and the files in the folder of libraries. -S hides torch."""
    defaults = {"CXXFLAGS": "-DMORE=0", "DNNL_NORM_CUDA": "0", "TORCH_CUDA_ARCH_LIST": ""}
    command = [sys.executable, "-E", "-S", tree / "tools/build_libraries.py", *names]
    environment = os.environ | defaults | settings
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done, {path.name.split(".")[0]: path for path in tree.glob("torch_dnnl_norm/_lib/*")}


def test_without_torch_it_builds_the_kernels_and_ships_the_rest_as_source(tree):
    done, built = build(tree)
    assert done.returncode == 0 and "first import" in done.stdout, done.stderr
    assert "cpu_default" in built and "ops" not in built
    assert sorted(path.name for path in built["csrc"].iterdir()) == ["common", "ops", "python"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_kernels_need_no_torch(tree):
    done, built = build(tree, "cuda", DNNL_NORM_CUDA="")
    assert done.returncode == 0 and list(built) == ["cuda"], done.stderr
    done, _ = build(tree, "cuda", DNNL_NORM_CUDA="", TORCH_CUDA_ARCH_LIST="ninety")
    assert done.returncode != 0 and "TORCH_CUDA_ARCH_LIST takes" in done.stderr


@pytest.mark.skipif("ATEN_CPU_CAPABILITY" in os.environ, reason="needs torch's own choice")
def test_the_native_library_is_the_one_that_torch_would_choose(tree):
    capability = torch.backends.cpu.get_cpu_capability().lower()
    expected = capability if capability.startswith("avx") else "default"
    assert list(build(tree, "cpu_native")[1]) == [f"cpu_{expected}"]


def test_it_compiles_again_only_after_a_header_or_a_flag_changes(tree, tmp_path):
    def answer_and_date(**settings):
        library = build(tree, "cpu_default", **settings)[1]["cpu_default"]
        [compiled] = tree.glob("build/**/*.o")
        copy = shutil.copy(library, tempfile.mkdtemp(dir=tmp_path))  # A path is loaded only once.
        return ctypes.CDLL(copy).answer(), compiled.stat().st_mtime_ns

    first = answer_and_date()
    assert first[0] == 1 and answer_and_date() == first
    (tree / "csrc/common/answer.h").write_text("#define ANSWER 20\n")
    assert answer_and_date()[0] == 20
    assert answer_and_date(CXXFLAGS="-DMORE=3")[0] == 23


def test_failures_name_their_cause(tree):
    done, _ = build(tree, CXX="no-compiler")
    assert done.returncode != 0 and "'no-compiler' was not found" in done.stderr
    done, built = build(tree, CXXFLAGS="")
    assert done.returncode != 0 and "MORE" in done.stderr and "cpu_default" not in built
