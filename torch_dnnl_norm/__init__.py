"""Fast, fused BatchNorm and LRN for PyTorch, with oneDNN's semantics."""

from . import _backend, functional
from ._convert import convert, report, revert
from ._enums import Algorithm, Flags, PropKind
from ._library import info
from ._modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, LocalResponseNorm

__all__ = [
    "Algorithm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Flags",
    "LocalResponseNorm",
    "PropKind",
    "convert",
    "functional",
    "info",
    "report",
    "revert",
]

_backend.register()
