"""The recompute block."""

import contextlib
import os
import warnings
from collections.abc import Iterator

from torch.compiler import is_dynamo_compiling

from .._core import pool, torch_private, watcher
from .._core.checks import check_flag
from .._core.routing import is_transformed
from . import compiling
from .ledger import Ledger
from .slots import Hooks

# The bytes below which a result is left alone, since deciding on it takes too long for the gain.
_SMALLEST_REBUILT = "DNNL_NORM_SMALLEST_REBUILT"
_DEFAULT_SMALLEST = 256 * 1024


@torch_private.never_compiled_alone
def recompute(*, convolutions: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within this block, cheap results are rebuilt in backward, and not kept for it.

    Those are the results of norms, pointwise operators, softmax, copies, concatenation, average
    pooling, upsampling and padding. Masks are kept as bits, and nothing is kept that no wanted
    gradient reads. Outputs, gradients and running statistics are the same bits as without it. Only
    the forward pass needs to be in the block, which applies to the thread that entered it, and to
    code that ``torch.compile`` compiles.

    Args:
        convolutions: If True, also rebuilds the convolutions and matrix products that enlarge their
            input at little cost. False is quicker, and holds more.
    """
    check_flag("convolutions", convolutions)
    return _block(convolutions)


def is_active() -> bool:
    """Whether this thread is in an eager block. It is False for code that Dynamo traces."""
    return not is_dynamo_compiling() and watcher.is_watching()


@contextlib.contextmanager
@torch_private.never_compiled_alone
def _block(convolutions: bool) -> Iterator[None]:
    if is_dynamo_compiling():
        compiling.request_for_this_graph(convolutions)
        yield
        return
    if watcher.is_watching() or is_transformed() or not torch_private.allows_saved_hooks():
        yield
        return
    hooks = torch_private.innermost_saved_hooks(False)
    if hooks is not None and torch_private.checkpoint_of(hooks[0]) is not None:
        yield  # A checkpoint keeps nothing as it is.
        return
    smallest = _smallest_rebuilt()
    with pool.scope(), compiling.requested(convolutions):
        if not watcher.IS_BUILT:
            warnings.warn(
                "recompute saves memory only in compiled code here, because torch_dnnl_norm was "
                "built without Python's headers. Install them (python3-dev), and build it again.",
                stacklevel=3,
            )
            yield
            return
        with contextlib.closing(Ledger(convolutions, hooks and Hooks(*hooks), smallest)):
            yield


def _smallest_rebuilt() -> int:
    text = os.environ.get(_SMALLEST_REBUILT) or str(_DEFAULT_SMALLEST)
    if not text.isdecimal():
        raise ValueError(f"{_SMALLEST_REBUILT} must be a number of bytes, but is {text!r}")
    return min(int(text), 2**62)
