"""Runs torch's own samples for each differentiable operator, with and without recompute.

Importing them changes settings of the process, so this runs in one of its own.
"""

import argparse
import collections
import contextlib
import itertools
import warnings

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_dnnl_norm as dn

from support.rebuilding import counting_rebuilds


def _is_differentiable(tensor):
    return (
        isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.layout is torch.strided
    )


def step(function, sample, block):
    """The results' values and the gradients. Each result is saved, and then dropped."""
    torch.manual_seed(0)
    given = sample.input, sample.args, sample.kwargs
    given = tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), given
    )
    leaves = [each for each in tree_leaves(given) if _is_differentiable(each)]
    with block():
        # Made within the block, and saved by `sin`, the operands are free for a rebuild.
        given = tree_map_only(
            torch.Tensor, lambda t: t[None].cumsum(0)[0] if _is_differentiable(t) else t, given
        )
        losses = [t.sin().sum().real for t in tree_leaves(given) if _is_differentiable(t)]
        if function.__name__.endswith("_"):
            given = tree_map_only(torch.Tensor, torch.clone, given)
        results = tree_leaves(function(given[0], *given[1], **given[2]))
        values = [each.detach().clone() for each in results if _is_differentiable(each)]
        losses += [each.sin().sum().real for each in results if _is_differentiable(each)]
        del given, results
    return values, torch.autograd.grad(losses, leaves, allow_unused=True), torch.get_rng_state()


def check(samples_each, dtypes):
    from torch.testing._internal.common_methods_invocations import op_db

    counts, rebuilt = collections.Counter(), set()
    with counting_rebuilds() as rebuilds:
        for op, dtype in itertools.product(op_db, dtypes):
            if not op.supports_autograd or dtype not in op.supported_backward_dtypes("cpu"):
                continue
            samples = list(itertools.islice(op.sample_inputs("cpu", dtype, True), 50))
            chosen = samples[:: max(1, len(samples) // samples_each)]
            for function, sample in itertools.product((op.op, op.inplace_variant), chosen):
                if function is None:
                    continue
                try:
                    expected = step(function, sample, contextlib.nullcontext)
                    again = step(function, sample, contextlib.nullcontext)
                    assert_close(again, expected, rtol=0, atol=0, equal_nan=True)
                except Exception:  # Stock refuses this sample, or does not repeat its own bits.
                    counts["left out"] += 1
                    continue
                try:
                    actual = step(function, sample, dn.recompute)
                    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
                except Exception as error:
                    raise AssertionError(f"{function.__name__} of {op.name}: {sample}") from error
                counts["compared"] += 1
                rebuilt |= {op.name} if rebuilds else set()
                rebuilds.clear()
    print(f"{dict(counts)} samples. Rebuilds ran for {len(rebuilt)} operators.")
    return counts, rebuilt


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=50, help="at most, for each operator")
    warnings.simplefilter("ignore")
    check(parser.parse_args().samples, [torch.float32, torch.bfloat16, torch.complex64])
