"""Guards the running statistics of any BatchNorm layer, by undoing what should not count.

The guard copies the statistics before each call of the layer, and afterwards puts back those that
should not have changed. It wraps the call itself. A pair of hooks would have to pass the copies
from one to the other, which Dynamo does not allow within a checkpoint.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import torch_private
from .._core.routing import is_exporting, is_transformed
from .._overlay import Reduced, change_setting
from .freezing import keep_mode
from .replacements import StatisticsSetting

_COUNTER = "num_batches_tracked"
_NAMES = "running_mean", "running_var", _COUNTER


def _is_rerun(like: Tensor) -> Tensor:
    """Whether a checkpoint is rerunning forward. Both kinds do so within a backward pass."""
    return like.new_full((), torch_private.current_backward_pass() != -1, dtype=torch.bool)


# A compiled graph would keep the answer from when it was traced. As an operator, it is asked anew.
_LIBRARY = torch.library.Library("dnnl_norm_guard", "FRAGMENT")
_LIBRARY.define("is_rerun(Tensor like) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
_LIBRARY.impl("is_rerun", _is_rerun, "CompositeExplicitAutograd")


class Snapshot:
    """A layer's running statistics and counter, from before a call."""

    def __init__(self, layer: nn.Module) -> None:
        self.buffers = {name: t for name in _NAMES if (t := getattr(layer, name)) is not None}
        self.before = {name: buffer.clone() for name, buffer in self.buffers.items()}
        self.is_cumulative = layer.momentum is None

    def undo_what_does_not_count(self) -> None:
        mean, var = self.buffers["running_mean"], self.buffers["running_var"]
        if is_exporting():
            rerun = mean.new_zeros((), dtype=torch.bool)
        elif torch.compiler.is_compiling():
            rerun = torch.ops.dnnl_norm_guard.is_rerun.default(self.before["running_mean"])
        else:
            rerun = _is_rerun(mean)
        spoiled = (mean - mean != var - var) | rerun  # Each side is 0 if finite, and else NaN.
        uncounted = rerun
        if self.is_cumulative:  # One counter weighs the next batch in every channel, so undo all.
            spoiled = uncounted = spoiled.any()
        # Stock saves the buffers for backward, so their versions must not change.
        is_traced = is_transformed()
        for name, buffer in self.buffers.items():
            if name == _COUNTER and is_exporting() and not self.is_cumulative:
                continue  # Nothing to undo, and quantization erases the counter's update.
            undone = uncounted.to(buffer.device) if name == _COUNTER else spoiled
            kept = torch.where(undone, self.before[name], buffer)
            (torch_private.unversioned(buffer) if is_traced else buffer.data).copy_(kept)


def updates_statistics(layer: nn.Module) -> bool:
    return layer.training and layer.running_mean is not None and layer.running_var is not None


class Guard(StatisticsSetting):
    key = "_dnnl_norm_guard"

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        return super().attributes(module) | {torch_private.CALL: call_guarded}

    def stored(self, module: nn.Module, reduced: Reduced) -> Reduced:
        return Reduced(rebuild_guarded, (reduced.make, reduced.arguments), reduced.state)

    def carry_over(self, layer: nn.Module, replacement: nn.Module) -> None:
        change_setting(replacement, Guard, self)


def call_guarded(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    keep_mode(layer)
    call = getattr(type(layer), torch_private.CALL)
    if not updates_statistics(layer) or any(isinstance(each, Proxy) for each in args):
        return call(layer, *args, **kwargs)
    snapshot = Snapshot(layer)
    try:
        return call(layer, *args, **kwargs)
    finally:  # A checkpoint's rerun ends with an exception, once it has all that it needs.
        snapshot.undo_what_does_not_count()


def rebuild_guarded(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """An empty guarded layer for pickle to fill."""
    change_setting(layer := make(*arguments), Guard, Guard())
    return layer
