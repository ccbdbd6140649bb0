"""Builds the libraries in place for this machine's GPU, or unpacks the same build from earlier.

It needs no network, and installs nothing.
"""

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
LIBRARIES = ROOT / "torch_dnnl_norm" / "_lib"


def settings() -> dict[str, str]:
    architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or "native"
    if architectures == "native":
        architectures = "{}.{}".format(*torch.cuda.get_device_capability())
    return {
        "DNNL_NORM_CUDA": "1",
        "DNNL_NORM_NVCC_FLAGS": "-lineinfo",  # So that sanitizers and profilers name source lines.
        "TORCH_CUDA_ARCH_LIST": architectures,
    }


def fingerprint() -> bytes:
    """Stands for all that the libraries depend on."""
    system = torch.__version__, sys.implementation.cache_tag, platform.machine()
    digest = hashlib.sha256(repr((system, platform.libc_ver(), settings())).encode())
    recipes = ROOT / "tools/build_libraries.py", ROOT / "torch_dnnl_norm/_core/operator_build.py"
    for path in sorted([*recipes, *ROOT.glob("csrc/**/*.*")]):
        digest.update(repr((str(path.relative_to(ROOT)), path.read_bytes())).encode())
    return digest.hexdigest().encode()


def unpack(path: Path) -> bool:
    """False, having done nothing, unless `path` holds the build that is wanted."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        if archive.comment != fingerprint():
            return False
        shutil.rmtree(LIBRARIES, ignore_errors=True)
        archive.extractall(LIBRARIES)
    return True


def build() -> None:
    command = [sys.executable, str(ROOT / "tools/build_libraries.py")]
    subprocess.run(command, env=os.environ | settings(), check=True)


def pack(path: Path) -> None:
    # A copied tree may be dated 1970, and a zip's dates begin in 1980.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for library in LIBRARIES.rglob("*.*"):
            archive.write(library, library.relative_to(LIBRARIES))
        archive.comment = fingerprint()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="keep the build in this zip file")
    parser.add_argument("--reuse", type=Path, help="an earlier archive. Default: the same one")
    args = parser.parse_args()
    earlier = args.reuse or args.archive
    if unpack(earlier):
        print(f"reused {earlier}")
    else:
        build()
    pack(args.archive)


if __name__ == "__main__":
    main()
