"""Describes the operators that made the tensors which are held for backward."""

import collections
import math
import re
from collections.abc import Sequence

from .._core.torch_private import ProfiledCall
from .allocations import HeldTensor

# A layer is wide if each of its outputs takes at least this many multiply-adds.
_LEAST_WIDTH = 128


def _public_name(maker: ProfiledCall | None) -> str:
    """`aten::relu_` is `relu`, and `dnnl_norm::_batch_norm_eager` is `batch_norm`."""
    if maker is None:
        return "other"
    name = maker.name.rpartition("::")[2].strip("_").removesuffix("_eager")
    return name.removesuffix("_with_indices")


def bytes_by_operator(held: Sequence[HeldTensor]) -> tuple[tuple[str, int], ...]:
    totals: collections.Counter[str] = collections.Counter()
    for tensor in held:
        totals[_public_name(tensor.maker)] += tensor.size
    return tuple(totals.most_common())


def is_wide_layer(maker: ProfiledCall | None) -> bool:
    if maker is None or len(maker.shapes) < 2:
        return False
    name, (first, second, *_) = _public_name(maker), maker.shapes
    if re.fullmatch(r"conv(olution|(_transpose)?\dd)", name):
        return math.prod(second[1:]) >= _LEAST_WIDTH
    if name in ("addmm", "baddbmm"):  # These take their bias first.
        return second[-1] >= _LEAST_WIDTH
    return name in ("linear", "matmul", "mm", "bmm") and first[-1] >= _LEAST_WIDTH
