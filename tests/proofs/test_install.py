"""Each way to install the last commit gives a package that trains, outside the checkout.

The environments borrow this one's torch, but for the last test, which installs $OTHER_TORCH.
"""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from support import ROOT

NOTICE = "compiling its operators"
OTHER_TORCH = os.environ.get("OTHER_TORCH") or "torch==2.11.*"

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "checkout"], check=True)
    return folder


def run(work, *command, check=True, **settings):
    defaults = {
        "DNNL_NORM_CUDA": "0",
        "PYTHONPATH": "",
        "TORCH_EXTENSIONS_DIR": str(work / "cache"),
        "UV_CACHE_DIR": str(work / "uv"),
        "TMPDIR": str(work),
        "CCACHE_BASEDIR": str(work),
        "CCACHE_NOHASHDIR": "1",
    }
    environment = os.environ | defaults | settings
    command = list(map(str, command))
    done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def wheel(work):
    """With CUDA kernels where they can be built, for one GPU since that is quicker."""
    command = sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=wheel", "./checkout"
    run(work, *command, DNNL_NORM_CUDA="", TORCH_CUDA_ARCH_LIST="9.0")
    return next(work.glob("wheel/*.whl"))


@pytest.fixture(scope="module")
def sdist(work):
    run(work, sys.executable, "-m", "build", "--sdist", "--outdir=sdist", "checkout")
    return next(work.glob("sdist/*.tar.gz"))


def new_environment(folder, borrow=True):
    """What it borrows is linked, so install into it only with --no-deps."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("platlib")).iterdir() if borrow else ():
        if "dnnl_norm" not in path.name and path.name != "__pycache__":
            (packages / path.name).symlink_to(path)
    return folder / "bin/python", packages / "torch_dnnl_norm"


def install(work, installer, python, *requirements):
    commands = {
        "pip": ["pip", "--python", python, "install", "--no-cache-dir", "--no-compile"],
        "uv": ["uv", "pip", "install", "--python", python],
    }
    run(work, sys.executable, "-m", *commands[installer], *requirements)


def train(work, python, package, **settings):
    done = run(work, python, ROOT / "tests/proofs/training_step.py", **settings)
    assert done.stdout.startswith(str(package)) and (package / "py.typed").exists()
    return done


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_install(installer, source, work, tmp_path, request):
    what = f"git+file://{work}/checkout" if source == "git" else request.getfixturevalue(source)
    python, package = new_environment(tmp_path)
    install(work, installer, python, "--no-deps", what)
    if installer == "uv" and source != "wheel":  # uv hides torch from the build.
        assert not list(package.glob("_lib/ops.*"))
        run(work, python, "-m", "torch_dnnl_norm")
    done = train(work, python, package, CXX="no-compiler")
    assert str(torch.__version__) in done.stdout and NOTICE not in done.stderr


def test_auditwheel_accepts_the_wheel(work, wheel, tmp_path):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    command = settings["repair-wheel-command"].format(dest_dir=work / "repaired", wheel=wheel)
    run(work, *shlex.split(command))
    [repaired] = work.glob("repaired/*manylinux*.whl")
    python, package = new_environment(tmp_path)
    install(work, "pip", python, "--no-deps", repaired)
    train(work, python, package, CXX="no-compiler")
    assert not list(package.parent.glob("torch_dnnl_norm.libs/*"))  # Nothing had to be bundled.


def test_the_wheel_survives_another_torch(work, wheel, tmp_path):
    python, package = new_environment(tmp_path, borrow=False)
    install(work, "pip", python, OTHER_TORCH, wheel)
    files = sorted(package.glob("_lib/**/*"))

    error = run(work, python, "-m", "torch_dnnl_norm", check=False, CXX="no-compiler").stderr
    assert re.search("ImportError: .*'no-compiler' was not found", error)
    first = run(work, python, "-m", "torch_dnnl_norm", PATH=os.defpath)  # Not activated.
    assert NOTICE in first.stderr and first.stderr.count("\n") == 1
    second = train(work, python, package, CXX="no-compiler")
    assert NOTICE not in second.stderr and str(torch.__version__) not in second.stdout
    assert sorted(package.glob("_lib/**/*")) == files

    its_cuda = run(work, python, "-c", "import torch; print(torch.version.cuda)").stdout
    fits = (package / f"_lib/cuda.{its_cuda.split('.')[0]}.so").exists()
    assert f"cuda={fits}" in second.stdout
