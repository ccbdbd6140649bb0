"""The synchronized phases in standard operators: for double backward, and without our kernels.

They exchange the same values as the kernels do, so ranks need not agree on which of them runs.
"""

from typing import Any

import torch
from torch import Tensor

from .._batch_norm.reference import masked_moments, only_where, spread, widen
from .._core.activations import activate
from .._norm.epilogue import Epilogue
from . import exchange
from .exchange import Peers


def _channel_sums(values: Tensor) -> Tensor:
    return values.sum([0, *range(2, values.dim())], dtype=torch.float64)


def _center(input: Tensor, mean: Tensor, mask: Tensor | None) -> Tensor:
    x = widen(input)
    rounded = mean.to(x.dtype)
    return only_where(x - spread(rounded, x) - spread(mean - rounded, x), mask)


def moments(input: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is not None:
        return torch.cat([mask.sum().double().view(1), *masked_moments(input.double(), mask)])
    if input.numel() == 0:
        return input.new_zeros(1 + 2 * input.size(1), dtype=torch.float64)
    variance, mean = torch.var_mean(input.double(), [0, *range(2, input.dim())], correction=0)
    return torch.cat([mean.new_full((1,), input.numel() // input.size(1)), mean, variance])


def merge(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The stats and count of all ranks together, with the same bits as csrc/common/merge.h."""
    channels = rows.size(1) // 2
    counts, means, variances = rows.split([1, channels, channels], 1)
    everyone = counts.sum()
    shares = counts / everyone.clamp(min=1)
    # Around the mean of a rank that has data, so that a large mean costs no accuracy.
    pivot = means.index_select(0, counts.argmax(0))[0]
    deviations = means - pivot
    offset = exchange.add_rows(shares * deviations)
    deviations = deviations - offset
    variance = exchange.add_rows(shares * variances + shares * deviations * deviations)
    return torch.stack([pivot + offset, variance]), everyone


def normalize(
    input: Tensor, stats: Tensor, eps: float, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The normalized input, and the inverse standard deviation."""
    centered, invstd = _center(input, stats[0], mask), (stats[1] + eps).rsqrt()
    return centered * spread(invstd, centered), invstd


def preactivation(
    xhat: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    z = xhat if weight is None else xhat * spread(weight, xhat)
    z = z if bias is None else z + spread(bias, z)
    return z if residual is None else z + only_where(residual, mask)


def activation_gradients(
    grad: Tensor, z: Tensor, epilogue: Epilogue
) -> tuple[Tensor, Tensor | None]:
    """Those of `z`, which autograd has recorded, and of learned slopes. Both are differentiable."""
    slopes = epilogue.tensors()[1]
    if slopes is None or not slopes.requires_grad:
        y = activate(z, epilogue.activation, epilogue.slope)
        return torch.autograd.grad(y, z, grad, create_graph=True)[0], None
    slopes = slopes.view_as(slopes)  # Without what it adds to `z` by way of an earlier layer.
    y = activate(z, epilogue.activation, slopes)
    grad_z, grad_slopes = torch.autograd.grad(y, (z, slopes), grad, create_graph=True)
    return grad_z, grad_slopes


class _Total(torch.autograd.Function):
    """The sum over all ranks, which is its own adjoint. If it is `known`, nothing is sent."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, peers: Peers, known: Tensor | None) -> Tensor:
        ctx.peers = peers
        return (exchange.total(local, peers) if known is None else known).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Total.apply(grad, ctx.peers, None), None, None


def differentiable_stats(
    input: Tensor, stats: Tensor, count: Tensor, peers: Peers, mask: Tensor | None
) -> Tensor:
    """The same values as `stats`, but as a function of every rank's input."""
    centered = _center(input, stats[0], mask)
    local = torch.stack([_channel_sums(centered), _channel_sums(centered * centered)]) / count
    known = torch.stack([torch.zeros_like(stats[0]), stats[1]])
    offset, square = _Total.apply(local, peers, known)
    return torch.stack([stats[0] + offset, square - offset * offset])


def gradients(
    g: Tensor,
    xhat: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    count: Tensor,
    peers: Peers,
    totals: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The input's gradient, and this rank's sums of g and of g * xhat. `totals` are all ranks'."""
    sums = torch.stack([_channel_sums(g), _channel_sums(g * xhat)])
    if torch.is_grad_enabled():
        totals = _Total.apply(sums, peers, totals)
    means = (exchange.total(sums, peers) if totals is None else totals) / count
    scale = invstd if weight is None else invstd * weight
    return (g - spread(means[0], g) - xhat * spread(means[1], g)) * spread(scale, g), sums
