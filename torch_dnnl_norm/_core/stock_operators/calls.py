"""What stock's functions and tensor methods do to their operands, as a program calls them.

The converter asks so that a norm can wait while such a call runs, and the compile backend so that
it can move a norm past one. Both assume the worst of any call that is not here. The norms,
activations and adds that fuse have tables of their own. `aten` describes the operators beneath.
"""

import enum
import functools
import inspect
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

# The attributes and methods of a tensor that depend on neither its values nor its strides.
METADATA = "shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_cpu", "size", "dim", "numel"
# Each gives back the tensor itself if that has the dtype and the device already.
CASTS = "to", "type", "type_as"


class Effect(enum.Enum):
    """No call with one of these changes a mode, or writes to an operand but as it says here.

    That holds unless the call is given `out`, or an `inplace` that is true.
    """

    MAKES = enum.auto()  # A tensor that it returns is new.
    READS = enum.auto()  # Its result may be an operand, a view of one, or no tensor at all.
    WRITES = enum.auto()  # It overwrites its first operand, and returns that.


class Facts(NamedTuple):
    effect: Effect
    # It computes the same from any strides, and returns no view. It may return its first operand.
    any_layout: bool = False
    # With some arguments it only copies an operand, and a compiler then uses the operand instead.
    may_only_copy: bool = False


# A name stands for the tensor method, and for the functions in torch, F and operator that have it.
_NAMES = {
    Facts(Effect.MAKES, any_layout=True): (
        "add sub mul truediv mean conv2d max_pool2d avg_pool2d adaptive_avg_pool2d interpolate "
        "sigmoid hardsigmoid"
    ),
    Facts(Effect.MAKES, any_layout=True, may_only_copy=True): "cat concat pad",
    Facts(Effect.MAKES): (
        # Pointwise.
        "neg abs div floordiv mod square sqrt rsqrt exp log sin cos tanh clamp where softplus "
        "eq ne lt le gt ge "
        # Reductions.
        "sum var std amax amin max min argmax cumsum softmax log_softmax "
        # Layers.
        "linear matmul bmm conv1d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
        "layer_norm max_pool1d max_pool3d avg_pool1d avg_pool3d adaptive_max_pool2d "
        "adaptive_avg_pool1d adaptive_avg_pool3d grid_sample scaled_dot_product_attention "
        "cross_entropy mse_loss "
        # Others.
        "new_empty new_zeros zeros_like ones_like flip"
    ),
    Facts(Effect.READS, may_only_copy=True): "clone pow repeat roll stack",
    Facts(Effect.READS, any_layout=True): "dropout dropout2d",
    Facts(Effect.READS): (
        "view view_as reshape reshape_as flatten unflatten permute transpose movedim t squeeze "
        "unsqueeze expand expand_as getitem narrow select chunk split unbind unfold detach einsum "
        "pixel_shuffle pixel_unshuffle contiguous to type type_as float double half bfloat16 "
        "dropout1d dropout3d stride is_contiguous item"
    ),
    Facts(Effect.WRITES, any_layout=True): "add_ iadd mul_ imul",
}


def _spellings(name: str) -> Iterator[object]:
    if hasattr(torch.Tensor, name):
        yield name
    for namespace in torch, F, operator:
        if inspect.isroutine(function := getattr(namespace, name, None)):
            yield function


# By the function, or by the name of the tensor method.
FACTS: dict[object, Facts] = {
    callee: facts
    for facts, names in _NAMES.items()
    for name in names.split()
    for callee in _spellings(name)
}


@functools.cache
def place_of_inplace(function: object) -> int | None:
    """The position of its parameter `inplace`, if it has one."""
    names = list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    return names.index("inplace") if "inplace" in names else None


def never_writing(effect: Effect) -> list[object]:
    """The callees with this effect, less those that can be told to work in place."""
    found = (callee for callee, facts in FACTS.items() if facts.effect is effect)
    return [callee for callee in found if place_of_inplace(callee) is None]
