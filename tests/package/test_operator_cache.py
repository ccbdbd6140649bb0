"""The build on first import, with a one-line source in place of the operator layer."""

import ctypes
import errno
import fcntl
import multiprocessing
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch

from torch_dnnl_norm._core import operator_build, operator_cache

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
FORK = multiprocessing.get_context("fork")
SOURCE = 'extern "C" __attribute__((visibility("default"))) int answer() {{ return {}; }}\n'
# It logs each link. While the file `hang` exists, it writes half a library and then waits. If the
# file `pause` exists, it takes that, and waits for the file `resume`.
COMPILER = """#!/bin/sh
case "$*" in *-shared*|*-bundle*)
  echo >> "{folder}/links"
  if [ -e "{folder}/hang" ]; then
    for last; do :; done
    echo half > "$last" && touch "{folder}/hanging" && exec sleep 120
  fi
  if mv "{folder}/pause" "{folder}/paused" 2>/dev/null; then
    until [ -e "{folder}/resume" ]; do sleep 0.05; done
  fi
esac
exec c++ "$@"
"""


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    folder = tmp_path / "the package"
    for part in "ops", "python":
        (folder / "csrc" / part).mkdir(parents=True)
    (folder / "csrc/ops/answer.cpp").write_text(SOURCE.format(42))
    compiler = tmp_path / "g++"
    compiler.write_text(COMPILER.format(folder=tmp_path))
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "the cache"))
    return folder


def answer(libraries):
    return ctypes.CDLL(str(operator_cache.obtain(libraries))).answer()


def cached():
    return [path for path in operator_cache.cache_folder().glob("*") if path.suffix != ".lock"]


def test_eight_ranks_build_once_and_write_only_to_the_cache(
    libraries, tmp_path, capfd, monkeypatch
):
    def dates():
        return {path: path.stat().st_mtime_ns for path in [libraries, *libraries.rglob("*")]}

    def rank():
        start.wait()
        answers.put(answer(libraries))

    before, start, answers = dates(), FORK.Barrier(8), FORK.Queue()
    ranks = [FORK.Process(target=rank) for _ in range(8)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    printed = capfd.readouterr()
    assert [process.exitcode for process in ranks] == [0] * 8, printed.err
    assert [answers.get() for _ in ranks] == [42] * 8
    assert (tmp_path / "links").read_text() == "\n"
    assert printed.out == "" and printed.err.count("\n") == 1
    assert f"compiling its operators for torch {torch.__version__}" in printed.err
    assert dates() == before and len(cached()) == 1

    monkeypatch.setenv("CXX", "no-compiler")
    assert answer(libraries) == 42 and capfd.readouterr().err == ""


def test_a_killed_build_leaves_nothing_in_the_way(libraries, tmp_path, monkeypatch):
    def rank():
        os.setsid()
        answer(libraries)

    (tmp_path / "ninja").symlink_to(shutil.which("false"))  # These builds do without it.
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "hang").touch()
    process = FORK.Process(target=rank)
    process.start()
    while not (tmp_path / "hanging").exists():
        assert process.is_alive()
        time.sleep(0.05)
    try:
        process.kill()  # Its builder lives on, as after an out-of-memory kill.
        process.join()
        assert [path.is_dir() for path in cached()] == [True]
        (tmp_path / "hang").unlink()
        assert answer(libraries) == 42
        assert cached() == [operator_cache.obtain(libraries)]
    finally:
        os.killpg(process.pid, signal.SIGKILL)


def test_two_machines_whose_locks_are_local_both_succeed(libraries, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    answers = FORK.Queue()
    slower = FORK.Process(target=lambda: answers.put(answer(libraries)))
    (tmp_path / "pause").touch()
    slower.start()
    try:
        while not (tmp_path / "paused").exists():
            assert slower.is_alive()
            time.sleep(0.05)
        library = operator_cache.obtain(libraries)
        inode = library.stat().st_ino
    finally:
        (tmp_path / "resume").touch()
        slower.join()
    assert slower.exitcode == 0 and answers.get() == answer(libraries) == 42
    assert cached() == [library] and library.stat().st_ino == inode


@pytest.fixture
def builds(libraries, monkeypatch):
    """Lists the builds, which call the compiler directly, to save the import of torch."""
    folders = []

    def run_builder(csrc, work):
        folders.append(work)
        library = f"{work}/{operator_build.file_name(csrc)}"
        command = ["c++", "-shared", "-fPIC", csrc / "ops/answer.cpp", "-o", library]
        subprocess.run(command, check=True)

    monkeypatch.setattr(operator_cache, "_run_builder", run_builder)
    return folders


@pytest.mark.filterwarnings("ignore:.*flock")
@pytest.mark.parametrize("error", ["ENOSYS", "ENOLCK", "EOPNOTSUPP", "EWOULDBLOCK"])
def test_it_builds_where_no_lock_can_be_had(libraries, builds, monkeypatch, error):
    def flock(*_):
        raise OSError(getattr(errno, error), error)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(operator_cache, "_LONGEST_WAIT_SECONDS", 0.1)
    assert answer(libraries) == answer(libraries) == 42 and len(builds) == 1


DAMAGE = {
    "emptied": lambda data: b"",
    "cut in half": lambda data: data[: len(data) // 2],
    "one byte short": lambda data: data[:-1],
    "a page of zeros": lambda data: data[:4096] + bytes(4096) + data[8192:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_library_is_built_again(libraries, builds, damage):
    library = operator_cache.obtain(libraries)
    library.write_bytes(damage(library.read_bytes()))
    library.with_suffix("").with_suffix(".00000000.so").write_bytes(b"another that is damaged")
    assert answer(libraries) == 42 and len(builds) == 2
    assert cached() == [operator_cache.obtain(libraries)]


@pytest.mark.parametrize(
    "source,cause",
    [
        ("#error too new for us\n", "too new for us"),
        ("int gone();\n" + SOURCE.format("gone()"), "gone"),
    ],
    ids=["does not compile", "does not load"],
)
def test_a_failed_build_names_the_cause_and_is_not_kept(libraries, source, cause):
    (libraries / "csrc/ops/answer.cpp").write_text(source)
    with pytest.raises(ImportError, match=f"(?s)failed to compile.*CXX.*{cause}"):
        operator_cache.obtain(libraries)
    assert cached() == []


def test_no_compiler_names_the_remedy(libraries, monkeypatch):
    monkeypatch.setenv("CXX", "no-compiler")
    with pytest.raises(ImportError, match=r"(?s)'no-compiler' was not found.*-m torch_dnnl_norm"):
        operator_cache.obtain(libraries)


def test_an_unwritable_cache_names_the_remedy(libraries, tmp_path):
    (tmp_path / "the cache").touch()
    with pytest.raises(ImportError, match="Set TORCH_EXTENSIONS_DIR"):
        operator_cache.obtain(libraries)


def test_the_name_follows_all_that_the_build_depends_on(libraries, tmp_path, monkeypatch):
    names = [operator_build.file_name(libraries / "csrc")]
    csrc = (libraries / "csrc").rename(tmp_path / "elsewhere")
    assert operator_build.file_name(csrc) == names[0]
    for change in (
        lambda: (csrc / "ops/answer.cpp").write_text(SOURCE.format(43)),
        lambda: (csrc / "ops/header.h").touch(),
        lambda: monkeypatch.setattr(torch, "__version__", "9.0.0+cpu"),
        lambda: monkeypatch.setattr(torch.version, "git_version", "0" * 40),
        lambda: monkeypatch.setattr(torch.version, "cuda", "9.0"),
        lambda: monkeypatch.setattr(torch, "compiled_with_cxx11_abi", lambda: False),
        lambda: monkeypatch.setattr("sysconfig.get_config_var", lambda name: ".another-python"),
        lambda: monkeypatch.setattr(operator_build, "_FLAGS", []),
    ):
        change()
        names.append(operator_build.file_name(csrc))
    assert len(set(names)) == len(names)
