"""The one collective of each pass."""

import math
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .._core import torch_private

# None stands for all ranks. The int is what `new_group` gives a rank that it leaves out.
ProcessGroup: TypeAlias = "dist.ProcessGroup | int | None"

FEWEST_PEERS = 2  # A rank on its own has nothing to exchange.
# Where the functional all-gather works. Gloo crashes on CUDA tensors, and MPI and UCC lack it.
_FUNCTIONAL = {"cpu:gloo", "cuda:nccl", "xpu:xccl", "cpu:fake", "cuda:fake"}


class Peers(NamedTuple):
    """A process group of more than one rank, as a compiled graph can hold it."""

    name: str
    size: int


def peers_in(process_group: ProcessGroup) -> Peers | None:
    """None if this process has nobody to synchronize with in `process_group`."""
    # Dynamo does not guard on is_initialized(), and in torch 2.11 never takes WORLD for None.
    if not dist.is_available() or torch_private.distributed_world.default_pg is None:
        return None
    ranks = dist.group.WORLD if process_group is None else process_group
    if isinstance(ranks, int):
        return None
    size = ranks.size()  # type: ignore[union-attr]
    return Peers(ranks.group_name, size) if size >= FEWEST_PEERS else None  # type: ignore[union-attr]


@torch_private.constant_when_traced
def fits_in_a_graph(name: str, device_type: str) -> bool:
    """Whether a compiled graph can hold the collectives of the process group of this name."""
    backends = dist.get_backend_config(torch_private.process_group_named(name)).split(",")
    return any(pair in _FUNCTIONAL for pair in backends if pair.startswith(f"{device_type}:"))


def gather(row: Tensor, peers: Peers) -> Tensor:
    """Every rank's `row`. With NCCL it is the stream that waits, not the host."""
    row = row.reshape(1, -1)
    if torch.compiler.is_compiling() or row.is_meta:
        collectives = torch_private.functional_collectives
        rows = collectives.all_gather_into_tensor.default(row, peers.size, peers.name)
        return collectives.wait_tensor.default(rows)
    rows = row.new_empty(peers.size, row.size(1))
    # Later releases of torch renamed it, and warn about the old name.
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    all_gather(rows, row.detach(), torch_private.process_group_named(peers.name))
    return rows


def add_rows(rows: Tensor) -> Tensor:
    """In rank order, in one kernel. The order of sum() depends on the instruction set."""
    return rows.cumsum(0)[-1]


def total(local: Tensor, peers: Peers) -> Tensor:
    """The sum over all ranks. On Gloo, all_reduce takes more round trips."""
    return add_rows(gather(local, peers)).view(local.shape)


def total_of_others(like: Tensor, peers: Peers) -> Tensor | None:
    """`total` for a rank that has nothing to add. None if no rank has."""
    rows = gather(torch.full_like(like, -0.0), peers)  # No sum that starts from 0 gives that.
    return None if ((rows == 0) & rows.signbit()).all() else add_rows(rows).view(like.shape)


def report_failure(channels: int, device: torch.device, peers: Peers) -> None:
    """Takes this rank's turn in forward's `gather`, which then gives the others a count of NaN."""
    gather(torch.full((1 + 2 * channels,), math.nan, dtype=torch.float64, device=device), peers)
