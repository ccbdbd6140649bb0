"""Derives, from a function's own source, a form of it in which norms can wait."""

from .compiler import derive, derived_function
from .expressions import RUN
from .rewrite import SUSPENDS

__all__ = ["RUN", "SUSPENDS", "derive", "derived_function"]
