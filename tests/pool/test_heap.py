"""The pool's heap alone, against a simple model and under the sanitizers."""

import os
import subprocess

import pytest

from support import ROOT


@pytest.mark.parametrize(
    ("sanitizers", "check"),
    [("address,undefined", "model"), ("thread", "threads")],
)
def test_heap(sanitizers, check, tmp_path):
    program, sources = tmp_path / "heap", ["tests/pool/heap_model.cpp", "csrc/ops/pool/heap.cpp"]
    flags = ["-std=c++17", "-Icsrc", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    flags += ["-pthread", "-Wl,--wrap=mmap,--wrap=mremap"]
    subprocess.run(["c++", *flags, *sources, "-o", program], cwd=ROOT, check=True)
    options = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
    # Older sanitizers cannot start where addresses are randomized as widely as on recent kernels.
    subprocess.run(["setarch", "-R", program, check], env=os.environ | options, check=True)
