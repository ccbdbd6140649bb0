"""Bad input raises an error that names the cause, and changes nothing."""

import contextlib
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_dnnl_norm as dn
from torch_dnnl_norm.functional import batch_norm, local_response_norm

X, ONES = torch.arange(24.0).view(2, 3, 4), torch.ones(3)
AS_STOCK = [
    ({"input": X[:1, :, 0]}, "more than 1 value"),
    ({"input": X.long()}, "input.*float32.*Long"),
    ({"input": X.cfloat()}, "input.*ComplexFloat"),
    ({"input": ONES}, "input.*2 dimensions"),
    ({"input": [1.0]}, "input.*list"),
    ({"weight": ONES[:2]}, r"weight.*\[3\].*\[2\]"),
    ({"weight": ONES.double()}, "weight.*Float.*Double"),
    ({"weight": ONES.to("meta")}, "meta"),
    ({"weight": 2.0}, "weight.*float"),
    ({"bias": torch.ones(4)}, r"bias.*\[3\].*\[4\]"),
    ({"running_var": torch.ones(2)}, r"running_var.*\[3\].*\[2\]"),
    ({"running_var": None}, "running_var"),
    ({"running_mean": None, "running_var": None, "training": False}, "running_mean"),
    ({"running_var": ONES.clone().requires_grad_()}, "running_var"),
    ({"momentum": None}, "momentum"),
    ({"eps": -1.0}, "eps"),
    ({"eps": -1.0, "training": False}, "eps"),
    ({"eps": 0.0}, "eps"),
]
OUR_OWN = [
    ({"activation": "tanh"}, ValueError, "activation.*tanh"),
    ({"residual": X[:1]}, RuntimeError, r"residual.*\[2, 3, 4\].*\[1, 3, 4\]"),
    ({"residual": X.long()}, RuntimeError, "residual.*Long"),
    ({"residual": X.to("meta")}, RuntimeError, "residual.*meta"),
    ({"momentum": torch.nan}, ValueError, "momentum"),
    ({"eps": torch.nan}, ValueError, "eps"),
    ({"negative_slope": torch.inf}, ValueError, "negative_slope"),
    ({"running_var": torch.ones(1).expand(3)}, ValueError, "running_var.*expanded"),
    ({"running_var": X.flatten()[5:8]}, ValueError, "running_var.*overlaps input"),
]


def arguments(change):
    running = {"running_mean": torch.zeros(3), "running_var": torch.ones(3)}
    return {"input": X, **running, "training": True} | change


def check_refused(change, error, cause):
    given = arguments(change)
    with pytest.raises(error, match=cause):
        batch_norm(**given)
    assert given["running_mean"] is None or not given["running_mean"].any()


@pytest.mark.parametrize("change,cause", AS_STOCK, ids=[cause for _, cause in AS_STOCK])
def test_same_error_type_as_stock(change, cause):
    with pytest.raises((RuntimeError, ValueError, TypeError, AttributeError)) as stock:
        F.batch_norm(**arguments(change))
    check_refused(change, TypeError if stock.type is AttributeError else stock.type, cause)


@pytest.mark.parametrize("change,error,cause", OUR_OWN, ids=[row[2] for row in OUR_OWN])
def test_bad_extra_arguments(change, error, cause):
    check_refused(change, error, cause)


@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_var"])
def test_short_buffer_through_the_operator(name):
    with pytest.raises(RuntimeError, match=name):
        torch.ops.dnnl_norm.batch_norm(**arguments({name: torch.ones(2)}))


@pytest.mark.parametrize("name", ["input", "weight", "running_var"])
def test_freed_storage(name):
    tensor = (X if name == "input" else ONES).clone()
    tensor.untyped_storage().resize_(0)
    check_refused({name: tensor}, RuntimeError, f"storage of {name}")


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    "x,error", [(X[:1, :, 0], ValueError), (X[None], ValueError), (X[:, :2], RuntimeError)]
)
def test_a_refused_batch_is_not_counted(x, error, momentum):
    layer = dn.BatchNorm1d(3, momentum=momentum)
    with pytest.raises(error):
        layer(x)
    torch.testing.assert_close(layer.state_dict(), dn.BatchNorm1d(3).state_dict())


@pytest.mark.parametrize("call", [local_response_norm, torch.ops.dnnl_norm.lrn])
@pytest.mark.parametrize(
    "change,error,cause",
    [
        ({"size": 0}, ValueError, "size.*0"),
        ({"alpha": torch.inf}, ValueError, "alpha"),
        ({"beta": torch.nan}, ValueError, "beta"),
        ({"k": -torch.inf}, ValueError, "k to be finite"),
        ({"algorithm": 3}, ValueError, "algorithm"),
        ({"convention": "caffe"}, ValueError, "convention.*caffe"),
        ({"input": X[0]}, ValueError, "3 dimensions"),
        ({"input": X.int()}, NotImplementedError, "input.*Int"),
    ],
)
def test_bad_lrn_arguments(call, change, error, cause):
    with pytest.raises(error, match=cause):
        call(**{"input": X, "size": 3} | change)


def test_overlap_is_what_numpy_says():
    """The operators and the primitives check it separately, and the primitives ask NumPy."""
    rng, memory, refused = random.Random(0), torch.ones(40), 0
    for _ in range(200):
        mean, var = (memory[rng.randrange(20) :: rng.randint(1, 6)][:3] for _ in range(2))
        overlaps = np.shares_memory(mean.numpy(), var.numpy()) and not mean.is_set_to(var)
        refused += overlaps
        with pytest.raises(ValueError, match="overlaps") if overlaps else contextlib.nullcontext():
            batch_norm(X, mean, var, training=True)
    assert 20 < refused < 180


def test_a_foreign_workspace_for_one_element_is_refused():
    x, stats = torch.ones(1, 1), torch.ones(2, 1, dtype=torch.float64)
    workspace, wanted = torch.full((9,), 255, dtype=torch.uint8), [True] + [False] * 5
    transform = None, None, None, 0.1, "relu", 0.0, None, None, 0
    with pytest.raises(ValueError, match="no order of the axes"):
        torch.ops.dnnl_norm._norm_backward(
            x, x, stats, workspace, True, wanted, [], None, None, *transform
        )
