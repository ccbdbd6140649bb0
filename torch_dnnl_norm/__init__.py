"""Fast, fused BatchNorm and LRN for PyTorch, with oneDNN's semantics."""

from . import _backend, functional, primitives
from ._convert import convert, report, revert
from ._enums import Algorithm, Flags, PropKind
from ._library import info
from ._modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, LocalResponseNorm
from ._recompute import recompute
from ._sync import SyncBatchNorm

__all__ = [
    "Algorithm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Flags",
    "LocalResponseNorm",
    "PropKind",
    "SyncBatchNorm",
    "convert",
    "functional",
    "info",
    "primitives",
    "recompute",
    "report",
    "revert",
]

# Pickles name a class by its module. Naming the public one leaves the private files free to move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__

_backend.register()
