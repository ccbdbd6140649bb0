"""The script that checks a GPU. Time on one is scarce, so it must not be the script that fails."""

import os
import re
import subprocess
import sys

import pytest
from filelock import FileLock

from tools import gpu_build, gpu_check

from support import ROOT


def python(code):
    return [sys.executable, "-c", code]


@pytest.mark.emulator
def test_rehearsal(tmp_path):
    command = [sys.executable, "tools/gpu_check.py", "--rehearse", "--patience=10"]
    done = subprocess.run([*command, f"--out={tmp_path}"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    *rows, verdict = (tmp_path / "summary.txt").read_text().splitlines()
    assert verdict == "All stages passed."
    assert [row.split()[:2] for row in rows] == [[stage, "passed"] for stage in gpu_check.QUICK]
    assert re.findall(r"(\d+) passed", "\n".join(rows)) == ["2", "1", "1", "1"]
    assert len(list(tmp_path.iterdir())) < 8  # On a GPU, build.zip makes eight.
    tables = (tmp_path / "bench.log").read_text()
    assert "BatchNorm + add + ReLU, bfloat16" in tables and "bfloat16 autocast" in tables
    assert "float32" not in tables


def test_the_quick_stages_fit_in_eight_minutes():
    assert sum(seconds + gpu_check.GRACE for seconds in gpu_check.QUICK.values()) <= 8 * 60


def test_every_stage_runs_and_is_reported_whatever_came_before(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE", 1)
    lock = tmp_path / "lock"
    # It ignores the interrupt, and has a child that would hold the lock for good.
    stubborn = ["sh", "-c", f"trap '' INT; echo stuck; flock {lock} sleep 999 & wait"]
    stages = {
        "hangs": ([stubborn], 2),
        "fails": ([python("print('3 passed in 0.1s')"), python("exit('1 failed in 0.2s')")], 60),
        "missing": ([["env", "no-such-program"]], 60),
        "skips": ([python("print('4 skipped in 0.1s')")], 60),
        "works": ([python("print('5 passed, 1 skipped in 61.0s (0:01:01)')")] * 2, 60),
    }
    assert not gpu_check.run_stages(stages, tmp_path)
    rows = (tmp_path / "summary.txt").read_text().splitlines()
    verdicts = [row[15:25].strip() for row in rows[:-1]]
    assert verdicts == ["TIMED OUT", "FAILED", "FAILED", "FAILED", "passed"]
    assert rows[1].endswith("3 passed, 1 failed") and rows[4].endswith("10 passed, 2 skipped")
    assert rows[-1] == "NOT PASSED: hangs, fails, missing, skips"
    assert "\nstuck" in (tmp_path / "hangs.log").read_text()
    with FileLock(lock, timeout=60):
        pass


@pytest.mark.parametrize("date", [0, 2**33], ids=["1970", "2242"])
def test_a_build_of_any_date_is_kept_and_reused(date, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr(gpu_build, "LIBRARIES", tmp_path / "_lib")
    library = gpu_build.LIBRARIES / "cuda.so"
    library.parent.mkdir()
    library.write_text("kernels")
    os.utime(library, (date, date))
    gpu_build.pack(tmp_path / "build.zip")
    library.unlink()
    assert gpu_build.unpack(tmp_path / "build.zip") and library.read_text() == "kernels"


def test_shards_divide_the_tests():
    def collected(*options):
        command = [sys.executable, "-m", "pytest", "-q", "--collect-only", __file__, *options]
        lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
        return [line for line in lines if "::" in line]

    first, second = collected("--shard=0/2"), collected("--shard=1/2")
    assert first and second and sorted(first + second) == sorted(collected())
