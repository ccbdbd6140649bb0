"""Guards the running statistics of any BatchNorm layer, by undoing what should not count.

The guard wraps each call of the layer. Hooks would do, but they could pass nothing to each other
within a compiled checkpoint.
"""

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
    """Both kinds of checkpointing rerun forward from within a backward pass."""
    return like.new_full((), torch_private.current_backward_pass() != -1, dtype=torch.bool)


# As an operator, it is asked each time that a compiled graph runs, which may be in a checkpoint.
_LIBRARY = torch.library.Library("dnnl_norm_guard", "FRAGMENT")
_LIBRARY.define("is_rerun(Tensor like) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
_LIBRARY.impl("is_rerun", _is_rerun, "CompositeExplicitAutograd")


class Snapshot:
    """A layer's running statistics and counter, from before a call."""

    def __init__(self, layer: Any) -> None:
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
        if self.is_cumulative:  # The one counter sets every channel's next share.
            spoiled = uncounted = spoiled.any()
        # Stock saves the buffers for backward, so their versions must not change.
        is_traced = is_transformed()
        for name, buffer in self.buffers.items():
            if name == _COUNTER and is_exporting() and not self.is_cumulative:
                continue  # Nothing to undo, and quantization erases the counter's update.
            undone = uncounted.to(buffer.device) if name == _COUNTER else spoiled
            kept = torch.where(undone, self.before[name], buffer)
            (torch_private.unversioned(buffer) if is_traced else buffer.data).copy_(kept)


def updates_statistics(layer: Any) -> bool:
    return layer.training and layer.running_mean is not None and layer.running_var is not None


class Guard(StatisticsSetting):
    key = "_dnnl_norm_guard"

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        return super().attributes(module) | {torch_private.CALL: call_guarded}

    def stored(self, module: nn.Module, reduced: Reduced) -> Reduced:
        return Reduced(rebuild_guarded, reduced[:2], reduced.state)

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


def rebuild_guarded(make: Any, arguments: tuple[Any, ...]) -> nn.Module:
    """An empty guarded layer for pickle to fill."""
    change_setting(layer := make(*arguments), Guard, Guard())
    return layer
