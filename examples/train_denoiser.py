"""Trains a small diffusion UNet on generated images, and prints its report, time and memory.

Its blocks have GroupNorm, a scale and a shift from the noise level, and SiLU.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from measuring import in_new_process, watch_memory
from torch import Tensor, nn

import torch_dnnl_norm as dn

BATCH, WIDTH, EMBEDDING = 4, 32, 32


class Block(nn.Module):
    """Plain PyTorch, as one would write it without this package."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.GroupNorm(8, inputs), nn.GroupNorm(8, outputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.modulation = nn.Linear(EMBEDDING, 2 * outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, 1)
        h = self.conv1(F.silu(self.norm1(x)))
        h = self.conv2(F.silu(self.norm2(h) * (1 + scale) + shift))
        return self.shortcut(x) + h


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(1, EMBEDDING), nn.SiLU())
        self.stem = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.down, self.middle = Block(WIDTH, WIDTH), Block(WIDTH, WIDTH)
        self.up = Block(2 * WIDTH, WIDTH)
        self.head = nn.Sequential(nn.GroupNorm(8, WIDTH), nn.SiLU(), nn.Conv2d(WIDTH, 3, 1))

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        embedding = self.embed(level.flatten(1))
        fine = self.down(self.stem(x), embedding)
        coarse = self.middle(F.avg_pool2d(fine, 2), embedding)
        both = torch.cat([fine, F.interpolate(coarse, scale_factor=2)], 1)
        return self.head(self.up(both, embedding))


def noisy_images(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Patches of colour with noise added, each image's level of noise, and that noise."""
    clean = F.interpolate(torch.randn(BATCH, 3, 4, 4), side)
    level, noise = 0.2 + torch.rand(BATCH, 1, 1, 1), torch.randn_like(clean)
    return (clean + level * noise).contiguous(memory_format=torch.channels_last), level, noise


class Result(NamedTuple):
    losses: tuple[float, ...]
    seconds: float  # The median step.
    memory: float  # What training added to the process at its peak, in MiB.


def train(name: str, steps: int, side: int) -> Result:
    torch.manual_seed(0)
    model = Denoiser().to(memory_format=torch.channels_last)
    if name != "stock":
        dn.convert(model, recompute=name == "recompute")  # The only line that differs.
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)

    def step(noisy: Tensor, level: Tensor, noise: Tensor) -> tuple[float, float]:
        began = time.perf_counter()
        loss = F.mse_loss(model(noisy, level), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item(), time.perf_counter() - began

    step(*noisy_images(8))  # So that the libraries' own memory does not count.
    grown = watch_memory()
    losses, seconds = zip(*(step(*noisy_images(side)) for _ in range(steps)), strict=True)
    return Result(losses, statistics.median(seconds), grown())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--side", type=int, default=128, help="of the images, an even number")
    args = parser.parse_args()

    print(dn.report(dn.convert(Denoiser()), *noisy_images(8)[:2]), end="\n\n")
    names = "stock", "fused", "recompute"
    results = {name: in_new_process(train, name, args.steps, args.side) for name in names}
    for name, (losses, seconds, memory) in results.items():
        print(
            f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f}, {seconds * 1e3:.0f} ms a step, "
            f"process memory {memory:.0f} MiB ({memory / results['stock'].memory:.2f} of stock's)"
        )


if __name__ == "__main__":
    main()
