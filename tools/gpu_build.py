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
    for path in sorted([ROOT / "setup.py", *ROOT.glob("csrc/**/*.*")]):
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
    # From a folder without pyproject.toml, which setuptools before 77 rejects.
    folder = ROOT / "build" / "gpu"
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("csrc", "torch_dnnl_norm"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(f"../../{name}")
    side_by_side = f"--parallel={max(1, (os.cpu_count() or 1) // 2)}"
    command = [sys.executable, str(ROOT / "setup.py"), "build_ext", "--inplace", side_by_side]
    subprocess.run(command, cwd=folder, env=os.environ | settings(), check=True)


def pack(path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for library in LIBRARIES.glob("*.*"):
            archive.write(library, library.name)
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
