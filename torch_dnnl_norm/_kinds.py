"""The table of the kinds of norm that we have kernels for.

The converter, the compile backend, `recompute`, `report` and the self-check all read it.
docs/architecture.md has the steps to add a kind.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._batch_norm import ops as batch_norm
from ._batch_norm.modules import FusedBatchNorm
from ._core.torch_private import BatchNormBase, InstanceNormBase, Overload
from ._group_norm import ops as group_norm
from ._group_norm.modules import FusedInstanceNorm, GroupNorm
from ._lrn import ops as lrn
from ._lrn.modules import LocalResponseNorm
from ._norm.ops import FORWARDS

# The tensors that a norm's function may take beside its input, by their names there.
STATISTICS, PARAMETERS = ("running_mean", "running_var"), ("weight", "bias")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class NormKind:
    name: str
    stock_layer: type[nn.Module]  # The base class of stock's modules, and so of ours too.
    our_layer: type[nn.Module]
    function: Callable[..., Tensor]  # In torch.nn.functional.
    builtin: Callable[..., Tensor] | None = None  # Its namesake in torch, with ATen's arguments.
    # Our differentiable operator. It takes the function's arguments, then any epilogue's, and then
    # any scale and shift.
    operator: Overload
    kernel_operators: tuple[Overload, ...]  # What that calls beneath autograd to make its output.
    # Takes the function's arguments. Whether the operator takes them too, and does as stock does.
    accepts: Callable[..., bool]
    example: Callable[[int], Mapping[str, object]]  # Settings that suit so many channels.
    takes_epilogue: bool = True  # A residual and an activation.
    takes_modulation: bool = False  # A scale and a shift for each channel of each sample.
    updates_if: str | None = None  # The flag under which it updates its running statistics.
    saves_statistics: bool = False  # Stock's autograd saves the running statistics themselves.
    follows_layout: bool = True  # Stock's output is channels-last if its input is.

    @functools.cached_property
    def defaults(self) -> dict[str, object]:
        """Each argument of the function, in order, with its default."""
        return {name: p.default for name, p in inspect.signature(self.function).parameters.items()}


BATCH_NORM = NormKind(
    name="BatchNorm",
    stock_layer=BatchNormBase,
    our_layer=FusedBatchNorm,
    function=F.batch_norm,
    builtin=torch.batch_norm,
    operator=batch_norm.PUBLIC.default,
    kernel_operators=FORWARDS,
    accepts=batch_norm.accepts,
    example=lambda channels: {"running_mean": None, "running_var": None, "training": True},
    updates_if="training",
    saves_statistics=True,
)
GROUP_NORM = NormKind(
    name="GroupNorm",
    stock_layer=nn.GroupNorm,
    our_layer=GroupNorm,
    function=F.group_norm,
    builtin=torch.group_norm,
    operator=group_norm.GROUP_NORM.default,
    kernel_operators=FORWARDS,
    accepts=group_norm.accepts_group_norm,
    example=lambda channels: {"num_groups": math.gcd(channels, 5)},
    takes_modulation=True,
    follows_layout=False,
)
INSTANCE_NORM = NormKind(
    name="InstanceNorm",
    stock_layer=InstanceNormBase,
    our_layer=FusedInstanceNorm,
    function=F.instance_norm,
    builtin=torch.instance_norm,
    operator=group_norm.INSTANCE_NORM.default,
    kernel_operators=FORWARDS,
    accepts=group_norm.accepts_instance_norm,
    example=lambda channels: {},
    takes_modulation=True,
    updates_if="use_input_stats",
    follows_layout=False,
)
LRN = NormKind(
    name="LRN",
    stock_layer=nn.LocalResponseNorm,
    our_layer=LocalResponseNorm,
    function=F.local_response_norm,
    operator=lrn.PUBLIC.default,
    kernel_operators=(lrn.FORWARD,),
    accepts=lrn.accepts,
    example=lambda channels: {"size": 3, "alpha": 0.5},
    takes_epilogue=False,
)
NORM_KINDS = BATCH_NORM, GROUP_NORM, INSTANCE_NORM, LRN

STOCK_LAYERS = tuple(kind.stock_layer for kind in NORM_KINDS)
OUR_LAYERS = tuple(kind.our_layer for kind in NORM_KINDS)
# These have an `activation` of their own.
OUR_FUSED_LAYERS = tuple(kind.our_layer for kind in NORM_KINDS if kind.takes_epilogue)


def kind_of(layer: nn.Module) -> NormKind | None:
    return next((kind for kind in NORM_KINDS if isinstance(layer, kind.stock_layer)), None)
