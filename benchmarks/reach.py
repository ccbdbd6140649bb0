"""How many of the places where a norm could be fused, `dn.convert` really fuses.

It is read off the autograd graph, which knows nothing of how the converter works.
"""

import re
import statistics
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

import torch_dnnl_norm as dn

from . import timing, zoo

_ACTIVATIONS = "Relu LeakyRelu Hardtanh Silu Hardswish Gelu Mish Elu PreluKernel".split()  # noqa: SIM905
# An activation in place, on the view that stock's InstanceNorm returns. Its first input is written.
_IN_A_VIEW = "torch::autograd::CopySlices"
# What may lie between: that view, a tensor subclass's aliases, a scale, a shift and a residual.
_STEPS = ("View", "Alias", "AsStrided", "Mul", "Add")
_SIDES = {"maxvit_t": 224}  # The others take any size.


def count_sites(roots: list[Tensor]) -> int:
    """Activations that read nothing but a norm, or a sum with a norm in it, and read it alone.

    A norm of ours counts as one too, so that moving it to our kernels is not enough.
    """
    readers: dict[Any, list[Any]] = defaultdict(list)
    unvisited = [root.grad_fn for root in roots if root.grad_fn is not None]
    for node in unvisited:
        readers[node].append(None)
    unvisited = list(readers)
    while unvisited:
        node = unvisited.pop()
        for source, _ in node.next_functions:
            if source is not None:
                if source not in readers:
                    unvisited.append(source)
                readers[source].append(node)

    def only_reader(node: Any) -> Any:
        return readers[node][0] if len(readers[node]) == 1 else None

    def kind(node: Any) -> str:
        return "" if node is None else node.name().split("Backward")[0]

    activations = set()
    for norm in [node for node in readers if re.search("(Batch|Group)Norm", node.name())]:
        last = norm
        while kind(reader := only_reader(last)) in _STEPS:
            last = reader
        is_overwritten = kind(reader) == _IN_A_VIEW and reader.next_functions[0][0] is last
        if is_overwritten or kind(reader) in _ACTIVATIONS:
            activations.add(reader)
    return len(activations)


def _step(model: nn.Module, x: Tensor) -> list[Tensor]:
    torch.manual_seed(1)
    return zoo.outputs(model(x))


def run(args: Namespace) -> dict[str, Any]:
    return measure(
        (name, model, torch.randn(2, 3, *[_SIDES.get(name, 64)] * 2))
        for name, model in zoo.models(args.only)
    )


def measure(models: Iterable[tuple[str, nn.Module, Tensor]]) -> dict[str, Any]:
    results = {}
    for name, model, x in models:
        x = x.double()
        expected = _step(model.double(), x)
        began = time.perf_counter()
        dn.convert(model)
        seconds = time.perf_counter() - began
        actual = _step(model, x)
        pairs = zip(actual, expected, strict=True)
        error = max(((a - e).abs().max() / e.abs().max()).item() for a, e in pairs)
        sites = count_sites(expected)
        share = 1 - count_sites(actual) / sites
        results[name] = {"sites": sites, "share": share, "convert": seconds, "error": error}
    rows = [
        [n, r["sites"], r["share"], r["convert"], f"{r['error']:.0e}"] for n, r in results.items()
    ]
    mean = statistics.mean(result["share"] for result in results.values())
    timing.print_table(
        "Sites fused in training. The error is the float64 output's, relative to stock's.",
        ["model", "sites", "share fused", "convert, s", "error"],
        [*rows, [f"mean of {len(rows)}", "", f"{mean:.3f}", "", ""]],
    )
    return results
