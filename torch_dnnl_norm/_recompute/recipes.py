"""Saves a BatchNorm output for backward as the recipe that rebuilds it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .._batch_norm import ops
from .._batch_norm.arguments import Epilogue
from .._core import torch_private
from .saved import Saved, Stored, Watch


class Recipe:
    """The arguments of the apply phase that gave one output."""

    def __init__(
        self,
        output: Tensor,
        sources: list[weakref.ref[Saved]],
        stats: Tensor,
        transform: ops.Transform,
    ) -> None:
        self.watch, self.dtype, self.strides = Watch(output), output.dtype, output.stride()
        self.sources, self.stats = sources, stats
        # Copies, since changing the bias before backward is legal.
        self.weight, self.bias = (
            None if t is None else t.detach().flatten().clone() for t in transform[:2]
        )
        self.mask = None if transform.mask is None else transform.mask.clone()
        self.eps, (_, self.activation, self.slope) = transform.eps, transform.epilogue
        if isinstance(self.slope, Tensor):
            self.slope = self.slope.detach().flatten().clone()
        self.readers = 0
        # For each running backward pass and stream: the output, and how many have yet to read it.
        self.shared: dict[Any, tuple[Tensor, int]] = {}

    def sources_for(self, view: Tensor) -> list[Any] | None:
        """The input and residual, if they still give the values that `view` has now."""
        sources = [reference() for reference in self.sources]
        stale = (
            view.dtype != self.dtype
            or torch_private.version_of(view) != self.watch.version
            or self.watch.changed()
            or any(source is None or source.changed() for source in sources)
        )
        return None if stale else sources

    def output(self, sources: list[Saved]) -> Tensor:
        """Rebuilds once for all readers, of which a loop over slices can make thousands."""
        task = torch_private.current_backward_pass()
        if self.readers == 1 or task == -1:
            return self._apply(sources)
        device = self.watch.alias.device
        key = task, torch.cuda.current_stream(device) if device.type == "cuda" else None
        output, waiting = self.shared.pop(key, (None, self.readers))
        if output is None:
            output = self._apply(sources)
            # Some readers may have no part in this pass.
            forget = weakref.WeakMethod(self._forget)
            torch_private.after_backward(lambda: (method := forget()) and method(key))
        if waiting > 1:
            self.shared[key] = output, waiting - 1
        return output

    def _forget(self, key: Any) -> None:
        self.shared.pop(key, None)

    def _apply(self, sources: list[Saved]) -> Tensor:
        input, *addend = (source.borrow().detach() for source in sources)
        residual = addend[0].to(self.dtype) if addend else None
        epilogue = Epilogue(residual, self.activation, self.slope)
        transform = ops.Transform(self.weight, self.bias, self.eps, epilogue, self.mask)
        relaid = input.stride() != self.strides  # By an outer hook.
        into = input.new_empty_strided(input.shape, self.strides) if relaid else None
        mean, variance = self.stats.unbind()
        return ops.forward(input, mean, variance, transform, for_backward=False, into=into).output


class Rebuilt:
    """Stands for an output, or a view of one, in the node that saved it."""

    def __init__(self, view: Tensor, recipe: Recipe, sources: list[Saved]) -> None:
        self.geometry = view.shape, view.stride(), view.storage_offset()
        self.recipe, self.sources = recipe, sources
        recipe.readers += 1

    def unpack(self) -> Tensor:
        # Outer hooks may exist to make such a change legal, and a rebuild is right regardless.
        if self.recipe.watch.changed() and isinstance(self.sources[0], Stored):
            raise self.recipe.watch.error()
        return self.recipe.output(self.sources).as_strided(*self.geometry)
