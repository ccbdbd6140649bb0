"""Tensor subclasses that only carry metadata along, so that the kernels may run beneath them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import torch_private

# By module and name, so that none of them has to be installed. A subclass may do more.
_CARRIERS = frozenset({("monai.data.meta_tensor", "MetaTensor")})


@torch_private.constant_when_traced
def is_carrier(cls: type) -> bool:
    return cls is not Tensor and (cls.__module__, cls.__name__) in _CARRIERS


def plain(x: Any) -> Any:
    return x.as_subclass(Tensor) if is_carrier(type(x)) else x


def carried(result: Tensor, carriers: Sequence[Tensor]) -> Tensor:
    """`result`, as a stock function of `carriers` would have returned it."""
    if not (carriers and torch_private.calls_subclasses()):
        return result
    cls = type(carriers[0])
    return cls.__torch_function__(_last, (cls,), (*carriers, result))


def _last(*arguments: Tensor) -> Tensor:
    """Not a closure over the result, since MONAI caches by function."""
    return arguments[-1]
