"""Training in less memory: BatchNorm's outputs are rebuilt in backward."""

from .block import recompute

__all__ = ["recompute"]
