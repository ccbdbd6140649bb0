"""Checks the CUDA kernels on a GPU, in stages that each have a time limit and a log.

A stage runs even if an earlier one failed. docs/cuda.md describes them.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# Each stage's seconds. What one leaves over goes to those after it.
QUICK = {"build": 130, "kernels": 60, "bench": 60, "memcheck": 60, "tests": 75, "sync": 65}
LONG = {"compile": 540, "bench-all": 540, "bench-inductor": 540, "racecheck": 540}
LIMITS = QUICK | LONG
GRACE = 4  # Seconds for an interrupted process to report what it has found.

KERNEL_TESTS = "tests/cuda/test_cuda_kernels.py"
COMPILES = "(compile or inductor)"

Command = list[str]


class Result(NamedTuple):
    stage: str
    verdict: str
    seconds: float
    tests: str


class Gpu:
    """Each stage's commands, which run side by side."""

    backend, marked = "cuda", "gpu"

    def __init__(self, out: Path, reuse: Path | None) -> None:
        self.out, self.reuse = out, reuse

    def build(self) -> list[Command]:
        reuse = [f"--reuse={self.reuse}"] if self.reuse else []
        return [[sys.executable, "tools/gpu_build.py", str(self.out / "build.zip"), *reuse]]

    def kernels(self) -> list[Command]:
        # The huge tensors stay in one process, which has the GPU's memory for one at a time.
        others = self.pytest(1, "tests/cuda", f"--ignore={KERNEL_TESTS}", "-k", f"not {COMPILES}")
        return others + self.pytest(4, KERNEL_TESTS)

    def bench(self) -> list[Command]:
        return self.benchmark("gpu", "--only", "bfloat16", "--skip", "torch.compile")

    def memcheck(self) -> list[Command]:
        return self.sanitize("memcheck", KERNEL_TESTS)

    def tests(self) -> list[Command]:
        elsewhere = (f"--ignore=tests/{folder}" for folder in ("cuda", "sync"))
        return self.pytest(12, *elsewhere, "-k", f"not {COMPILES}")

    def sync(self) -> list[Command]:
        return self.pytest(3, "tests/sync", "-k", f"not {COMPILES}")  # Each starts six ranks.

    def compile(self) -> list[Command]:
        return self.pytest(4, "-k", COMPILES)

    def bench_all(self) -> list[Command]:
        return self.benchmark("gpu", "lrn", "--skip", "torch.compile")

    def bench_inductor(self) -> list[Command]:
        return self.benchmark("gpu", "--only", "bfloat16")

    def racecheck(self) -> list[Command]:
        return self.sanitize("racecheck", KERNEL_TESTS, "-k", "float32 or bfloat16 or every_run")

    def shards(self, most: int) -> list[str]:
        count = min(most, os.cpu_count() or 1)
        return [f"{index}/{count}" for index in range(count)]

    def pytest(self, processes: int, *arguments: str) -> list[Command]:
        # After one illegal access, all that follows in that process fails too.
        options = ["-q", "--tb=short", "--maxfail=10", "-p", "no:cacheprovider", "-m", self.marked]
        start = ["env", "OMP_NUM_THREADS=2", sys.executable, "-m", "pytest", *options]
        return [
            [*start, f"--backend={self.backend}", f"--shard={shard}", *arguments]
            for shard in self.shards(processes)
        ]

    def sanitize(self, tool: str, *arguments: str) -> list[Command]:
        # Without torch's cache each tensor is an allocation of its own, with known bounds.
        sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
        sanitizer += [os.environ.get("COMPUTE_SANITIZER", "compute-sanitizer"), "--tool", tool]
        sanitizer += ["--error-exitcode", "1", "--report-api-errors", "no"]
        sanitizer += ["--kernel-name", "kns=dnnl_norm", "--target-processes", "all"]
        return [sanitizer + command for command in self.pytest(6, *arguments)]

    def benchmark(self, *arguments: str) -> list[Command]:
        return [[sys.executable, "-m", "benchmarks", *arguments, "--device=cuda"]]


class Rehearsal(Gpu):
    """The same commands with the emulator for a GPU, on one test each."""

    backend, marked = "cuda_emulated", "on_device"

    def build(self) -> list[Command]:
        return [[*self.emulated(), "pass"]]

    def shards(self, most: int) -> list[str]:
        return [f"0/{10**6}"]

    def sanitize(self, tool: str, *arguments: str) -> list[Command]:
        code = "import os, sys; library = emulation.build(sanitize=True); "
        code += "os.execvpe(sys.argv[1], sys.argv[1:], emulation.sanitizer_environment(library))"
        return [[*self.emulated(), code, *command] for command in self.pytest(1, *arguments)]

    def benchmark(self, *arguments: str) -> list[Command]:
        code = "from benchmarks.__main__ import main; main()"
        options = [*arguments, "--miniature", "--rounds=1", "--default-allocator"]
        return [[*self.emulated(), code, *options]]

    @staticmethod
    def emulated() -> Command:
        """Runs the Python code that follows it, with the emulator serving CPU tensors."""
        return ["env", f"PYTHONPATH={ROOT / 'tests'}", sys.executable, "-m", "support.emulation"]


def finish(processes: Sequence[subprocess.Popen], seconds: float) -> bool:
    """Waits for all of them, and says whether they ended in time."""
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
    return all(process.poll() is not None for process in processes)


def send(processes: Sequence[subprocess.Popen], number: int) -> None:
    """Signals each of them, and all that it has started."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def run_stage(stage: str, commands: Sequence[Command], seconds: float, log: Path) -> Result:
    began = time.monotonic()
    # This Python's own ninja comes first, as it would in an activated environment.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
    options = {"cwd": ROOT, "env": environment, "stderr": subprocess.STDOUT}
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(tempfile.TemporaryFile()) for _ in commands]
        processes: list[subprocess.Popen] = []
        try:
            for command, output in zip(commands, outputs, strict=True):
                started = subprocess.Popen(
                    command, stdout=output, start_new_session=True, **options
                )
                processes.append(started)
            if not (in_time := finish(processes, seconds)):
                send(processes, signal.SIGINT)
                finish(processes, GRACE)
        finally:
            send(processes, signal.SIGKILL)
            with log.open("wb") as file:
                for process, output in zip(processes, outputs, strict=False):
                    output.seek(0)
                    file.write(f"$ {' '.join(process.args)}\n".encode() + output.read() + b"\n")
        failed = not finish(processes, GRACE) or any(process.returncode for process in processes)

    counts = count_tests(log.read_text(errors="replace"))
    failed = failed or (bool(counts) and not counts["passed"])  # Skipping all shows nothing.
    verdict = "TIMED OUT" if not in_time else "FAILED" if failed else "passed"
    tests = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    return Result(stage, verdict, time.monotonic() - began, tests)


def count_tests(log: str) -> Counter[str]:
    """Adds up pytest's last lines."""
    counts: Counter[str] = Counter()
    for line in re.findall(r"^\d+ \w+.* in \d+\.\d+s\b", log, re.MULTILINE):
        for count, outcome in re.findall(r"(\d+) (passed|failed|skipped|error)", line):
            counts[outcome] += int(count)
    return counts


def run_stages(stages: dict[str, tuple[list[Command], float]], out: Path) -> bool:
    """Runs each stage's commands within its seconds, and says whether all passed."""
    out.mkdir(parents=True, exist_ok=True)
    rows, bad, deadline = [], [], time.monotonic()
    for stage, (commands, seconds) in stages.items():
        deadline, log = deadline + seconds, out / f"{stage}.log"
        result = run_stage(stage, commands, max(seconds, deadline - time.monotonic()), log)
        rows.append("{:<14} {:<10} {:4.0f} s  {}".format(*result).rstrip())
        (out / "summary.txt").write_text("\n".join([*rows, ""]))  # In case this run is cut short.
        if result.verdict != "passed":
            bad.append(stage)
            print(*log.read_text(errors="replace").splitlines()[-12:], sep="\n")
        print(rows[-1], flush=True)
    rows.append(f"NOT PASSED: {', '.join(bad)}" if bad else "All stages passed.")
    (out / "summary.txt").write_text("\n".join([*rows, ""]))
    print(f"\nSummary. The logs are in {out}", *rows, sep="\n")
    return not bad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", help=f"any of {', '.join(LIMITS)}. Default: the first {len(QUICK)}")
    add("--out", type=Path, default=ROOT / "out" / "gpu-check", help="the folder for the logs")
    add("--reuse", type=Path, help="an earlier run's build.zip. Default: the one in that folder")
    add("--patience", type=float, default=1, help="multiplies every time limit")
    add("--rehearse", action="store_true", help="try each command briefly, on the emulator")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(LIMITS):
        parser.error(f"no stage {sorted(unknown)}, only {', '.join(LIMITS)}")
    out = args.out.resolve()
    target = (Rehearsal if args.rehearse else Gpu)(out, args.reuse and args.reuse.resolve())
    stages = {
        stage: (getattr(target, stage.replace("-", "_"))(), LIMITS[stage] * args.patience)
        for stage in args.stages or QUICK
    }
    sys.exit(0 if run_stages(stages, out) else 1)


if __name__ == "__main__":
    main()
