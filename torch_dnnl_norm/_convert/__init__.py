"""Moves an existing model onto our kernels, by changing the classes of its modules."""

from .._sync import SyncBatchNorm
from .classes import rebuild
from .planning import convert, revert
from .reports import report
from .statistics import freeze, guard_statistics, unfreeze
from .sync import synchronize

__all__ = ["convert", "freeze", "guard_statistics", "rebuild", "report", "revert", "unfreeze"]

SyncBatchNorm._synchronize = synchronize
