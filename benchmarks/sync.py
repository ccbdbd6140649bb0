"""SyncBatchNorm + ReLU on two ranks, against unsynchronized layers on the same local batch."""

import json
import os
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from collections import Counter
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import torch_dnnl_norm as dn

from . import timing
from .layers import RESNET50

RANKS = 2
BATCH = 32
FORMATS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}


def _seconds(layer: nn.Module, x: Tensor, grad: Tensor) -> float:
    """The slower rank's time for forward and backward, with both ranks starting together."""
    wait = torch.cuda.synchronize if x.is_cuda else lambda: None
    dist.barrier()
    wait()
    began = time.perf_counter()
    torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)
    wait()
    seconds = torch.tensor(time.perf_counter() - began, device=x.device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def _time_shape(channels: int, side: int, layout: str, args: Namespace) -> dict[str, float]:
    layers: dict[str, nn.Module] = {
        "synchronized": dn.SyncBatchNorm(channels, activation="relu"),
        "ours": dn.BatchNorm2d(channels, activation="relu"),
        "stock": nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True)),
    }
    if args.device == "cuda":
        layers["stock synchronized"] = nn.SyncBatchNorm.convert_sync_batchnorm(
            nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))
        )
    new = partial(torch.randn, BATCH, channels, side, side, device=args.device)
    x, grad = (new().contiguous(memory_format=FORMATS[layout]) for _ in range(2))
    x.requires_grad_()
    # Not timing.race, which picks its number of calls by the clock: ranks must make the same calls.
    rounds = [
        [_seconds(layer.to(args.device), x, grad) for layer in layers.values()]
        for _ in range(1 + args.rounds)
    ]
    return dict(zip(layers, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True))


def _rank(rank: int, args: Namespace, folder: Path) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    if args.device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if args.device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", world_size=RANKS, rank=rank)
    totals: dict[str, Counter] = {layout: Counter() for layout in FORMATS}
    for layout, total in totals.items():
        for channels, side, count in RESNET50:
            times = _time_shape(channels, side, layout, args)
            total.update({name: count * seconds for name, seconds in times.items()})
    if rank == 0:
        (folder / "totals.json").write_text(json.dumps(totals))
    dist.destroy_process_group()


def run(args: Namespace) -> dict:
    if args.device == "cuda" and torch.cuda.device_count() < RANKS:
        print(f"\nThe sync suite needs {RANKS} GPUs.")
        return {}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (args, Path(folder)), RANKS)
        totals = json.loads(Path(folder, "totals.json").read_text())
    others = list(totals["NCHW"])[1:]
    timing.print_table(
        f"ResNet-50's BatchNorm + ReLU layers, float32 training, {RANKS} ranks of one thread, "
        f"batch {BATCH} on each",
        ["", "synchronized, ms", *(f"synchronized / {name}" for name in others)],
        [
            [layout, 1e3 * t["synchronized"], *(t["synchronized"] / t[name] for name in others)]
            for layout, t in totals.items()
        ],
    )
    return totals
