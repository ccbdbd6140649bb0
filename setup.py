"""Hands the build to tools/build_libraries.py."""

import runpy
import site
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def reveal_torch() -> None:
    """Looks through pip's build isolation, into the environment being installed to."""
    if find_spec("torch") is None:
        paths = [sysconfig.get_path("platlib"), site.getusersitepackages()]
        for path in [*paths, *site.getsitepackages([sys.base_prefix])]:
            if Path(path, "torch").is_dir():
                sys.path += [*paths[:1], path]
                break


class BuildLibraries(build_ext):
    def run(self) -> None:
        reveal_torch()
        folder = Path(ROOT if self.inplace else self.build_lib, "torch_dnnl_norm", "_lib")
        runpy.run_path(str(ROOT / "tools/build_libraries.py"))["build"](folder.absolute())


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


if sys.platform == "win32":
    sys.exit("torch_dnnl_norm does not support Windows.")
setup(distclass=BinaryDistribution, cmdclass={"build_ext": BuildLibraries})
