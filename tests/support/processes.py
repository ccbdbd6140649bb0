"""Runs a test's body in a process of its own, for what a process can do only once."""

import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path

from support import ROOT


def in_new_process(**environment):
    """Decorates a test that takes no arguments. Its file is imported again there."""

    def decorate(body):
        @functools.wraps(body)
        def test():
            path = Path(inspect.getfile(body))
            code = f"import {path.stem}; {path.stem}.{body.__name__}.__wrapped__()"
            paths = {"PYTHONPATH": os.pathsep.join(map(str, [path.parent, ROOT, ROOT / "tests"]))}
            env = os.environ | paths | environment
            done = subprocess.run([sys.executable, "-c", code], env=env, timeout=120)
            assert done.returncode == 0

        return test

    return decorate
