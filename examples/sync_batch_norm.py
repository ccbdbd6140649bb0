"""Trains a small network with two images on each rank, and statistics over all of them.

torchrun --nproc-per-node 2 examples/sync_batch_norm.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torch_dnnl_norm as dn


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start this with: torchrun --nproc-per-node 2 {__file__}")
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)

    model: nn.Module = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU()),
        nn.Conv2d(16, 3, 1),
    )
    model = dn.SyncBatchNorm.convert_sync_batchnorm(dn.convert(model)).to(device)
    if rank == 0:
        print(dn.report(model))

    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(parallel.parameters(), lr=0.01)
    for step in range(61):
        images = torch.randn(2, 3, 32, 32, device=device)
        brightest = images.argmax(1)  # Each pixel's class.
        with dn.recompute():
            loss = F.cross_entropy(parallel(images), brightest)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step:2}: loss {loss.item():.3f}")

    mine = torch.cat([buffer.flatten() for buffer in model.buffers()])
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, mine)
    if rank == 0:
        same = all(torch.equal(mine, theirs) for theirs in everyone)
        print(f"Running statistics are the same bits on all {len(everyone)} ranks: {same}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
