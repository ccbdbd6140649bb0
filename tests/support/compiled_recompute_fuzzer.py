"""Compiles seeded random programs under recompute, and overwrites all that stock does not save.

The gradients must still be stock's.
"""

import collections
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import has_recomputable_ops, min_cut_rematerialization_partition

import torch_dnnl_norm as dn

from support import program_fuzzer, programs, recompute_fuzzer
from support.programs import Value

# Backward reads these in part, or can rebuild them.
MORE = [
    *("F.max_pool2d({0}, 3, 1, 1)", "F.max_pool2d({0}.relu(), 3, 1, 1)", "({0} + {1}).relu()"),
    *("F.layer_norm({0}, (3, 3))", "{0}.softmax(1)", "{0}.masked_fill({1} > 0, 0.5)"),
    *("{0}.transpose(2, 3).contiguous()", "{0} @ {1}"),
]


def more(w):
    w.focus.append(w.assign(Value(w.one_of(*MORE).format(w.pick().saved(), w.pick().saved()))))


STATEMENTS = recompute_fuzzer.STATEMENTS | programs.FOR_OVERWRITING | {more: 8}


def fuzz(seeds):
    """Prints and returns how many programs could be judged, and how many of those rebuilt."""
    counts, rebuilds = collections.Counter(), []

    def partition(joint, *args, **kwargs):
        rebuilds.append(has_recomputable_ops(joint))
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    # This is aot_eager, but for the count.
    backend = aot_autograd(
        fw_compiler=boxed_nop, partition_fn=partition, keep_inference_input_mutations=True
    )
    compiler = partial(torch.compile, backend=backend)

    def wrap(model, converts):
        return dn.recompute()(compiler(dn.convert(model) if converts else model))

    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            source, ours = programs.generate(seed, STATEMENTS), partial(wrap, converts=seed % 2)
            rebuilds.clear()
            is_judged = programs.check_overwriting(seed, source, Path(folder), ours, compiler)
            counts.update(judged=is_judged, rebuilding=any(rebuilds))
    print(f"{len(seeds)} programs agree when compiled under recompute:", dict(counts))
    return counts


if __name__ == "__main__":
    program_fuzzer.main(fuzz, __doc__)
