"""Moves an existing model onto our kernels, by changing the classes of its modules."""

from .._sync import SyncBatchNorm
from .classes import rebuild
from .planning import convert, revert
from .reports import report
from .sync import synchronize

__all__ = ["convert", "rebuild", "report", "revert"]

SyncBatchNorm._synchronize = synchronize
