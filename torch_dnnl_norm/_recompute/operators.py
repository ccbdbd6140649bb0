"""What a call of a torch function means to a block: whether it is cheap, and what it may write."""

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import torch_private
from .._core.activations import SPELLINGS


class Cheap(enum.Enum):
    """Each draws no random number, and gives the same bits for the same operands."""

    PLAIN = enum.auto()
    CONCATENATION = enum.auto()
    CONVOLUTION = enum.auto()  # Cheap only at some sizes.
    TRANSPOSED_CONVOLUTION = enum.auto()


_ARITHMETIC = ("add", "sub", "mul", "div", "sigmoid", "tanh")
_METHODS = (
    *(form.format(name) for name in _ARITHMETIC for form in ("{}", "{}_")),
    *(f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv") for side in ("", "r", "i")),
    *("to", "type_as", "float", "double", "half", "bfloat16", "clone", "contiguous"),
)
_PLAIN = (
    *(getattr(torch, name) for name in _ARITHMETIC),
    *(getattr(Tensor, name) for name in _METHODS),
    *(getattr(Tensor, s.callee) if isinstance(s.callee, str) else s.callee for _, s in SPELLINGS),
    *(F.hardsigmoid, F.softplus, F.interpolate, F.pad, F.pixel_shuffle),
    *(F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
)
_TRANSPOSED = F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d
CHEAP: dict[Any, Cheap] = {
    **dict.fromkeys(_PLAIN, Cheap.PLAIN),
    **dict.fromkeys((torch.cat, torch.concat, torch.stack), Cheap.CONCATENATION),
    **dict.fromkeys((F.linear, F.conv1d, F.conv2d, F.conv3d), Cheap.CONVOLUTION),
    **dict.fromkeys(_TRANSPOSED, Cheap.TRANSPOSED_CONVOLUTION),
}
CONVOLUTIONS = Cheap.CONVOLUTION, Cheap.TRANSPOSED_CONVOLUTION

_AUGMENTED = "add sub mul truediv div floordiv mod pow and or xor lshift rshift matmul"
# Writes to its first argument, or hands out that memory to code that we cannot watch.
_WRITERS = {
    *(f"__i{name}__" for name in _AUGMENTED.split()),
    *("__setitem__", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__"),
}
# Gives an address, through which a kernel of the program's own may write.
POINTER = Tensor.data_ptr


@functools.lru_cache(maxsize=4096)
def _written_places(function: Any) -> Sequence[int | str]:
    if (places := torch_private.written_arguments(function)) is not None:
        # Within a block, ours are not allowed to overwrite their input.
        return () if function.__name__.split(".")[0].endswith("norm_eager") else places
    name = getattr(function, "__name__", "")
    is_in_place = name.endswith("_") and not name.endswith("__")
    return (0, "input", "tensor") if is_in_place or name in _WRITERS else ()


def written(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    places = _written_places(function)
    if kwargs:
        places = (*places, "out", 0, "input") if kwargs.get("inplace") else (*places, "out")
    if not places:
        return []
    given: dict[int | str, Any] = dict(enumerate(args)) | kwargs  # type: ignore[operator]
    return list(tensors_in([given.get(place) for place in places]))


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from tensors_in(value)
