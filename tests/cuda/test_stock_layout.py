"""A converted norm's output has the strides that stock gives on a GPU.

Without a GPU, fake tensors take stock's own way to cuDNN or to its native kernels.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import torch_dnnl_norm as dn
from torch_dnnl_norm._batch_norm import layout
from torch_dnnl_norm._batch_norm.arguments import State
from torch_dnnl_norm._group_norm import function as group_norm

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a torch with CUDA")
# The input's dtype, then that of the weight and bias, if there are any.
DTYPES = [
    *((dtype, dtype) for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)),
    *((dtype, torch.float32) for dtype in (torch.float16, torch.bfloat16)),
    (torch.float32, None),
]
each_dtype = pytest.mark.parametrize(("dtype", "parameters"), DTYPES, ids=str)


def strided_inputs(dtype, shapes=((3, 4), (3, 4, 5), (3, 4, 5, 2), (2, 4, 3, 2, 2))):
    """Every order of the axes, dense and with gaps."""
    for shape in shapes:
        for order, gap in itertools.product(itertools.permutations(range(len(shape))), (1, 2)):
            if len(shape) < 5 or order[0] == 0:
                strides = torch.empty_permuted(shape, order).stride()
                strides = [stride * gap for stride in strides]
                yield torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def state_for(parameters, training=True):
    vector = torch.empty(4, dtype=parameters or torch.float32, device="cuda")
    weight = vector if parameters else None
    return State(vector, vector, weight, weight, training, 0.1, 1e-5)


@each_dtype
@pytest.mark.parametrize("training", [True, False])
def test_cudnn_is_chosen_as_torch_chooses_it(dtype, parameters, training):
    batches = [(size, 4, 2) for size in (2, 65_535, 65_536, 880_801, 880_802)]
    shapes = [(3, 4), (3, 4, 2, 2, 2), (2, 4, 2**28 - 1), (2, 4, 2**28), *batches]
    for shape, enabled in itertools.product(shapes, (True, False)):
        with FakeTensorMode(), torch.backends.cudnn.flags(enabled):
            x, state = (
                torch.empty(shape, dtype=dtype, device="cuda"),
                state_for(parameters, training),
            )
            chosen = parameters and torch._C._select_batch_norm_backend(
                x, state.weight, state.bias, *state[:2], training, state.eps
            )
            assert layout._suits_cudnn(x, state) == (chosen == torch._C._BatchNormBackend.Cudnn)


@each_dtype
@pytest.mark.parametrize("compiling", [False, True], ids=["eager", "compiling"])
def test_strides_are_those_of_stock_on_fake_tensors(dtype, parameters, compiling, monkeypatch):
    monkeypatch.setattr(dn._norm.layout, "is_compiling", lambda: compiling)
    with FakeTensorMode():
        state = state_for(parameters, training=False)
        for x in strided_inputs(dtype):
            arranged = layout.in_stock_layout(x, state)
            assert arranged.stride() == F.batch_norm(x, *state[:7]).stride(), x.stride()
            assert compiling or (arranged is x) == (arranged.stride() == x.stride())


@pytest.mark.parametrize(
    ("shape", "strides", "dtype", "synchronized", "expected"),
    [
        ((3, 4, 5), (20, 1, 4), torch.bfloat16, False, (20, 1, 4)),
        ((3, 4, 5), (20, 1, 4), torch.float32, False, (20, 5, 1)),
        ((3, 4, 5), (20, 1, 4), torch.bfloat16, True, (20, 5, 1)),
        ((3, 4, 1, 1), (4, 1, 4, 4), torch.float32, False, (4, 1, 4, 4)),
        ((3, 4, 5, 2), (40, 1, 8, 4), torch.float32, True, (40, 1, 8, 4)),
        ((3, 4, 5, 2), (80, 2, 16, 8), torch.float32, True, (40, 10, 2, 1)),
    ],
)
def test_strides_that_stocks_source_gives(shape, strides, dtype, synchronized, expected):
    with FakeTensorMode():
        x = torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
        arranged = layout.in_stock_layout(x, state_for(torch.float32), synchronized)
    assert arranged.stride() == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dynamo_traces_the_choice(dtype):
    torch.compiler.reset()
    compiled = torch.compile(layout.in_stock_layout, backend="eager", fullgraph=True)
    with FakeTensorMode():
        x = torch.empty_strided((3, 4, 5), (20, 1, 4), dtype=dtype, device="cuda")
        state = state_for(torch.float32)
        assert compiled(x, state).stride() == F.batch_norm(x, *state[:7]).stride()


@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "fallback"])
def test_group_norm_has_stocks_dtype_under_autocast(kernels, monkeypatch):
    monkeypatch.setattr(group_norm, "uses_kernels", lambda *tensors: kernels)
    with FakeTensorMode():
        x = torch.empty(2, 4, 3, 3, dtype=torch.bfloat16, device="cuda")
        slopes = x.new_empty(4)
        torch.set_autocast_enabled("cuda", True)  # Without a GPU, torch.autocast would decline.
        try:
            expected = F.group_norm(x, 2)
            outputs = [
                dn.functional.group_norm(x, 2, residual=x, activation="silu"),
                dn.functional.group_norm(x, 2, activation="prelu", negative_slope=slopes),
            ]
        finally:
            torch.set_autocast_enabled("cuda", False)
        assert [each.dtype for each in outputs] == [expected.dtype] * 2 == [torch.float32] * 2
        assert dn.functional.group_norm(x, 2).dtype == torch.bfloat16


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("training", [True, False])
def test_strides_are_those_of_stock_on_this_gpu(dtype, parameters, training):
    def model():
        norm = nn.BatchNorm2d(4, affine=bool(parameters), dtype=parameters, device="cuda")
        return nn.Sequential(norm, nn.ReLU(inplace=True)).train(training)

    stock, ours = model(), dn.convert(model())
    for x in strided_inputs(dtype, [(3, 4, 5, 2), (3, 4, 1, 1), (1, 4, 5, 1)]):
        assert ours(x.normal_()).stride() == stock(x).stride(), x.stride()
