"""`accepts` foretells whether a call runs, in the same way eagerly and under Dynamo."""

import pytest
import torch

from torch_dnnl_norm._batch_norm.arguments import State
from torch_dnnl_norm._batch_norm.function import accepts

X, ONES = torch.randn(2, 3, 4), torch.ones(3)
CASES = [
    ({}, True),
    ({"momentum": None}, True),
    ({"momentum": 1, "eps": 1}, True),
    ({"input": X.bfloat16(), "weight": ONES.bfloat16()}, True),
    ({"input": X[:1, :, 0], "training": False}, True),
    ({"input": X[:1, :, 0]}, False),
    ({"input": X[:0]}, False),
    ({"input": X.long()}, False),
    ({"input": X.to("meta")}, False),
    ({"input": [1.0]}, False),
    ({"weight": ONES[:2]}, False),
    ({"weight": ONES.double()}, False),
    ({"running_var": None}, False),
    ({"running_var": torch.ones(1).expand(3)}, False),
    ({"running_var": ONES, "weight": ONES}, False),
    ({"running_var": ONES.clone().requires_grad_()}, False),
    ({"training": 1}, False),
    ({"eps": 0.0}, False),
    ({"momentum": torch.inf}, False),
]


@pytest.mark.parametrize("change,expected", CASES)
def test_answer(change, expected):
    mean = torch.zeros(3)
    given = State(mean, torch.ones(3), None, None, True, 0.1, 1e-5)._asdict() | change
    input, state = given.pop("input", X), State(**given)
    assert accepts(input, state) is expected and not mean.any()
    torch.compiler.reset()
    traced = torch.compile(lambda: X + accepts(input, state), backend="aot_eager", fullgraph=True)
    assert torch.equal(traced(), X + expected)
