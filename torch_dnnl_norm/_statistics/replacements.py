"""Carries a layer's settings over to the layer that another library's converter makes of it."""

import abc
from collections.abc import Iterator
from typing import Any

from torch import nn

from .._core.interpreter_tricks import modules_in
from .._core.other_tools import SYNCHRONIZERS, calling_tool
from .._core.torch_private import BatchNormBase
from .._overlay import Setting, settings_of


class StatisticsSetting(Setting):
    """A setting of a BatchNorm layer that survives `convert_sync_batchnorm`."""

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        return {"named_children": _named_children}

    @abc.abstractmethod
    def carry_over(self, layer: nn.Module, replacement: nn.Module) -> None:
        """Gives `replacement` the setting that `layer` has."""


def _named_children(layer: BatchNormBase) -> Iterator[tuple[str, nn.Module]]:
    """Such a converter makes the new layer, and then calls this to copy the old one's children."""
    if (tool := calling_tool(SYNCHRONIZERS, depth=2)) is not None:  # Above the Method's frame.
        others = (each for each in modules_in(tool) if isinstance(each, BatchNormBase))
        for other in others:
            if other is not layer and other.running_mean is layer.running_mean:
                for setting in settings_of(layer):
                    if isinstance(setting, StatisticsSetting):
                        setting.carry_over(layer, other)
    return type(layer).named_children(layer)
