"""What nvcc makes of the kernels, and when and for which GPUs setup.py calls it."""

import os
import re
import shutil
import struct
import subprocess
import sys

import pytest
import torch

import torch_dnnl_norm as dn
from torch_dnnl_norm._core import library as _library

from support import ROOT

needs_nvcc = pytest.mark.skipif(
    not (shutil.which("nvcc") and dn.info().cuda), reason="needs nvcc and a build with CUDA kernels"
)

# Its array is indexed at run time, and so lives on the stack.
KERNEL = """__global__ void kernel(int* p) {
  int a[64];
  for (int i = 0; i < 64; ++i) a[p[i] % 64] = i;
  *p = a[p[64] % 64];
}"""


def images(library):
    """The name and bytes of each image in the fat binaries that nvcc embeds."""
    data = library.read_bytes()
    for match in re.finditer(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)), data):
        at = match.end() + 8
        end = at + struct.unpack_from("<Q", data, match.end())[0]
        while at < end:
            kind, header, payload, number = struct.unpack_from("<H2xIQ12xI", data, at)
            at += header + payload
            yield f"{'compute' if kind == 1 else 'sm'}_{number}", data[at - payload : at]


def architectures(library):
    return {name for name, _ in images(library)}


def stack_frames(library):
    """The bytes of stack, spilled registers included, that each sm_90 function takes."""
    for image in (image for name, image in images(library) if name == "sm_90"):
        assert image.startswith(b"\x7fELF")
        table, size, count, names_index = struct.unpack_from("<40xQ10xHHH", image)
        sections = [struct.unpack_from("<I20xQQ", image, table + i * size) for i in range(count)]
        for name, start, length in sections:
            if image.startswith(b".nv.info\0", sections[names_index][1] + name):
                # Records of format 4 and attribute 0x11 hold a symbol's number and its frame size.
                records = image[start : start + length]
                for frame in re.findall(rb"\x04\x11\x08\x00....(....)", records, re.DOTALL):
                    yield int.from_bytes(frame, "little")


@pytest.fixture
def build(tmp_path):
    """Runs the real setup.py, or another script, on a tree of one-line sources."""
    shutil.copy(ROOT / "setup.py", tmp_path)
    for folder in "tools", "torch_dnnl_norm/_core", "csrc/common":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name in ("ops/ops.cpp", "python/eager.cpp", "cpu/cpu.cpp", "cuda/kernel.cu"):
        path = tmp_path / "csrc" / name
        path.parent.mkdir(parents=True)
        path.write_text(KERNEL if path.suffix == ".cu" else "static int value;")
    (tmp_path / "setup.cfg").write_text("[options]\npackages = torch_dnnl_norm")
    ignored = "TORCH_CUDA_ARCH_LIST", "DNNL_NORM_CUDA"
    inherited = {name: value for name, value in os.environ.items() if name not in ignored}

    def run(*options, script=("setup.py", "build_ext", "--inplace"), **settings):
        command = [sys.executable, *script, *options]
        capture = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=tmp_path, env=inherited | settings, **capture)
        built = {path.name.split(".")[0]: path for path in tmp_path.glob("torch_dnnl_norm/_lib/*")}
        return done, built

    return run


@needs_nvcc
def test_architectures_and_building_without_nvcc(build, tmp_path):
    done, built = build(CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout
    torchs = {int(number) for number in re.findall(r"\d+", torch._C._cuda_getArchFlags())}
    expected = {f"sm_{number}" for number in torchs} | {f"compute_{max(torchs)}"}
    assert architectures(built["cuda"]) == expected

    done, built = build(TORCH_CUDA_ARCH_LIST="9.0")
    assert done.returncode == 0, done.stdout
    assert architectures(built["cuda"]) == {"sm_90"}
    assert min(stack_frames(built["cuda"])) >= 256

    done, built = build(CUDA_HOME=str(tmp_path), DNNL_NORM_CUDA="1")
    assert done.returncode != 0
    assert "DNNL_NORM_CUDA=1, but nvcc was not found" in done.stdout

    done, built = build(CUDA_HOME=str(tmp_path))
    assert done.returncode == 0, done.stdout
    assert "building for the CPU only, since nvcc was not found" in done.stdout
    assert "cuda" not in built
    assert {"ops", "cpu_default"} <= set(built)


@needs_nvcc
def test_the_gpu_check_reuses_a_build_until_a_source_changes(build, tmp_path):
    def run(*options):
        shutil.rmtree(tmp_path / "torch_dnnl_norm/_lib", ignore_errors=True)
        return build(*options, script=["tools/gpu_build.py"], TORCH_CUDA_ARCH_LIST="9.0")

    done, built = run("first.zip")
    assert done.returncode == 0, done.stdout
    kernels = built["cuda"].read_bytes()
    assert b".debug_line" in kernels

    done, built = run("second.zip", "--reuse=first.zip")
    assert done.stdout.endswith("reused first.zip\n") and built["cuda"].read_bytes() == kernels
    assert (built["csrc"] / "ops/ops.cpp").exists()

    (tmp_path / "csrc/cuda/kernel.cu").write_text("#error changed")
    done, built = run("second.zip")
    assert done.returncode != 0 and "#error changed" in done.stdout


@needs_nvcc
def test_sm_90_kernels_keep_everything_in_registers():
    library = _library.find("cuda")
    if "sm_90" not in architectures(library):
        pytest.skip("needs a build for sm_90")
    assert set(stack_frames(library)) == {0}


@needs_nvcc
def test_kernels_use_nothing_of_torch():
    command = ["readelf", "--wide", "--dynamic", "--dyn-syms", _library.find("cuda")]
    linkage = subprocess.check_output(command, text=True)
    assert "libcudart" in linkage
    assert re.findall(r"libtorch\S*|libc10\S*|_ZNK?(?:3c10|2at|5torch)\S*", linkage) == []


@needs_nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_real_library_raises_without_a_gpu():
    _library.use_kernels(_library.find("cuda"))
    try:
        with pytest.raises(RuntimeError, match=r"CUDA|NVIDIA"):
            dn.functional.local_response_norm(torch.ones(1, 2, 3), 3)
    finally:
        _library.use_kernels(_library.find(f"cpu_{dn.info().cpu_isa}"))
