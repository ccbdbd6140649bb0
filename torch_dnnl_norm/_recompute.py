"""Saves a BatchNorm output for backward as the recipe that rebuilds it."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakTensorKeyDictionary

from ._library import ops
from ._saved import Delegated, Hooks, Saved, Stored, Watch, is_plain

_autograd: Any = torch._C._autograd
_innermost_hooks = _autograd._top_saved_tensors_default_hooks


def recompute() -> contextlib.AbstractContextManager[None]:
    """Within this block, our BatchNorm layers' outputs are rebuilt in backward, not kept for it.

    Outputs, gradients and running statistics are the same bits as without it. Only the forward
    pass needs to be in the block, which applies to the thread that entered it. It does nothing to
    code that ``torch.compile`` has compiled.
    """
    # Dynamo can resume after a graph break in a nullcontext, and not in a generator.
    return contextlib.nullcontext() if is_dynamo_compiling() else _block()


@contextlib.contextmanager
def _block() -> Iterator[None]:
    if (
        is_dynamo_compiling()
        or current() is not None
        or not _autograd._saved_tensors_hooks_is_enabled()  # As under torch.func.grad.
    ):
        yield
        return
    with torch.autograd.graph.saved_tensors_hooks(Packer(_innermost_hooks(False)), _unpack):
        yield


def current() -> "Packer | None":
    """The block that a tensor saved now would go to. Autograd keeps its hooks per thread."""
    if is_dynamo_compiling():
        return None
    hooks: Any = _innermost_hooks(False)
    return hooks[0] if hooks is not None and type(hooks[0]) is Packer else None


@torch._disable_dynamo
def _unpack(saved: "Saved | _Rebuilt") -> Tensor:
    return saved.unpack()


class Packer:
    """The pack hook of one block. It keeps no activation alive: only autograd's nodes do."""

    def __init__(self, outer: Hooks | None) -> None:
        self.outer = outer
        self.recipes: weakref.WeakKeyDictionary[Any, _Recipe] = weakref.WeakKeyDictionary()
        self.kept = WeakTensorKeyDictionary()  # To weak references to a Saved.

    @torch._disable_dynamo
    def __call__(self, tensor: Tensor) -> "Saved | _Rebuilt":
        plain = is_plain(tensor)
        if plain and (recipe := self.recipes.get(tensor.untyped_storage())) is not None:
            sources = recipe.sources_for(tensor)
            if sources is not None:
                return _Rebuilt(tensor, recipe, sources)
        saved = Stored(tensor) if self.outer is None else Delegated(tensor, self.outer)
        if plain and tensor.dim() >= 2 and type(tensor) is Tensor:
            self.kept[tensor] = weakref.ref(saved)
        return saved

    @torch._disable_dynamo
    def offer(
        self,
        output: Tensor,
        stats: Tensor,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        *scalars: Any,
    ) -> None:
        """Notes how `output` was made, if what it was made from is kept for backward anyway.

        A rebuilt tensor does not count as kept, so one rebuild never leads to another.
        """
        if not (output.requires_grad and is_plain(output)):
            return
        sources = []
        for tensor in (input,) if residual is None else (input, residual):
            reference = self.kept.get(tensor)
            saved = reference and reference()
            if saved is None or saved.changed():
                return
            sources.append(reference)
        # Copies, since changing the bias before backward is legal.
        affine = [None if t is None else t.detach().flatten().clone() for t in (weight, bias)]
        recipe = _Recipe(output, sources, (*stats.unbind(), *affine), scalars)
        self.recipes[output.untyped_storage()] = recipe


class _Recipe:
    """The arguments of the apply phase that gave one output."""

    def __init__(
        self,
        output: Tensor,
        sources: list[weakref.ref[Saved]],
        vectors: tuple[Tensor | None, ...],
        scalars: tuple[Any, ...],
    ) -> None:
        self.watch, self.dtype, self.strides = Watch(output), output.dtype, output.stride()
        self.sources, self.vectors, self.scalars = sources, vectors, scalars
        self.readers = 0
        # For each running backward pass and stream: the output, and how many have yet to read it.
        self.shared: dict[Any, tuple[Tensor, int]] = {}

    def sources_for(self, view: Tensor) -> list[Any] | None:
        """The input and residual, if they still give the values that `view` has now."""
        sources = [reference() for reference in self.sources]
        stale = (
            view.dtype != self.dtype
            or view._version != self.watch.version
            or self.watch.changed()
            or any(source is None or source.changed() for source in sources)
        )
        return None if stale else sources

    def output(self, sources: list[Saved]) -> Tensor:
        """Rebuilds once for all readers, of which a loop over slices can make thousands."""
        task = torch._C._current_graph_task_id()
        if self.readers == 1 or task == -1:
            return self._apply(sources)
        device = self.watch.alias.device
        key = task, torch.cuda.current_stream(device) if device.type == "cuda" else None
        output, waiting = self.shared.pop(key, (None, self.readers))
        if output is None:
            output = self._apply(sources)
            # Some readers may have no part in this pass.
            forget = weakref.WeakMethod(self._forget)
            torch.autograd.Variable._execution_engine.queue_callback(
                lambda: (method := forget()) and method(key)
            )
        if waiting > 1:
            self.shared[key] = output, waiting - 1
        return output

    def _forget(self, key: Any) -> None:
        self.shared.pop(key, None)

    def _apply(self, sources: list[Saved]) -> Tensor:
        input, *addend = (source.borrow().detach() for source in sources)
        layer = *self.vectors[2:], addend[0].to(self.dtype) if addend else None, *self.scalars
        if input.stride() == self.strides:
            return ops._batch_norm_forward.default(input, *self.vectors[:2], *layer, False)[0]
        output = input.new_empty_strided(input.shape, self.strides)
        ops._batch_norm_forward_into.default(output, input, *self.vectors[:2], None, *layer, False)
        return output


class _Rebuilt:
    """Stands for an output, or a view of one, in the node that saved it."""

    def __init__(self, view: Tensor, recipe: _Recipe, sources: list[Saved]) -> None:
        self.geometry = view.shape, view.stride(), view.storage_offset()
        self.recipe, self.sources = recipe, sources
        recipe.readers += 1

    def unpack(self) -> Tensor:
        # Outer hooks may exist to make such a change legal, and a rebuild is right regardless.
        if self.recipe.watch.changed() and isinstance(self.sources[0], Stored):
            raise self.recipe.watch.error()
        return self.recipe.output(self.sources).as_strided(*self.geometry)
