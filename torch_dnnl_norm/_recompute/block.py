"""The recompute block."""

import contextlib
from collections.abc import Iterator

import torch
from torch.compiler import is_dynamo_compiling

from .._core import pool, torch_private
from .._core.checks import check_flag
from .._core.routing import is_transformed
from .._norm.observer import current_observer
from .compiling import marking
from .packing import Packer, Slot
from .watching import Watching


def recompute(*, convolutions: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within this block, cheap results are rebuilt in backward, and not kept for it.

    Those are the results of our norms, and of adds, products, concatenations, activations, average
    pooling, upsampling, padding and casts. Outputs, gradients and running statistics are the same
    bits as without it. Only the forward pass needs to be in the block, which applies to the thread
    that entered it, and to code that ``torch.compile`` compiles.

    Args:
        convolutions: If True, also rebuilds the convolutions and linear layers that enlarge their
            input at little cost. False is quicker, and holds more.
    """
    check_flag("convolutions", convolutions)
    # Dynamo can resume after a graph break in a mode, and not in a generator.
    return marking(convolutions) if is_dynamo_compiling() else _block(convolutions)


@contextlib.contextmanager
def _block(convolutions: bool) -> Iterator[None]:
    if is_dynamo_compiling():
        with marking(convolutions):
            yield
        return
    if current_observer() is not None or is_transformed() or not torch_private.allows_saved_hooks():
        yield
        return
    outer = torch_private.innermost_saved_hooks(False)
    if outer is not None and torch_private.checkpoint_of(outer[0]) is not None:
        yield  # It keeps nothing as it is.
        return
    packer = Packer(outer)
    hooks = torch.autograd.graph.saved_tensors_hooks(packer, Slot.unpack)
    with pool.scope():
        try:
            with hooks, Watching(convolutions, packer):
                yield
        finally:
            packer.end()
