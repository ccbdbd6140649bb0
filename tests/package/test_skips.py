"""In CI, a test that lacks a package or nvcc fails."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT

TESTS = """
import pytest

def test_package():
    pytest.importorskip("no_such_package")

@pytest.mark.skipif(True, reason="needs nvcc")
def test_compiler():
    pass

def test_hardware():
    pytest.skip("needs two GPUs")
"""


@pytest.mark.parametrize(
    ("ci", "summary"), [("true", "1 failed, 1 skipped, 2 errors"), ("", "4 skipped")]
)
def test_only_ci_fails_and_only_for_what_it_could_install(ci, summary, tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_all.py").write_text("import pytest\npytest.importorskip('no_such_package')")
    environment = os.environ | {"CI": ci, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(f"{summary} in"), done.stdout
