"""The recompute block, and the hook through which autograd saves tensors within it."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakTensorKeyDictionary

from .._batch_norm.observer import Observer, current_observer
from .._batch_norm.ops import Transform
from .._core import pool, torch_private
from .recipes import Rebuilt, Recipe
from .saved import Delegated, Hooks, Saved, Stored, is_plain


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
        or current_observer() is not None
        or not torch_private.allows_saved_hooks()  # As under torch.func.grad.
    ):
        yield
        return
    packer = Packer(torch_private.innermost_saved_hooks(False))
    with pool.scope(), torch.autograd.graph.saved_tensors_hooks(packer, _unpack):
        yield


@torch_private.never_traced
def _unpack(saved: Saved | Rebuilt) -> Tensor:
    return saved.unpack()


class Packer(Observer):
    """The pack hook of one block. It keeps no activation alive: only autograd's nodes do."""

    def __init__(self, outer: Hooks | None) -> None:
        super().__init__()
        torch_private.hide_from_checkpointing(self, outer)
        self.outer = outer
        self.recipes: weakref.WeakKeyDictionary[Any, Recipe] = weakref.WeakKeyDictionary()
        self.kept = WeakTensorKeyDictionary()  # To weak references to a Saved.

    @torch_private.never_traced
    def __call__(self, tensor: Tensor) -> Saved | Rebuilt:
        plain = is_plain(tensor)
        if plain and (recipe := self.recipes.get(tensor.untyped_storage())) is not None:
            sources = recipe.sources_for(tensor)
            if sources is not None:
                return Rebuilt(tensor, recipe, sources)
        saved = Stored(tensor) if self.outer is None else Delegated(tensor, self.outer)
        if plain and tensor.dim() >= 2 and type(tensor) is Tensor:
            self.kept[tensor] = weakref.ref(saved)
        return saved

    @torch_private.never_traced
    def offer(self, output: Tensor, input: Tensor, stats: Tensor, transform: Transform) -> None:
        """Notes how `output` was made, if what it was made from is kept for backward anyway.

        A rebuilt tensor does not count as kept, so one rebuild never leads to another.
        """
        if not (output.requires_grad and is_plain(output)):
            return
        sources, residual = [], transform.epilogue.residual
        for tensor in (input,) if residual is None else (input, residual):
            reference = self.kept.get(tensor)
            saved = reference and reference()
            if saved is None or saved.changed():
                return
            sources.append(reference)
        self.recipes[output.untyped_storage()] = Recipe(output, sources, stats, transform)
