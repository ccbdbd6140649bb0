"""Tells users what converting would do for their own model."""

from .comparison import benchmark
from .results import Benchmark, Row

__all__ = ["Benchmark", "Row", "benchmark"]
