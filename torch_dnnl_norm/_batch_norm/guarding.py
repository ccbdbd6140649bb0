"""Guards the running statistics of any BatchNorm layer, by undoing what should not count.

A guarded layer has a subclass of its own class, which wraps each call. Hooks would do, but they
could pass nothing to each other within a compiled checkpoint.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import torch_private
from .._core.copying import IN_PORTABLE_PICKLES, deep_copy
from .._core.routing import is_exporting

_NAMES = "running_mean", "running_var", "num_batches_tracked"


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
        self.layer = layer
        self.buffers = {name: t for name in _NAMES if (t := getattr(layer, name)) is not None}
        self.before = {name: buffer.clone() for name, buffer in self.buffers.items()}
        self.after = self.buffers
        # Stock saves the buffers for backward, so their versions must not change. An exporter
        # cannot trace a write that leaves them alone, so there the layer works on the copies.
        self.swapped = is_exporting() and not torch.compiler.is_dynamo_compiling()
        if self.swapped:
            self.before, self.after = self.after, self.before
            vars(layer)[torch_private.BUFFERS].update(self.after)

    def undo_what_does_not_count(self) -> None:
        if self.swapped:
            vars(self.layer)[torch_private.BUFFERS].update(self.buffers)
        mean, var = self.after["running_mean"], self.after["running_var"]
        if exporting := is_exporting():
            rerun = mean.new_zeros((), dtype=torch.bool)
        elif torch.compiler.is_compiling():
            rerun = torch.ops.dnnl_norm_guard.is_rerun.default(self.before["running_mean"])
        else:
            rerun = _is_rerun(mean)
        spoiled = (mean - mean != var - var) | rerun  # Each side is 0 if finite, and else NaN.
        for name, buffer in self.buffers.items():
            undone = rerun.to(buffer.device) if name == "num_batches_tracked" else spoiled
            kept = torch.where(undone, self.before[name], self.after[name])
            (buffer if exporting or torch.jit.is_tracing() else buffer.data).copy_(kept)


def updates_statistics(layer: Any) -> bool:
    return layer.training and layer.running_mean is not None and layer.running_var is not None


class Guarded:
    """The first base of a guarded layer's class. The second is the class that it had."""

    def __init_subclass__(cls, *, guarding: bool = False, **options: Any) -> None:
        if not guarding:  # A library that registers its subclasses should not meet ours.
            super().__init_subclass__(**options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = super()
        if not updates_statistics(self) or any(isinstance(each, Proxy) for each in args):
            return layer.__call__(*args, **kwargs)
        snapshot = Snapshot(self)
        try:
            return layer.__call__(*args, **kwargs)
        finally:  # A checkpoint's rerun ends with an exception, once it has all that it needs.
            snapshot.undo_what_does_not_count()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not is_guarded_class(type(self)):
            return super().__reduce_ex__(protocol)
        unguarded: Any = object.__new__(type(self).__bases__[1])
        unguarded.__dict__ = vars(self)
        make, arguments, *rest = reduced = unguarded.__reduce_ex__(max(protocol, 2))
        if self in IN_PORTABLE_PICKLES:
            return object.__new__, arguments[:1], *rest
        return (rebuild_guarded, (make, arguments), *reduced[2:])


@functools.cache
def guarded_class(cls: type) -> Any:
    # With that module, torch.fx keeps a stock layer as a leaf, and so keeps its guard.
    namespace: dict[str, Any] = {"__module__": cls.__module__, "__doc__": cls.__doc__}
    if not hasattr(cls, "__deepcopy__"):  # Copies would otherwise go the way of pickles.
        namespace["__deepcopy__"] = deep_copy
    return type(cls)(cls.__name__, (Guarded, cls), namespace, guarding=True)


def is_guarded_class(cls: type) -> bool:
    return cls.__bases__[0] is Guarded


def rebuild_guarded(make: Any, arguments: tuple[Any, ...]) -> nn.Module:
    """An empty guarded layer for pickle to fill. Pickles name this, so it must not move."""
    layer = make(*arguments)
    cls: type = type(layer)
    layer.__class__ = guarded_class(cls)
    return layer
