"""oneDNN's primitive interface on tensors.

A tensor, or a meta tensor, serves as a memory descriptor, and the engine is the device of the
tensors given to `execute`. Primitives record no autograd graph.
"""

from ._base import Relu
from ._batch_norm import (
    BatchNormBackward,
    BatchNormBackwardResult,
    BatchNormForward,
    BatchNormForwardResult,
)
from ._lrn import LRNBackward, LRNForward, LRNForwardResult

__all__ = [
    "BatchNormBackward",
    "BatchNormBackwardResult",
    "BatchNormForward",
    "BatchNormForwardResult",
    "LRNBackward",
    "LRNForward",
    "LRNForwardResult",
    "Relu",
]

# New pickles name this module. Those of 0.1.0 name `_batch_norm` and `_lrn`, which must stay.
for _name in __all__:
    globals()[_name].__module__ = __name__
