"""Runs seeded random programs, converted, with and without recompute. Every bit must agree."""

import collections
import copy
import random
import tempfile
from pathlib import Path

import torch

import torch_dnnl_norm as dn

from support import program_fuzzer, programs
from support.programs import Value
from support.rebuilding import counting_rebuilds

# Each keeps the shape, by way of results that have recipes.
CHEAP = [
    *("torch.cat([{0}, {1}], 1)[:, 2:6]", "torch.cat([{0}[:, :2], {1}[:, 2:]], 1)"),
    *("torch.cat({0}.chunk(2, 1)[::-1], 1)", "torch.stack([{0}, {1}])[1]"),
    *("{0} * {1}", "{0} - {1}.mean((2, 3), True)", "({0} * 2).add_({1})", "{0}.clone().relu_()"),
    *("F.avg_pool2d({0}, 3, 1, 1)", "F.pad({0}, (1, 0))[..., 1:]", "{0}.sigmoid()"),
    *("F.interpolate({0}, scale_factor=2.0)[..., ::2, 1::2]", "{0}.float().double()"),
]


def cheap(w):
    w.focus.append(w.assign(Value(w.one_of(*CHEAP).format(w.pick(), w.pick()))))


def widened(w):
    wide, narrow = w.member("wide", "nn.Conv2d(4, 8, 1)"), w.member("back", "nn.Conv2d(8, 4, 1)")
    value = w.pick().saved()
    w.assign(Value(f"{narrow}({w.one_of('F.silu', 'torch.relu', '')}({wide}({value})))"))


def saving(w):
    w.assign(Value(f"{w.pick().saved()}.sin()"))


STATEMENTS = program_fuzzer.STATEMENTS | {cheap: 10, widened: 3, saving: 6}


def fuzz(seeds):
    """Prints and returns how many programs had gradients, and how many tensors were rebuilt."""
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, counting_rebuilds() as rebuilds:
        for seed in seeds:
            source = programs.generate(seed, STATEMENTS)
            layout = random.Random(seed).choice([torch.contiguous_format, torch.channels_last])
            model = programs.build(source, Path(folder)).train(seed % 4 > 0)
            expected, actual = (
                programs.run(dn.convert(copy.deepcopy(model), recompute=each), layout=layout)
                for each in (False, True)
            )
            description = f"# Seed {seed}, {layout}\n{source}"
            programs.assert_same(actual, expected, description)
            for name, wanted in expected.gradients.items():
                torch.testing.assert_close(
                    actual.gradients[name], wanted, rtol=0, atol=0, equal_nan=True, msg=description
                )
            counts.update(differentiated=bool(expected.gradients), rebuilds=len(rebuilds))
            rebuilds.clear()
    print(f"{len(seeds)} programs agree under recompute:", dict(counts))
    return counts


if __name__ == "__main__":
    program_fuzzer.main(fuzz, __doc__)
