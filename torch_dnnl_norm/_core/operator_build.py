"""How the operator layer is named and compiled. It is the one library that is bound to a torch.

The package's own build runs this file too, so it imports nothing from the package.
"""

import hashlib
import os
import shutil
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path

import torch

_FLAGS = ["-O2", "-g0", "-DNDEBUG", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]


def compiler() -> str:
    return os.environ.get("CXX") or "c++"


def file_name(csrc: Path) -> str:
    """Stands for all that decides whether a build fits: torch, Python, flags and sources.

    The compiler is left out, so that a machine without one can find what another has built.
    """
    version = torch.version
    build = version.git_version, version.cuda, version.hip, version.debug
    abi = torch.compiled_with_cxx11_abi(), sysconfig.get_config_var("EXT_SUFFIX")
    digest = hashlib.sha256(repr((build, abi, _FLAGS)).encode())
    for path in sorted(path for path in csrc.rglob("*") if path.suffix in (".h", ".cpp")):
        digest.update(f"{path.relative_to(csrc)}\0".encode() + path.read_bytes() + b"\0")
    return f"ops.{torch.__version__}.{digest.hexdigest()[:16]}.so"


def _write_units(csrc: Path, work: Path, with_python: bool) -> list[str]:
    """Torch's headers take longer to compile than our code, so the sources share a few units."""
    units: dict[Path, str] = defaultdict(str)
    for folder in ("ops", "python") if with_python else ("ops",):
        for path in sorted((csrc / folder).rglob("*.cpp")):
            kind = "autograd" if folder == "python" or "autograd" in path.stem else "operators"
            unit = work / f"{'recompute' if path.parent.name == 'recompute' else kind}.cpp"
            units[unit] += f'#include "{path.relative_to(csrc)}"\n'
    for unit, text in units.items():
        if not unit.exists() or unit.read_text() != text:  # ninja goes by the date.
            unit.write_text(text)
    return [str(unit) for unit in units]


def compile_library(csrc: Path, work: Path) -> Path:
    """Compiles in the folder `work`, and returns the library. It changes the environment."""
    # Slow to import, and needless where the library is already there.
    from setuptools import Distribution
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    # Otherwise setuptools calls the compiler that built Python, which may not be on this machine.
    os.environ["CXX"] = compiler()
    os.environ.setdefault("CC", compiler())

    work.mkdir(parents=True, exist_ok=True)
    # csrc/python only saves time per call, so it is left out where Python's headers are missing.
    with_python = Path(sysconfig.get_path("include"), "Python.h").exists()
    extension = CppExtension(
        "ops",
        _write_units(csrc, work, with_python),
        include_dirs=[str(csrc)],
        extra_compile_args=_FLAGS,
        py_limited_api=not with_python,
    )
    command = BuildExtension(Distribution({"ext_modules": [extension]}))
    command.build_lib = command.build_temp = str(work)
    command.force = True
    command.ensure_finalized()
    command.run()
    return Path(command.get_ext_fullpath("ops"))


if __name__ == "__main__":
    sources, folder = map(Path, sys.argv[-2:])
    built = compile_library(sources, folder)
    torch.ops.load_library(str(built))  # What cannot be loaded must not reach the cache.
    shutil.move(built, folder / file_name(sources))
