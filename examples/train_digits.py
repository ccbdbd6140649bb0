"""Converts a small residual CNN, says what that gains, and trains it beside its stock self."""

import argparse
import contextlib
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from measuring import in_new_process, watch_memory
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import torch_dnnl_norm as dn

BATCH, TEST_SIZE = 64, 360


def load_data() -> tuple[Tensor, Tensor]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    order = torch.randperm(len(images))
    return F.interpolate(images, 32, mode="bilinear")[order], torch.tensor(digits.target)[order]


class Stage(nn.Module):
    """Plain PyTorch, as one would write it without this package."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.conv3 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2, self.bn3 = (nn.BatchNorm2d(outputs) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(x)))
        out = F.relu(self.bn2(self.conv2(x)))
        out = self.bn3(self.conv3(out))
        out += x
        return F.relu(out)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse = Stage(1, 16, 1), Stage(16, 32, 2)
        self.classifier = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.coarse(self.fine(x)).mean((2, 3)))


class Result(NamedTuple):
    losses: list[float]
    accuracy: float
    seconds: float  # The median step.
    memory: float  # What training added to the process at its peak, in MiB.


def train(name: str, epochs: int) -> Result:
    torch.manual_seed(0)
    images, labels = load_data()
    model = Network().to(memory_format=torch.channels_last)
    if name != "stock":
        dn.convert(model)  # The only line that differs.
    block = dn.recompute if name == "recompute" else contextlib.nullcontext  # And this, for memory.

    size = len(images) - TEST_SIZE
    orders = [TEST_SIZE + torch.randperm(size) for _ in range(epochs)]
    batches = [batch for order in orders for batch in order.split(BATCH)[: size // BATCH]]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, len(batches))

    def step(batch: Tensor) -> tuple[float, float]:
        began = time.perf_counter()
        with block():
            loss = F.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item(), time.perf_counter() - began

    step(batches[0][:2])  # So that the libraries' own memory does not count.
    grown = watch_memory()
    steps = []
    for batch in tqdm(batches, name, unit="step"):
        steps.append(step(batch))
        schedule.step()
    memory = grown()
    with torch.no_grad():
        correct = model.eval()(images[:TEST_SIZE]).argmax(1) == labels[:TEST_SIZE]
    losses, seconds = zip(*steps, strict=True)
    return Result(list(losses), correct.float().mean().item(), statistics.median(seconds), memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--plot", type=Path, default=Path("out/digits_loss.png"))
    args = parser.parse_args()

    model = dn.convert(Network().to(memory_format=torch.channels_last))
    print(dn.report(model), dn.benchmark(model, load_data()[0][:BATCH]), sep="\n\n", end="\n\n")

    names = "stock", "fused", "recompute"
    results = {name: in_new_process(train, name, args.epochs) for name in names}
    for name, result in results.items():
        print(
            f"{name}: test accuracy {result.accuracy:.1%}, {result.seconds * 1e3:.1f} ms a step, "
            f"process memory {result.memory:.0f} MiB "
            f"({result.memory / results['stock'].memory:.2f} of stock's)"
        )
        plt.semilogy(result.losses, label=name)
    plt.xlabel("step")
    plt.ylabel("training loss")
    plt.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    plt.savefig(args.plot)
    print(f"instruction set: {dn.info().cpu_isa}", f"loss curves: {args.plot}", sep="\n")


if __name__ == "__main__":
    main()
