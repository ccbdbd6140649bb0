"""Importing the package, and the code in its examples and documents."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_dnnl_norm as dn
from torch_dnnl_norm._core import library as _library

from support import ROOT

SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
DOCUMENTS = [
    p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if SAMPLE.search(p.read_text())
]


def python(*arguments, cwd=ROOT, **environment):
    environment = os.environ | {"PYTHONPATH": str(cwd)} | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("isa", _library.usable_cpu_isas())
def test_torchs_switch_selects_the_instruction_set(isa):
    assert f"cpu_isa='{isa}'" in python("-m", "torch_dnnl_norm", ATEN_CPU_CAPABILITY=isa).stdout


def test_changed_torch_names_the_rebuild_command(tmp_path):
    shutil.copytree(Path(dn.__file__).parent, tmp_path / "torch_dnnl_norm")
    (tmp_path / "torch_dnnl_norm/_lib/torch_version.txt").write_text("2.0.0")
    error = python("-c", "import torch_dnnl_norm", cwd=tmp_path).stderr
    assert re.search(r"ImportError: .*torch 2\.0\.0.*\n.*pip install --force-reinstall", error)


def test_nothing_else_is_public():
    assert {name for name in vars(dn) if not name.startswith("_")} == set(dn.__all__)


@pytest.mark.parametrize(
    "script,options,expected",
    [
        ("primitives_step", [], "shift: relative error"),
        ("alexnet", ["--batch", 1], r"stock LRN: loss (\d+\.\d\d).*\nour LRN: loss \1"),
        (
            "train_digits",
            ["--epochs", 6, "--plot", "{folder}/loss.png"],
            r"(?s)6 fused with an activation, 2 with.*\nrecompute .*fused: test accuracy (9|100)",
        ),
    ],
    ids=["primitives_step", "alexnet", "train_digits"],
)
def test_examples(script, options, expected, tmp_path):
    for module in ("sklearn", "matplotlib") if script == "train_digits" else ():
        pytest.importorskip(module)
    result = python(f"examples/{script}.py", *(str(o).format(folder=tmp_path) for o in options))
    assert result.returncode == 0, result.stderr
    assert re.search(expected, result.stdout), result.stdout


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda path: path.name)
def test_code_samples_run(document, tmp_path, monkeypatch):
    """A page's samples run in order, as one program."""
    code = "\n".join(SAMPLE.findall(document.read_text()))
    for module in re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sample.py").write_text(code)  # TorchScript reads the source back.
    exec(compile(code, tmp_path / "sample.py", "exec"), {"__name__": "__main__"})
    torch.compiler.reset()
