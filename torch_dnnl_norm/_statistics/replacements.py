"""Carries a layer's settings over to the layer that another library's converter makes of it."""

import abc
from collections.abc import Iterator
from typing import Any

from torch import nn

from .._core.other_tools import SYNCHRONIZERS, calling_tool
from .._core.torch_private import BatchNormBase
from .._overlay import Setting, settings_of


class StatisticsSetting(Setting):
    def attributes(self, module: nn.Module) -> dict[str, Any]:
        return {"named_children": _named_children}

    @abc.abstractmethod
    def carry_over(self, layer: nn.Module, replacement: nn.Module) -> None: ...


def _named_children(layer: Any) -> Iterator[tuple[str, nn.Module]]:
    """Those converters ask for the children once they have made the new layer."""
    if (tool := calling_tool(SYNCHRONIZERS, 2)) is not None:
        others = (each for each in tool.f_locals.values() if isinstance(each, BatchNormBase))
        for other in others:
            if other is not layer and other.running_mean is layer.running_mean:
                for setting in settings_of(layer):
                    if isinstance(setting, StatisticsSetting):
                        setting.carry_over(layer, other)
    return type(layer).named_children(layer)
