"""Random programs mean the same after the backend's rewrite.

DNNL_NORM_PROGRAMS sets how many there are.
"""

import functools
import os

import pytest
import torch

import torch_dnnl_norm as dn

from support import programs
from support.compiling import rewritten

COUNT = int(os.environ.get("DNNL_NORM_PROGRAMS", "36"))
BATCH = 12  # One program may rightly fuse nothing, but not so many.


@pytest.mark.parametrize("first", range(0, COUNT, BATCH))
def test_programs_fuse_and_keep_their_meaning(first, tmp_path):
    calls = [[] for _ in range(BATCH)]
    for number, own_calls in enumerate(calls, first):
        check_program(number, own_calls, tmp_path)
    assert sum(map(bool, calls)) >= BATCH * 3 // 4
    assert sum(any(activation for activation, _ in each) for each in calls) >= BATCH // 4
    assert any(has_residual for each in calls for _, has_residual in each)


@pytest.mark.parametrize("first", range(0, COUNT // 3, BATCH))
@pytest.mark.parametrize("converts", [False, True], ids=["backend", "converted"])
def test_programs_may_overwrite_what_stock_does_not_save(converts, first, tmp_path):
    compiler = functools.partial(torch.compile, backend="aot_eager")

    def wrap(model):
        return compiler(dn.convert(model)) if converts else rewritten(model, [], fullgraph=False)

    judged = 0
    for number in range(first, first + BATCH // 2):
        source = programs.generate(number, programs.STATEMENTS | programs.FOR_OVERWRITING)
        judged += programs.check_overwriting(number, source, tmp_path, wrap, compiler)
    assert judged >= BATCH // 4


def check_program(number, calls, folder):
    source = programs.generate(number)
    mode = torch.no_grad if number % 5 == 4 else torch.enable_grad
    layout = torch.channels_last if number % 4 == 3 else torch.contiguous_format

    def run(wrap):
        torch.compiler.reset()
        model = programs.build(source, folder).train(number % 3 != 2)
        return programs.run(model, wrap(model), mode=mode, layout=layout)

    eager = run(lambda model: model)
    ours = run(lambda model: rewritten(model, calls, fullgraph=False))
    if eager.backward_error and ours.error:  # A compiler traces backward, and so objects sooner.
        assert run(functools.partial(torch.compile, backend="aot_eager")).error, source
        return
    found = programs.difference(ours, eager)
    # Compiling alone changes some programs: the gradients of one that overwrites what autograd
    # saved, and, with Inductor's decompositions, the strides of a norm of a transposed input.
    stock = (
        run(functools.partial(torch.compile, backend=backend))
        for backend in ("aot_eager", "aot_eager_decomp_partition")
    )
    is_like_stock = found is None or not all(programs.difference(ours, each) for each in stock)
    assert is_like_stock, f"{found}, in program {number}\n\n{source}"
