"""The numerical tests, with every kernel call served by the aarch64 library under qemu.

This needs Debian's qemu-user and g++-aarch64-linux-gnu, on x86-64.
"""

import os
import re
import subprocess
import sys

from torch.utils.cpp_extension import include_paths, library_paths

from support import ROOT

CROSS_COMPILER = "aarch64-linux-gnu-g++"
WITH_GUEST = """
import ctypes, os, subprocess, sys, pytest
from pathlib import Path
from torch_dnnl_norm._core import library

folder, memory = Path(sys.argv[1]), os.memfd_create("tensors")
qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "neoverse-n1"]
command = [*qemu, "-d", "in_asm", "-D", folder / "executed.txt", folder / "guest", str(memory)]
guest = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[memory])
host = folder / "host.so"
ctypes.CDLL(str(host)).connect_guest(memory, guest.stdin.fileno(), guest.stdout.fileno())
library.find = lambda name: host
library.use_kernels(host)
status = pytest.main(["-q", "--backend=default", *sys.argv[2:]])
guest.communicate()
sys.exit(status or guest.returncode)
"""


def run(*command, **settings):
    subprocess.run(list(map(str, command)), cwd=ROOT, env=os.environ | settings, check=True)


def test_kernels_match_the_oracle_and_use_neon(tmp_path):
    build = sys.executable, "tools/build_libraries.py", "cpu_default", "--into", tmp_path
    run(*build, CXX=CROSS_COMPILER, CXXFLAGS="-Werror", LDFLAGS="-Wl,--no-undefined")
    flags, here = ["-std=c++20", "-O1", "-Icsrc"], "tests/proofs/aarch64"
    kernels = tmp_path / "cpu_default.so"
    run(CROSS_COMPILER, *flags, f"{here}/guest.cpp", kernels, "-pthread", "-o", tmp_path / "guest")
    c10 = [*(f"-I{path}" for path in include_paths()), f"-L{library_paths()[0]}", "-lc10"]
    run("c++", *flags, "-fPIC", "-shared", f"{here}/host.cpp", *c10, "-o", tmp_path / "host.so")

    tests = "tests/batch_norm/test_batch_norm.py", "tests/lrn/test_lrn.py"
    run(sys.executable, "-c", WITH_GUEST, tmp_path, "-m", "not large", *tests)

    # qemu logs each instruction once, when it first runs it.
    executed = (tmp_path / "executed.txt").read_text()
    arithmetic = re.findall(r"\bf(?:add|sub|mul)\s+(?:v\d+\.(4s|2d)|([sd])\d+)", executed)
    kinds = [vector or scalar for vector, scalar in arithmetic]
    counts = {kind: kinds.count(kind) for kind in ("4s", "s", "2d", "d")}
    print(counts)
    assert counts["4s"] > 4 * counts["s"] and counts["2d"] > counts["d"]
