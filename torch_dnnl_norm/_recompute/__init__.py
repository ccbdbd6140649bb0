"""Training in less memory: the results of cheap operators are rebuilt in backward."""

from .block import recompute
from .compiling import MARKER, Marking

__all__ = ["MARKER", "Marking", "recompute"]
