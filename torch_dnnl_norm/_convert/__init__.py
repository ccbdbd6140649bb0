"""Moves an existing model onto our kernels, by running derived forms of its methods."""

from .conversions import rebuild
from .planning import convert, revert
from .reports import report

__all__ = ["convert", "rebuild", "report", "revert"]
