"""Derives, from a function's own source, a form of it in which norms can wait."""

from .compiler import derive, derived_function
from .expressions import METADATA, RUN

__all__ = ["METADATA", "RUN", "derive", "derived_function"]
