"""What a user could change to gain more."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._convert import report
from .._convert.reports import USE_RECOMPUTE
from . import makers
from .allocations import HeldTensor
from .steps import Inputs, tensors_in


def about_fusing(converted: nn.Module, inputs: Inputs) -> tuple[str, ...]:
    """A sentence if nothing was converted or nothing was fused, with the commonest reason."""
    try:
        layers = report(converted, *inputs[0], **inputs[1])
    except RuntimeError:  # That run has no gradients, which some models cannot do without.
        layers = report(converted)
    if not layers:
        return (f"The model has no norm layer that we have kernels for. {USE_RECOMPUTE}",)
    any_converted = any(layer.converted for layer in layers)
    blocked = [layer for layer in layers if layer.converted == any_converted]
    if any(layer.reason is None or layer.residual for layer in blocked):
        return ()
    [(reason, count)] = collections.Counter(layer.reason for layer in blocked).most_common(1)
    example = next(layer.name for layer in blocked if layer.reason == reason) or "the model"
    which = example if count == 1 else f"{example} and {count - 1} more"
    why = f"For {which}: {reason}. dn.report lists every layer."
    if any_converted:
        return (f"Nothing was fused. {why}",)
    return (f"No layer runs on our kernels. {why} {USE_RECOMPUTE}",)


def about_wide_layers(held: Sequence[HeldTensor]) -> tuple[str, ...]:
    """A sentence if wide layers made most of what `recompute` holds."""
    total = sum(tensor.size for tensor in held)
    wide = sum(tensor.size for tensor in held if makers.is_wide_layer(tensor.maker))
    if 2 * wide <= total:
        return ()
    return (
        f"Wide layers made {wide / total:.0%} of what recompute holds, and it does not run those "
        "again. Activation checkpointing does: it would save more memory, and take more time.",
    )


class Layout(NamedTuple):
    """Channels-last for tensors of one rank."""

    rank: int
    format: torch.memory_format

    def lacks(self, tensor: Tensor) -> bool:
        fits = tensor.dim() == self.rank and tensor.layout is torch.strided
        return fits and not tensor.is_contiguous(memory_format=self.format)

    def arrange(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.contiguous(memory_format=self.format) if self.lacks(value) else value
        if type(value) in (tuple, list):
            return type(value)(map(self.arrange, value))
        if type(value) is dict:
            return {name: self.arrange(each) for name, each in value.items()}
        return value

    def advice(self, gain: float) -> str:
        return (
            f"The converted model is {gain:.2f}x as fast in channels-last. To switch:\n"
            f"    model = model.to(memory_format={self.format})\n"
            f"    x = x.contiguous(memory_format={self.format})"
        )


_LAYOUTS = Layout(4, torch.channels_last), Layout(5, torch.channels_last_3d)


def untried_layout(model: nn.Module, inputs: Inputs) -> Layout | None:
    """Channels-last, if the model has convolutions and does not run in it already."""
    parameters = list(model.parameters())
    for layout in _LAYOUTS:
        has_filters = any(parameter.dim() == layout.rank for parameter in parameters)
        if has_filters and any(map(layout.lacks, [*parameters, *tensors_in(inputs)])):
            return layout
    return None
