"""Converts a small residual CNN, says what that gains, and trains it beside its stock self."""

import argparse
import copy
import statistics
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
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


def train(
    name: str, model: nn.Module, images: Tensor, labels: Tensor, epochs: int
) -> tuple[list[float], float]:
    """Returns the loss at each step, and the median time of a step."""
    torch.manual_seed(1)
    steps = len(images) // BATCH
    batches = [b for _ in range(epochs) for b in torch.randperm(len(images)).split(BATCH)[:steps]]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, len(batches))
    losses, seconds = [], []
    for batch in tqdm(batches, name, unit="step"):
        began = time.perf_counter()
        loss = F.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
        schedule.step()
        losses.append(loss.item())
    return losses, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--plot", type=Path, default=Path("out/digits_loss.png"))
    args = parser.parse_args()

    torch.manual_seed(0)
    images, labels = load_data()
    stock = Network().to(memory_format=torch.channels_last)
    fused = dn.convert(copy.deepcopy(stock))  # The only line that differs.
    print(dn.report(fused), dn.benchmark(stock, images[:BATCH]), sep="\n\n", end="\n\n")

    lines = []
    for name, model in ("stock", stock), ("fused", fused):
        losses, step = train(name, model, images[TEST_SIZE:], labels[TEST_SIZE:], args.epochs)
        with torch.no_grad():
            correct = model.eval()(images[:TEST_SIZE]).argmax(1) == labels[:TEST_SIZE]
        lines.append(
            f"{name}: test accuracy {correct.float().mean():.1%}, {step * 1e3:.1f} ms a step"
        )
        plt.semilogy(losses, label=name)
    plt.xlabel("step")
    plt.ylabel("training loss")
    plt.legend()
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    plt.savefig(args.plot)
    print(*lines, f"instruction set: {dn.info().cpu_isa}", f"loss curves: {args.plot}", sep="\n")


if __name__ == "__main__":
    main()
