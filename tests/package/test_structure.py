"""Imports point down, and one file names torch's private API."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import torch_dnnl_norm as dn
from torch_dnnl_norm._core import torch_private

from support import ROOT

PACKAGE = Path(dn.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
# From the bottom up. A part imports only itself, and parts of earlier rows.
LAYERS = [
    ["_core", "_lib"],
    ["_norm"],
    ["_batch_norm", "_group_norm", "_lrn", "_overlay"],
    ["_kinds"],
    ["functional", "primitives", "_sync", "_statistics", "_recompute", "_self_check"],
    ["_convert", "_backend"],
    ["_benchmark"],
    ["_stored"],
    ["__init__"],
    ["__main__"],
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}


def imported_by(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            for alias in node.names:
                places = f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base
                yield next((place for place in places if place in TREES), f"{base}.__init__")


def test_imports_point_down_and_form_no_cycle():
    graph = {module: set(imported_by(module)) for module in TREES}
    graphlib.TopologicalSorter(graph).prepare()
    for module, imports in graph.items():
        part = module.split(".")[1]
        for other in {name.split(".")[1] for name in imports} - {part}:
            assert HEIGHTS[other] < HEIGHTS[part], f"{module} imports {other}"


def test_no_function_imports_a_part_of_the_package():
    for module, tree in TREES.items():
        for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
            inner = [node for node in ast.walk(function) if isinstance(node, ast.ImportFrom)]
            assert not any(node.level for node in inner), f"{module}.{function.name}"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def our_own_names():
    names = {"_replace", "_fields", "_asdict", "_getframe"}  # Python documents these.
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(getattr(node, "id", None) or node.attr)
    return names


def private_names_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = f"{getattr(node, 'module', None) or ''}.{alias.name}"
                yield from (path for part in path.split(".") if is_private(part))


def test_one_file_names_torchs_private_api_and_one_each_operator():
    ours = our_own_names()
    for module, tree in TREES.items():
        foreign = set(private_names_in(tree)) - ours
        if module.endswith(("_norm.ops", "_lrn.ops", "_recompute.compact")):
            foreign = {name for name in foreign if not hasattr(dn._core.library.ops, name)}
        assert bool(foreign) == (module == torch_private.__name__), f"{module} names {foreign}"


def python(code):
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_neither_importing_nor_training_loads_dynamo():
    python("""
import sys, torch, torch_dnnl_norm as dn
model = dn.convert(torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.ReLU()))
model(torch.randn(4, 3)).sum().backward()
assert dn.report(model, torch.randn(4, 3))[0].activation == "relu" and dn.__version__
assert "torch._dynamo" not in sys.modules
""")


def test_a_missing_private_name_disables_only_its_feature():
    python("""
import pytest, torch
del torch._C._autograd._saved_tensors_hooks_is_enabled
del torch._TorchCompileInductorWrapper, torch._assert_async
import torch_dnnl_norm as dn
model = dn.convert(torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.ReLU()))
model(torch.randn(4, 3)).sum().backward()
with pytest.raises(RuntimeError, match="needs .*_is_enabled for recompute, but torch .* lacks it"):
    dn.recompute().__enter__()
""")


@pytest.mark.parametrize("name", torch_private._NAMES)
def test_this_torch_has_each_private_name(name):
    assert getattr(torch_private, name) is not None
