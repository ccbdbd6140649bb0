"""Where pickles of release 0.1.0 look for these."""

from ._core.library import Info, info

__all__ = ["Info", "info"]
