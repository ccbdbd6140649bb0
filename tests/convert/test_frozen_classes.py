"""Another library's frozen BatchNorm is fused from its own source, as any block is."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support.blocks import PLAIN, RELU, images
from support.model_checks import assert_same_step, compiled_calls, fused_calls, pair, randomize


def spread(m):
    vectors = m.running_mean, m.running_var, m.weight, m.bias
    return [vector.reshape(1, -1, 1, 1) for vector in vectors]


def scale_and_shift(m, x):
    mean, var, weight, bias = spread(m)
    scale = weight * (var + m.eps).rsqrt()
    return x * scale + (bias - mean * scale)


def as_the_formula(m, x):
    mean, var, weight, bias = spread(m)
    return weight * ((x - mean) / torch.sqrt(var + m.eps)) + bias


def in_the_inputs_dtype(m, x):
    scale = m.weight * (m.running_var + m.eps).rsqrt()
    shift = (m.bias - m.running_mean * scale).view(-1, 1, 1)
    return x * scale.view(-1, 1, 1).to(x.dtype) + shift.to(x.dtype)


def as_a_function(m, x):
    return F.batch_norm(x, m.running_mean, m.running_var, m.weight, m.bias, eps=m.eps)


def detaching(m, x):
    mean, var, weight, bias = spread(m)
    return (x - mean) * (weight.detach() / (var + m.eps).sqrt()) + bias


def clamping(m, x):
    return scale_and_shift(m, x).clamp(max=3)


def with_a_switch(m, x):
    return x if m.num_features == 4 else as_a_function(m, x)


def along_the_last_axis(m, x):
    return x * m.weight[[0, 1, 2, 3, 0]] + m.bias[0]


def scaled_afterwards(m, x):
    return (x + m.bias.view(-1, 1, 1)) * m.weight.view(-1, 1, 1)


def using_its_input_twice(m, x):
    return x * m.weight.view(-1, 1, 1) * x


FORWARDS = {
    **dict.fromkeys([scale_and_shift, as_the_formula, in_the_inputs_dtype], (RELU,)),
    **dict.fromkeys([as_a_function, detaching], (RELU,)),
    **dict.fromkeys([clamping, scaled_afterwards, using_its_input_twice], (PLAIN,)),
    **dict.fromkeys([with_a_switch, along_the_last_axis], ()),
}
each_forward = pytest.mark.parametrize("forward", FORWARDS, ids=lambda each: each.__name__)


def chain(forward, activation=nn.ReLU):
    frozen = type("FrozenBatchNorm2d", (nn.BatchNorm2d,), {"forward": forward})
    return nn.Sequential(nn.Conv2d(4, 4, 1), frozen(4, eps=0.1), activation())


@each_forward
def test_it_computes_what_its_source_says(forward):
    stock, ours = pair(chain(forward))
    for layout in (torch.contiguous_format, torch.channels_last):
        x = images().contiguous(memory_format=layout)
        assert_same_step(stock, ours, x)
        assert ours(x).stride() == stock(x).stride()
    assert tuple(fused_calls(ours, x)) == FORWARDS[forward]
    if FORWARDS[forward] == (RELU,):
        assert dn.report(ours)[0].activation == "relu" and compiled_calls(ours, x)[1] == [RELU]


@each_forward
def test_it_keeps_its_dtype_under_autocast(forward):
    stock = randomize(chain(forward))
    ours, x = dn.convert(copy.deepcopy(stock)), images().float() / 3
    with torch.autocast("cpu"):
        assert_close(ours(x), stock(x), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_it_may_be_loaded_again_before_backward(activation):
    models, x = pair(chain(scale_and_shift, activation)), images()
    for model in models:
        model[1].requires_grad_(False)
        loss = model(x).sum()
        model[1].load_state_dict({k: v * 2 for k, v in model[1].state_dict().items()})
        loss.backward()
    assert_close(*(model[0].weight.grad for model in models))


def test_a_decorator_that_it_shares_says_nothing_of_other_layers():
    def counted(function):
        @functools.wraps(function)
        def wrapper(*args):
            calls.append(function)
            return function(*args)

        return wrapper

    live = type("Live", (nn.BatchNorm2d,), {"forward": counted(nn.BatchNorm2d.forward)})
    stock, ours = pair(nn.Sequential(*chain(counted(scale_and_shift)), live(4), nn.ReLU()))
    calls = []
    assert_same_step(stock, ours, images())
    assert len(calls) == 4 and fused_calls(ours, images()) == [RELU, RELU]
