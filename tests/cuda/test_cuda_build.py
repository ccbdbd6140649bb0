"""What nvcc makes of the kernels, and when and for which GPUs setup.py calls it."""

import ast
import os
import re
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_dnnl_norm as dn
from torch_dnnl_norm import _library

from support import ROOT

needs_nvcc = pytest.mark.skipif(
    not (shutil.which("nvcc") and dn.info().cuda), reason="needs nvcc and a build with CUDA kernels"
)


def architectures(library):
    """Reads the headers of the fat binaries that nvcc embeds."""
    data, found = library.read_bytes(), set()
    for match in re.finditer(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)), data):
        at = match.end() + 8
        end = at + struct.unpack_from("<Q", data, match.end())[0]
        while at < end:
            kind, header, payload, number = struct.unpack_from("<H2xIQ12xI", data, at)
            found.add(f"{'compute' if kind == 1 else 'sm'}_{number}")
            at += header + payload
    return found


@pytest.fixture
def build(tmp_path):
    """Runs the real setup.py on a tree of one-line sources."""
    shutil.copy(ROOT / "setup.py", tmp_path)
    for name in ("ops/ops.cpp", "python/eager.cpp", "cpu/cpu.cpp", "cuda/kernel.cu"):
        path = tmp_path / "csrc" / name
        path.parent.mkdir(parents=True)
        path.write_text("__global__ void kernel() {}" if path.suffix == ".cu" else "int value;")
    (tmp_path / "torch_dnnl_norm").mkdir()
    (tmp_path / "setup.cfg").write_text("[options]\npackages = torch_dnnl_norm")
    ignored = "TORCH_CUDA_ARCH_LIST", "DNNL_NORM_CUDA"
    inherited = {name: value for name, value in os.environ.items() if name not in ignored}

    def run(**settings):
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=tmp_path, env=inherited | settings, **options)
        built = {path.name.split(".")[0]: path for path in tmp_path.glob("torch_dnnl_norm/_lib/*")}
        return done, built

    return run


@needs_nvcc
def test_architectures_and_building_without_nvcc(build, tmp_path):
    done, built = build(CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout
    assert architectures(built["cuda"]) == {"sm_80", "sm_90", "compute_90"}

    done, built = build(TORCH_CUDA_ARCH_LIST="8.6")
    assert done.returncode == 0, done.stdout
    assert architectures(built["cuda"]) == {"sm_86"}

    done, built = build(CUDA_HOME=str(tmp_path), DNNL_NORM_CUDA="1")
    assert done.returncode != 0
    assert "DNNL_NORM_CUDA=1, but nvcc was not found" in done.stdout

    done, built = build(CUDA_HOME=str(tmp_path))
    assert done.returncode == 0, done.stdout
    assert "building for the CPU only, since nvcc was not found" in done.stdout
    assert "cuda" not in built
    assert {"ops", "cpu_default"} <= set(built)


@needs_nvcc
@pytest.mark.gpu
def test_default_architecture_is_the_visible_gpu(build):
    done, built = build()
    assert done.returncode == 0, done.stdout
    assert "sm_{}{}".format(*torch.cuda.get_device_capability()) in architectures(built["cuda"])


@needs_nvcc
def test_sm_90_kernels_keep_everything_in_registers(tmp_path):
    flags = ast.literal_eval(re.search("CUDA_FLAGS = (.*)", (ROOT / "setup.py").read_text())[1])

    def report(source):
        command = ["nvcc", *flags, "-std=c++17", "-arch=sm_90", "-cubin", "-Xptxas=-v"]
        command += ["--expt-relaxed-constexpr", "-Icsrc", source, "-o", tmp_path / source.stem]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        text = "".join(pool.map(report, ROOT.glob("csrc/cuda/**/*.cu")))
    pattern = r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
    functions = re.findall(pattern, text)
    assert len(functions) >= text.count("Compiling entry function") > 0
    assert [name for name, stack, spills in functions if int(stack) or int(spills)] == []


@needs_nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_real_library_raises_without_a_gpu():
    _library.use_kernels(_library.find("cuda"))
    try:
        with pytest.raises(RuntimeError, match=r"CUDA|NVIDIA"):
            dn.functional.local_response_norm(torch.ones(1, 2, 3), 3)
    finally:
        _library.use_kernels(_library.find(f"cpu_{dn.info().cpu_isa}"))
