"""Fast, fused BatchNorm, GroupNorm, InstanceNorm and LRN for PyTorch, with oneDNN's semantics."""

from . import _backend, _self_check, _stored, functional, primitives
from ._batch_norm.modules import BatchNorm1d, BatchNorm2d, BatchNorm3d
from ._benchmark import benchmark
from ._convert import convert, report, revert
from ._core import devices as _devices
from ._core.enums import Algorithm, Flags, PrimitiveKind, PropKind
from ._core.library import info
from ._core.pool import empty_cache
from ._group_norm.modules import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from ._lrn.modules import LocalResponseNorm
from ._recompute import recompute
from ._statistics import freeze, guard_statistics, unfreeze
from ._sync import SyncBatchNorm

__version__ = "0.4.0"

__all__ = [
    "Algorithm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Flags",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LocalResponseNorm",
    "PrimitiveKind",
    "PropKind",
    "SyncBatchNorm",
    "benchmark",
    "convert",
    "empty_cache",
    "freeze",
    "functional",
    "guard_statistics",
    "info",
    "primitives",
    "recompute",
    "report",
    "revert",
    "unfreeze",
]

_stored.settle(globals())
_stored.settle(vars(primitives))
_stored.keep_old_paths()
_devices.check_with(_self_check.find_problem)
_backend.register(__version__)
