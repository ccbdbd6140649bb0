"""BatchNorm over the batches of several processes."""

from .layer import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
