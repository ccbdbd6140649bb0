"""Settings for the running statistics of a model's BatchNorm layers, converted or not."""

from .models import freeze, guard_statistics, unfreeze

__all__ = ["freeze", "guard_statistics", "unfreeze"]
