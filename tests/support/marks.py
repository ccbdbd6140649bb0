"""Parameters and conditions that many tests take."""

import pytest

from support.oracle import DTYPES, LAYOUTS

each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
