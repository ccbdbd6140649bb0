"""`backend="dnnl_norm"` is found, installed or not, whatever is imported first."""

import re
import subprocess
import sys

import pytest

from support import ROOT

PROJECT = ROOT / "pyproject.toml"
# Dynamo sees these entry points and no others, however the package under test was installed.
PROGRAM = """
import importlib.metadata as metadata, sys, torch
real, group = metadata.entry_points, "torch_dynamo_backends"
ours = metadata.EntryPoints(metadata.EntryPoint(*entry, group) for entry in {entries}.items())
metadata.entry_points = lambda **query: ours if query.get("group") == group else real(**query)
{imports}
torch.compile(torch.nn.ReLU(), backend="dnnl_norm")
assert torch._dynamo.lookup_backend("dnnl_norm") is sys.modules["torch_dnnl_norm._backend"].backend
assert "dnnl_norm" in torch.compiler.list_backends()
"""
PACKAGE_FIRST = "import torch_dnnl_norm; assert 'torch._dynamo' not in sys.modules"
DYNAMO_FIRST = "torch.compiler.list_backends(); import torch_dnnl_norm"


@pytest.mark.parametrize(
    ("installed", "imports"),
    [
        pytest.param(False, PACKAGE_FIRST, id="checkout, package first"),
        pytest.param(False, DYNAMO_FIRST, id="checkout, Dynamo first"),
        pytest.param(True, PACKAGE_FIRST, id="installed, package first"),
        pytest.param(True, DYNAMO_FIRST, id="installed, Dynamo first"),
        pytest.param(True, "", id="installed, no import"),
    ],
)
def test_name_is_found(installed, imports):
    declared = re.search(r'torch_dynamo_backends\]\n(\w+) = "(.*)"', PROJECT.read_text())
    entries = dict([declared.groups()]) if installed else {}
    code = PROGRAM.format(entries=entries, imports=imports)
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
