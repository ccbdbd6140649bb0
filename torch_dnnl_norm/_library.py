"""Where pickles of release 0.1.0 look for `Info`."""

from ._core.library import Info

__all__ = ["Info"]
