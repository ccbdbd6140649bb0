"""For tests of recompute, which must show that they reached a rebuild."""

import contextlib
import os
from unittest import mock

from torch_dnnl_norm._recompute.kept import Recipe

SMALLEST = "DNNL_NORM_SMALLEST_REBUILT"


@contextlib.contextmanager
def counting_rebuilds():
    """Tensors of any size are rebuilt within this. It gives a list that grows with each one."""
    rebuilds, load = [], Recipe.load

    def counted(recipe):
        rebuilds.append(None)
        return load(recipe)

    with mock.patch.object(Recipe, "load", counted), mock.patch.dict(os.environ, {SMALLEST: "0"}):
        yield rebuilds
