"""Writes a GroupNorm or InstanceNorm layer into a torch.fx graph as standard operators."""

from typing import Any

import torch.nn.functional as F
from torch import nn

from .._core import torch_private
from .._norm.epilogue import NO_EPILOGUE, Epilogue
from .._norm.fx import attribute, or_else
from .arguments import NO_MODULATION, Modulation, groups_of
from .reference import modulate_and_finish


def trace_layer(
    layer: Any, input: Any, epilogue: Epilogue = NO_EPILOGUE, modulation: Modulation = NO_MODULATION
) -> Any:
    """The graph reads the layer's mode and buffers when it runs, not now."""
    groups = groups_of(layer)
    if isinstance(layer, nn.GroupNorm):
        z = F.group_norm(input, layer.num_groups, groups.weight, groups.bias, groups.eps)
    else:
        rank = torch_private.unbatched_rank(layer)
        fits = (input.dim() == rank) | (input.dim() == rank + 1)
        torch_private.traceable_assert(fits, f"expected {rank}D or {rank + 1}D input")
        buffers = "running_mean", "running_var", "num_batches_tracked"  # All, for the state dict.
        mean, var, _ = (attribute(layer, name, input) for name in buffers)
        uses_input = attribute(layer, "training", input) if layer.track_running_stats else True
        batch = input.reshape((-1,) + input.shape[-rank:])  # noqa: RUF005
        settings = uses_input, groups.momentum, groups.eps
        z = F.instance_norm(batch, mean, var, groups.weight, groups.bias, *settings)
    scale = or_else(modulation.scale, lambda: z.new_ones(z.shape[:2]))
    shift = or_else(modulation.shift, lambda: z.new_zeros(z.shape[:2]))
    residual = or_else(epilogue.residual, lambda: z.new_zeros(()))
    z = modulate_and_finish(z, scale, shift, residual, epilogue.activation, epilogue.slope)
    return z if isinstance(layer, nn.GroupNorm) else z.reshape(input.shape)
