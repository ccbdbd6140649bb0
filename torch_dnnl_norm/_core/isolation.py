"""Lets a model run without a trace on the caller's tensors or random numbers."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def cloned(inputs: Any) -> Any:
    """For a model that writes to its inputs."""
    if isinstance(inputs, Tensor):
        return inputs.detach().clone().requires_grad_(inputs.requires_grad)
    if type(inputs) in (tuple, list):
        return type(inputs)(map(cloned, inputs))
    if type(inputs) is dict:
        return {name: cloned(value) for name, value in inputs.items()}
    return inputs


@contextlib.contextmanager
def random_state_kept(model: nn.Module) -> Iterator[None]:
    devices = {t.device.index for t in (*model.parameters(), *model.buffers()) if t.is_cuda}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
