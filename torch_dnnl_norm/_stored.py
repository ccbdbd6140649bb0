"""The private names that pickles use. This module never moves, and loses no name.

A pickle names an object by its `__module__`. So each public object claims its public module, each
object below claims this one, and the files that define them are free to move.
"""

import sys
from types import ModuleType
from typing import Any

from ._benchmark import Benchmark, Row
from ._convert import rebuild
from ._convert.reports import Layer, Report
from ._core.library import Info
from ._statistics.freezing import StayInEval, rebuild_frozen
from ._statistics.guarding import rebuild_guarded
from ._sync.stand_ins import rebuild_stand_in

__all__ = [
    "Benchmark",
    "Info",
    "Layer",
    "Report",
    "Row",
    "StayInEval",
    "rebuild_frozen",
    "rebuild_guarded",
    "rebuild_stand_in",
]

# Where versions 1 and 2 of the format look for each name.
_OLD_PATHS = {
    "_batch_norm.freezing": "StayInEval",
    "_batch_norm.guarding": "rebuild_guarded",
    "_benchmark.comparison": "benchmark",
    "_benchmark.results": "Benchmark Row",
    "_convert": "convert revert",
    "_convert.planning": "convert revert",
    "_convert.reports": "Layer Report report",
    "_convert.statistics": "freeze guard_statistics unfreeze",
    "_core.library": "Info info",
    "_library": "Info info",
    "_recompute": "recompute",
    "_recompute.block": "recompute",
    "primitives._batch_norm": (
        "BatchNormBackward BatchNormBackwardResult BatchNormForward BatchNormForwardResult Relu"
    ),
    "primitives._lrn": "LRNBackward LRNForward LRNForwardResult",
}
_SETTLED: dict[str, Any] = {}


def settle(namespace: dict[str, Any]) -> None:
    """Has pickles name what a module exports by that module."""
    for name in namespace["__all__"]:
        if callable(value := namespace[name]):
            value.__module__, _SETTLED[name] = namespace["__name__"], value


def keep_old_paths() -> None:
    for path, names in _OLD_PATHS.items():
        path = f"{__package__}.{path}"
        module = sys.modules.setdefault(path, ModuleType(path))
        for name in names.split():
            vars(module).setdefault(name, _SETTLED[name])


settle(globals())
# Users allow this one by its documented name, to load with weights_only=True.
rebuild.__module__ = f"{__package__}._convert"
