"""Each way to install the last commit gives a package that runs outside the checkout.

pip isolates these builds, so they also show that setup.py finds the environment's own torch.
"""

import os
import subprocess
import sys

import pytest
import torch

from support import ROOT

USE = """
import torch, torch_dnnl_norm as dn
y = dn.BatchNorm1d(1, activation="relu")(torch.tensor([[0.0], [4.0]]))
print(dn.__file__, dn.info().torch_version, y.round().tolist())
"""


@pytest.mark.parametrize("source", ["checkout", "sdist", "wheel", "git"])
def test_install(source, tmp_path):
    cached = {"CCACHE_BASEDIR": str(tmp_path), "CCACHE_NOHASHDIR": "1", "TMPDIR": str(tmp_path)}

    def python(*arguments, **extra):
        environment = os.environ | cached | {"DNNL_NORM_CUDA": "0"} | extra
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    checkout, target = tmp_path / "checkout", tmp_path / "site"
    subprocess.run(["git", "clone", "--quiet", ROOT, checkout], check=True)
    what = f"git+file://{checkout}" if source == "git" else checkout
    if source == "sdist":
        python("-m", "build", "--sdist", "--outdir", "dist", checkout)
    elif source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", checkout)
    what = next(tmp_path.glob("dist/*"), what)
    python("-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", target, what)

    package = target / "torch_dnnl_norm"
    printed = python("-c", USE, PYTHONPATH=str(target)).strip()
    assert printed == f"{package / '__init__.py'} {torch.__version__} [[0.0], [1.0]]"
    assert (package / "py.typed").exists()
