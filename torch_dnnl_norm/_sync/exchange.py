"""The one collective, and the arithmetic that gives every rank the same bits from it."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Peers(NamedTuple):
    """A process group of more than one rank, as a compiled graph can hold it."""

    name: str
    size: int


def peers_in(group: Any) -> Peers | None:
    """None if this process has nobody to synchronize with in `group`, by default the world."""
    # Dynamo does not guard on is_initialized(), and in torch 2.11 never takes WORLD for None.
    if not dist.is_available() or dist.distributed_c10d._world.default_pg is None:
        return None
    group = dist.group.WORLD if group is None else group
    if isinstance(group, int):  # What new_group gives a rank that it leaves out.
        return None
    size = group.size()
    return Peers(group.group_name, size) if size > 1 else None


def _gather(row: Tensor, peers: Peers) -> Tensor:
    """Every rank's `row`. On a GPU it is the stream that waits, not the host."""
    collectives = torch.ops._c10d_functional
    rows = collectives.all_gather_into_tensor.default(row.reshape(1, -1), peers.size, peers.name)
    return collectives.wait_tensor.default(rows)


def _add_rows(rows: Tensor) -> Tensor:
    # In rank order, in one kernel. The order of sum() depends on the instruction set.
    return rows.cumsum(0)[-1]


def total(local: Tensor, peers: Peers) -> Tensor:
    """The sum over all ranks. On Gloo, all_reduce takes more round trips."""
    return _add_rows(_gather(local, peers)).view(local.shape)


def merge_moments(stats: Tensor, count: int, peers: Peers) -> tuple[Tensor, Tensor]:
    """From this rank's float64 (mean, biased variance) and count, those of all ranks together."""
    rows = _gather(torch.cat([stats.new_full((1,), count), stats.flatten()]), peers)
    channels = stats.size(1)
    counts, means, variances = rows.split([1, channels, channels], 1)
    everyone = counts.sum()
    shares = counts / everyone.clamp(min=1)
    # Around one rank's mean, so that a large mean costs no accuracy. That rank must have data.
    pivot = means.index_select(0, counts.argmax(0))[0]
    deviations = means - pivot
    offset = _add_rows(shares * deviations)
    deviations = deviations - offset
    variance = _add_rows(shares * variances + shares * deviations * deviations)
    return torch.stack([pivot + offset, variance]), everyone


def report_failure(channels: int, device: torch.device, peers: Peers) -> None:
    """Takes this rank's turn in `merge_moments`, which then gives the others a count of NaN."""
    _gather(torch.full((1 + 2 * channels,), math.nan, dtype=torch.float64, device=device), peers)
