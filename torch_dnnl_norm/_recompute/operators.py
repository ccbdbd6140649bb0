"""Describes each operator to the watcher, which asks when it first meets one."""

import enum
from typing import NamedTuple

import torch

from .._core import torch_private, watcher
from .._core.stock_operators import aten
from .._core.stock_operators.aten import Cheap, Overload
from .._core.torch_private import never_compiled_alone
from .._kinds import NORM_KINDS

# These find statistics. A rebuild gives those to the first, and so skips that work and any update.
_NORM_FORWARD = "dnnl_norm::_norm_forward"
_OUR_NORMS = {
    _NORM_FORWARD,
    *(f"dnnl_norm::_norm_{name}" for name in ("apply", "forward_into", "update")),
}
_OUR_KERNELS = {overload for kind in NORM_KINDS for overload in kind.kernel_operators}


class Role(enum.IntEnum):
    """What an operator means to the watcher. csrc/python/recompute/operator.h has the same list."""

    IGNORED = 0  # It only makes a view, or only calls other operators.
    KERNEL = 1
    OURS = 2  # It calls our kernels, and saves tensors through an autograd node of its own.
    EXPOSES = 3  # It lets code that we cannot watch reach its arguments.
    REPLACES_DATA = 4  # Torch calls it just before it assigns to a tensor's `.data`.


class Facts(NamedTuple):
    overload: Overload
    role: Role
    arguments: list[str]
    written: list[int]  # The places of the arguments that it may write.
    cheap: Cheap | None
    is_offered: bool  # It is cheap, or draws a mask.
    is_product: bool
    is_our_norm: bool
    saves_little: bool  # Its backward may need less than the tensors that it saves.
    # By their names and overloads' names: what a rebuild runs, and the in-place form of that.
    rebuilt_by: tuple[str, str] | None
    in_place_form: tuple[str, str] | None


@never_compiled_alone
def describe(name: str, overload_name: str) -> Facts:
    """`name` is one of ATen's or ours, such as "aten::add"."""
    namespace, _, base = name.partition("::")
    overload = getattr(getattr(getattr(torch.ops, namespace), base), overload_name or "default")
    role, arguments = _role(name, overload), torch_private.argument_names(overload)
    is_our_norm = name in _OUR_NORMS
    cheap = Cheap.PLAIN if is_our_norm or overload in _OUR_KERNELS else aten.cheapness(overload)
    rebuilt_by = (_NORM_FORWARD, "") if is_our_norm else (name, overload_name)
    has_in_place_form = cheap is not None and aten.in_place_form(overload) is not None
    return Facts(
        overload,
        role,
        arguments,
        written=[arguments.index(each) for each in aten.written_arguments(overload)],
        cheap=cheap,
        is_offered=cheap is not None or aten.draws_a_mask(overload),
        is_product=cheap is Cheap.PRODUCT,
        is_our_norm=is_our_norm,
        saves_little=role is Role.OURS or aten.saves_more_than_it_reads(overload),
        rebuilt_by=None if cheap is None else rebuilt_by,
        in_place_form=(f"{name}_", overload_name) if has_in_place_form else None,
    )


def _role(name: str, overload: Overload) -> Role:
    # A storage takes either our tripwire or copy-on-write. Where there are no tripwires, the call
    # of `resolve_neg` within `Tensor.numpy` is the only sign of it.
    if name == "aten::_lazy_clone" or (name == "aten::resolve_neg" and not watcher.HAS_TRIPWIRES):
        return Role.EXPOSES
    if name == "aten::_has_compatible_shallow_copy_type":
        return Role.REPLACES_DATA
    if torch_private.only_calls_other_operators(overload):
        return Role.IGNORED if overload.namespace == "aten" else Role.OURS
    return Role.IGNORED if overload.is_view else Role.KERNEL
