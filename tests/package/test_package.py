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


@pytest.fixture
def libraries(tmp_path):
    """The folder of libraries in a copy of the package."""
    shutil.copytree(Path(dn.__file__).parent, tmp_path / "torch_dnnl_norm")
    return tmp_path / "torch_dnnl_norm/_lib"


def test_a_checkout_that_is_not_built_says_how_to_build_it(libraries, tmp_path):
    shutil.rmtree(libraries)
    error = python("-c", "import torch_dnnl_norm", cwd=tmp_path).stderr
    assert re.search(r"ImportError: .*not compiled.*make build.*\n.*pip install", error)


def test_the_torch_that_it_was_built_for_needs_no_compiler_and_no_cache(tmp_path):
    code = "import sys, torch_dnnl_norm; assert 'setuptools' not in sys.modules"
    done = python("-c", code, CXX="no-compiler", TORCH_EXTENSIONS_DIR=str(tmp_path))
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, "", [])


@pytest.mark.parametrize("fault", ["for another CUDA", "unloadable"])
def test_cuda_kernels_that_do_not_fit_leave_the_rest_working(libraries, tmp_path, fault):
    if fault == "unloadable" and not torch.version.cuda:
        pytest.skip("needs a torch with CUDA")
    major = torch.version.cuda.split(".")[0] if fault == "unloadable" else 9
    for built in libraries.glob("cuda.*"):
        built.unlink()
    (libraries / f"cuda.{major}.so").write_text("not a library")
    code = """if True:
        import torch, torch_dnnl_norm as dn
        assert dn.BatchNorm1d(1)(torch.tensor([[0.0], [4.0]])).round().tolist() == [[-1], [1]]
        assert not dn.info().cuda and not dn._core.devices.serves(torch.device("cuda", 0))
    """
    done = python("-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    cause = "cannot load its CUDA kernels" if fault == "unloadable" else "has kernels for CUDA 9"
    assert re.search(f"{cause}.* run on stock PyTorch", done.stderr)


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
def test_only_the_operator_layer_uses_torch_and_nothing_uses_openmp():
    def linkage(path):
        command = ["readelf", "--wide", "--dynamic", "--dyn-syms", path]
        return subprocess.check_output(command, text=True)

    kernels = [_library.find(f"cpu_{isa}") for isa in _library.usable_cpu_isas()]
    for path in _library.find("ops"), *kernels:
        uses_torch = re.search(r"libtorch|libc10|_ZNK?(?:3c10|2at|5torch)", linkage(path))
        assert bool(uses_torch) == (path not in kernels), path
        assert not re.search(r"lib[gi]?omp|\bomp_|GOMP_|__kmpc", linkage(path)), path


def test_nothing_else_is_public():
    assert {name for name in vars(dn) if not name.startswith("_")} == set(dn.__all__)


@pytest.mark.parametrize(
    "script,options,expected",
    [
        ("primitives_step", [], "shift: relative error"),
        ("padding", [], r"(?s)stock (\S+), masked (\S+)\n.*400: stock (?!\1)\S+, masked \2"),
        ("alexnet", ["--batch", 1], r"stock LRN: loss (\d+\.\d\d).*\nour LRN: loss \1"),
        (
            "train_digits",
            ["--epochs", 6, "--plot", "{folder}/loss.png"],
            r"(?s)6 fused with an activation, 2 with.*\nrecompute .*fused: test accuracy (9|100)"
            r".*recompute: test accuracy (9|100).* process memory \d+ MiB \(0\.",
        ),
        (
            "train_denoiser",
            ["--steps", 8, "--side", 96],
            r"(?s)7 fused with an activation.*stock: loss (\S+) to (0\.\d).*fused: loss \1 to \2"
            r".*recompute: loss \1 to \2.* process memory \d+ MiB \(0\.",
        ),
    ],
    ids=["primitives_step", "padding", "alexnet", "train_digits", "train_denoiser"],
)
def test_examples(script, options, expected, tmp_path):
    for module in ("sklearn", "matplotlib") if script == "train_digits" else ():
        pytest.importorskip(module)
    result = python(f"examples/{script}.py", *(str(o).format(folder=tmp_path) for o in options))
    assert result.returncode == 0, result.stderr
    assert re.search(expected, result.stdout), result.stdout


def test_the_lora_example():
    pytest.importorskip("peft")
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(
            "distilbert/distilgpt2", "config.json"
        )
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    result = python("examples/finetune_lora.py", "--steps", 2, "--tokens", 64)
    assert result.returncode == 0, result.stderr
    expected = r"(?s)stock: losses ([\d. ]+)\n.*recompute: losses \1\n.* MiB \(0\..*the same bits"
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
