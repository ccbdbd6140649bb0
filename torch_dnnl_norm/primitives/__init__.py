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
