"""An x86-64 CPU without AVX. This needs Debian's qemu-user."""

import os
import subprocess
import sys

from support import ROOT

WITHOUT_AVX = """
import pytest, sys, torch_dnnl_norm as dn
assert dn.info().cpu_isa == "default"
selection = "test_every_fusion and relu6 or test_every_kernel and 0.75 or test_half_types"
files = ["tests/batch_norm/test_batch_norm.py", "tests/lrn/test_lrn.py"]
sys.exit(pytest.main(["-q", "--backend=default", "-k", selection, *files]))
"""


def test_baseline_kernels_on_a_cpu_without_avx():
    # OpenBLAS may have been told to use this machine's instructions.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    command = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable, "-c", WITHOUT_AVX]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
