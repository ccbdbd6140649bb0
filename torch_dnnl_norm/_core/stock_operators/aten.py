"""What ATen's overloads write, what they cost, and what their backward reads.

Eager and compiled `recompute` both decide from this table. To make one more operator cheap, add its
name to `_CHEAP`.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

from .. import torch_private

Overload: TypeAlias = torch_private.Overload


class Cheap(enum.Enum):
    """Each draws no random number, and gives the same bits whenever it gets the same operands."""

    PLAIN = enum.auto()
    CONCATENATION = enum.auto()
    PRODUCT = enum.auto()  # A convolution or a matrix product, which is cheap only at some sizes.


# Of an operator with several results, the first is the one that is worth rebuilding.
_CHEAP = {
    Cheap.PLAIN: (
        # These are pointwise, but torch does not tag them so in every version.
        "celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu "
        "log_sigmoid_forward masked_fill mish _prelu_kernel softplus softshrink threshold "
        # Copies and casts.
        "channel_shuffle clone flip pixel_shuffle pixel_unshuffle repeat roll _to_copy tril triu "
        "convert_element_type _unsafe_index _unsafe_view "
        # Padding, pooling and upsampling.
        "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
        "replication_pad2d replication_pad3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d "
        "avg_pool3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d "
        "upsample_nearest2d upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact1d "
        "_upsample_nearest_exact2d _upsample_nearest_exact3d "
        # Norms and softmax.
        "cudnn_batch_norm _fused_rms_norm native_batch_norm _native_batch_norm_legit "
        "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training "
        "native_group_norm native_layer_norm _log_softmax _safe_softmax _softmax"
    ),
    Cheap.CONCATENATION: "cat stack",
    Cheap.PRODUCT: "addmm baddbmm bmm convolution mm",
}
_CHEAP_BY_NAME = {name: cheap for cheap, names in _CHEAP.items() for name in names.split()}
# The places of a product's two factors among its arguments.
_FACTORS = {"addmm": (1, 2), "baddbmm": (1, 2)}
# Stock's batch norms and a few others write to these, though their schemas do not say so.
_WRITTEN_IN_SECRET = {"running_mean", "running_var", "noise", "dropout_state", "reserve"}


def name_of(overload: Overload) -> str:
    """Such as "add" for `aten.add.Tensor`, and "add_" for its in-place form."""
    return overload.overloadpacket.__name__


def is_view(overload: Overload) -> bool:
    """Whether its result shares the memory of its first argument, whatever its schema says."""
    return overload.is_view or name_of(overload) == "_unsafe_view"


def forward_of(overload: Overload) -> Overload | None:
    """Such as `aten.convolution.default` for `aten.convolution_backward.default`."""
    name, is_backward, rest = name_of(overload).rpartition("_backward")
    packet = getattr(torch.ops.aten, name, None) if is_backward and not rest else None
    return getattr(packet, "default", None)


def written_arguments(overload: Overload) -> list[str]:
    """The names of the arguments that `overload` may write to."""
    declared = torch_private.declared_writes(overload)
    names = torch_private.argument_names(overload)
    return [name for name in names if name in declared or name in _WRITTEN_IN_SECRET]


def reshapes_in_place(overload: Overload) -> bool:
    """Whether it changes the shape or the strides of its first argument, as `transpose_` does."""
    return torch.Tag.inplace_view in overload.tags


def in_place_form(overload: Overload) -> Overload | None:
    """Such as `aten.add_.Tensor` for `aten.add.Tensor`, if that is pointwise and has one."""
    if torch.Tag.pointwise not in overload.tags:
        return None
    packet = getattr(torch.ops.aten, f"{name_of(overload)}_", None)
    twin: Overload | None = getattr(packet, overload.__name__.partition(".")[2], None)
    names = torch_private.argument_names
    return twin if twin is not None and names(twin) == names(overload) else None


@functools.cache
def cheapness(overload: Overload) -> Cheap | None:
    """How `overload` is cheap, if it is. An in-place form is as cheap as its functional one."""
    if overload.namespace not in ("aten", "prims"):  # Anyone may tag an operator of their own.
        return None
    name, tags = name_of(overload), overload.tags
    writes = set(torch_private.declared_writes(overload)) - _WRITTEN_IN_SECRET
    if torch.Tag.nondeterministic_seeded in tags or writes - {"self"}:
        return None
    if (cheap := _CHEAP_BY_NAME.get(name.removesuffix("_"))) is not None:
        return None if writes and cheap is not Cheap.PLAIN else cheap
    if writes:
        packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
        tags = [
            *tags,
            *getattr(getattr(packet, overload.__name__.partition(".")[2], 0), "tags", ()),
        ]
    return Cheap.PLAIN if torch.Tag.pointwise in tags else None


def factors_of(overload: Overload) -> tuple[int, int]:
    """The places of a product's input and weight among its arguments."""
    return _FACTORS.get(name_of(overload), (0, 1))


def multiply_adds(
    overload: Overload,
    input: Sequence[int],
    weight: Sequence[int],
    output: Sequence[int],
    is_transposed: bool,
) -> int:
    """The work of a product, from the shapes of its tensors."""
    if name_of(overload) != "convolution":
        return math.prod(output) * input[-1]
    # The weight's first axis is the output's channels, or the input's if it is transposed.
    return math.prod(input if is_transposed else output) * math.prod(weight[1:])


def draws_a_mask(overload: Overload) -> bool:
    """Whether its result holds only zeros and ones, as the noise of dropout does at first."""
    return name_of(overload) in ("bernoulli", "bernoulli_")


class Read(enum.Enum):
    """How little of a saved tensor an operator's backward reads."""

    SHAPE = enum.auto()  # Only its shape and strides.
    NOT_BLOCKED = enum.auto()  # Only where it is positive or NaN.
    POSITIVE = enum.auto()  # Only where it is positive.
    PLACE_IN_WINDOW = enum.auto()  # Indices, which each point into their own pooling window.


RESULT = "result"
_ONLY_SHAPE = (
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d "
    "avg_pool3d gather max_pool2d_with_indices max_pool3d_with_indices reflection_pad1d "
    "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d"
)
# By the operator, and the saved tensor: an argument's name, or RESULT.
_READS = {
    **{(name, "self"): Read.SHAPE for name in _ONLY_SHAPE.split()},
    ("relu", RESULT): Read.NOT_BLOCKED,
    ("relu_", RESULT): Read.NOT_BLOCKED,
    ("leaky_relu", "self"): Read.POSITIVE,
    ("leaky_relu_", RESULT): Read.POSITIVE,
    ("max_pool2d_with_indices", RESULT): Read.PLACE_IN_WINDOW,
    ("max_pool3d_with_indices", RESULT): Read.PLACE_IN_WINDOW,
}
# These read their input only for their weight's gradient, or in training mode.
_LINEAR_IN_INPUT = {"convolution", "native_batch_norm"}


def saves_more_than_it_reads(overload: Overload) -> bool:
    name = name_of(overload)
    return name in _LINEAR_IN_INPUT or any(name == each for each, _ in _READS)


def backward_reads(overload: Overload, saved: str, is_frozen: bool) -> Read | None:
    """None if backward needs the values of the tensor that is `saved`.

    A call `is_frozen` if its weight needs no gradient, and it is not in training mode.
    """
    name = name_of(overload)
    if is_frozen and saved == "input" and name in _LINEAR_IN_INPUT:
        return Read.SHAPE
    return _READS.get((name, saved))
