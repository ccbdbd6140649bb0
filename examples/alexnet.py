"""AlexNet with its two LRN layers: times a training step on stock LRN and on ours."""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import torch_dnnl_norm as dn


def alexnet(lrn: type[nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 96, 11, 4), nn.ReLU(True), lrn(5, k=2.0), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(96, 256, 5, padding=2, groups=2), nn.ReLU(True), lrn(5, k=2.0)),
        *(nn.MaxPool2d(3, 2), nn.Conv2d(256, 384, 3, padding=1), nn.ReLU(True)),
        *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU(True)),
        *(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(True), nn.MaxPool2d(3, 2)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(256 * 6 * 6, 4096), nn.ReLU(True)),
        *(nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(True), nn.Linear(4096, 1000)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    batch = parser.parse_args().batch
    images, labels = torch.randn(batch, 3, 227, 227), torch.randint(1000, (batch,))

    for name, lrn in ("stock LRN", nn.LocalResponseNorm), ("our LRN", dn.LocalResponseNorm):
        model, seconds = alexnet(lrn), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(4):
            began = time.perf_counter()
            loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seconds.append(time.perf_counter() - began)
        print(
            f"{name}: loss {loss.item():.5f}, {statistics.median(seconds[1:]) * 1e3:.0f} ms a step"
        )


if __name__ == "__main__":
    main()
