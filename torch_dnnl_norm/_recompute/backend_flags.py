"""Rebuilds a convolution or a matrix product under the flags that its forward call found."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda, cudnn, mkldnn

from .._core.stock_operators import aten
from .kept import Call


class _Flag(NamedTuple):
    get: Callable[[], object]
    set: Callable[[Any], object]


def _attribute(owner: object, name: str) -> _Flag:
    return _Flag(partial(getattr, owner, name), partial(setattr, owner, name))


def _precision(owner: object) -> _Flag:
    """One that is "none" reads as its parent's value, and must go on following that."""
    flag = _attribute(owner, "fp32_precision")

    def set_precision(value: object) -> None:
        flag.set("none")
        if flag.get() != value:
            flag.set(value)

    return _Flag(flag.get, set_precision)


# What chooses a product's algorithm and precision on each device. They are the whole process's.
_FLAGS = {
    "cpu": (
        *(_attribute(mkldnn, name) for name in ("enabled", "deterministic")),
        *(_precision(getattr(mkldnn, name)) for name in ("conv", "matmul")),
    ),
    "cuda": (
        *(_attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
        *(
            _attribute(cuda.matmul, f"allow_{t}_reduced_precision_reduction")
            for t in ("fp16", "bf16")
        ),
        _attribute(cuda.matmul, "allow_fp16_accumulation"),
        *(_precision(getattr(*each)) for each in ((cudnn, "conv"), (cuda, "matmul"))),
        _Flag(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    ),
}


def is_repeatable(product: aten.Overload, device: torch.device) -> bool:
    """In benchmark mode cuDNN times its algorithms anew on each thread, and so in backward."""
    is_convolution = aten.name_of(product) == "convolution"
    return not (is_convolution and device.type == "cuda" and cudnn.enabled and cudnn.benchmark)


def under_present_flags(call: Call, device: torch.device) -> Call:
    flags = _FLAGS[device.type]
    return partial(_call_under, call, flags, [flag.get() for flag in flags])


def _call_under(
    call: Call, flags: Sequence[_Flag], values: Sequence[object], operands: Sequence[Tensor]
) -> Tensor:
    """Sets only the flags that have changed since, which is seldom any."""
    with contextlib.ExitStack() as stack:
        for flag, then in zip(flags, values, strict=True):
            if (now := flag.get()) != then:
                stack.callback(flag.set, now)
                flag.set(then)
        return call(operands)
