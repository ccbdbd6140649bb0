"""oneDNN's primitive interface on tensors.

A tensor, or a meta tensor, serves as a memory descriptor, and the engine is the device of the
tensors given to `execute`. Primitives record no autograd graph.
"""

from ._batch_norm import BatchNormBackward, BatchNormForward, Relu
from ._lrn import LRNBackward, LRNForward

__all__ = ["BatchNormBackward", "BatchNormForward", "LRNBackward", "LRNForward", "Relu"]
