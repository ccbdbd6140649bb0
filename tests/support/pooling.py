"""A model whose tensors are large enough for the pool, and what the system says of memory."""

import os
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_dnnl_norm as dn

MIB = 1 << 20
usual_pool = pytest.mark.skipif("DNNL_NORM_POOL" in os.environ, reason="needs the usual pool")


def network():
    layers = nn.Conv2d(4, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 1), nn.Tanh()
    return nn.Sequential(*layers)


def converted():
    return dn.convert(network())


def images(batch=4):
    """The norm's tensors take a quarter of a MiB for each image, and the output an eighth."""
    return torch.rand(batch, 4, 64, 64)


def large():
    return torch.empty(MIB)


def train(model, x):
    output = model(x)
    output.sum().backward()
    return output.detach()


def status(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
