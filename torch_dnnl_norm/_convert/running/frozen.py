"""Recognizes the frozen BatchNorm that each library writes for itself, in plain arithmetic."""

import itertools
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core import torch_private

USUAL_EPS = 1e-5


class Frozen(NamedTuple):
    has_eps: bool  # Otherwise it uses USUAL_EPS.
    has_children: bool  # It ends as `run_children` does.


def run_children(layer: Any, x: Tensor) -> Tensor:
    return layer.act(layer.drop(x))


def probe(forward: FunctionType) -> Frozen | None:
    """What `forward` computes, found by running it. A name alone would prove nothing."""
    if "FrozenBatchNorm" not in forward.__qualname__ or forward.__name__ != "forward":
        return None
    with torch_private.without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        values = torch.arange(60, dtype=torch.float64, device="cpu").sin()
        x, (mean, var, weight, bias) = values[:48].view(2, 3, 4, 2), values[48:].view(4, 3, 1, 1)
        layer: Any = nn.Module()
        vectors = {"running_mean": mean, "running_var": var.abs_(), "weight": weight, "bias": bias}
        for name, vector in vectors.items():
            layer.register_buffer(name, vector.flatten())
        layer.eps, layer.num_features, layer.drop, layer.act = 0.25, 3, torch.cos, torch.exp
        try:
            outputs = [forward(layer.train(mode), x.clone()) for mode in (True, False)]
        except Exception:  # It needs more than a frozen BatchNorm has.
            return None
        for has_eps, has_children in itertools.product((True, False), repeat=2):
            z = (x - mean) / (var + (layer.eps if has_eps else USUAL_EPS)).sqrt() * weight + bias
            expected = run_children(layer, z) if has_children else z
            if all(_agrees(output, expected) for output in outputs):
                return Frozen(has_eps, has_children)
    return None


def _agrees(output: Any, expected: Tensor) -> bool:
    alike = type(output) is Tensor and (output.shape, output.dtype) == (
        expected.shape,
        expected.dtype,
    )
    return alike and torch.allclose(output, expected, rtol=1e-12, atol=1e-12)
