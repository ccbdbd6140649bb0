"""Backward writes over the incoming gradient, but only where no program can tell."""

import contextlib

import pytest
import torch

import torch_dnnl_norm as dn

from support.marks import each_dtype, each_layout
from support.oracle import channels_last

SHAPE = 4, 19, 5, 7


@contextlib.contextmanager
def overwrites(expected):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    names = [event.name for event in profile.events()]
    assert names.count("dnnl_norm::_norm_backward_into") == expected


@each_layout
@each_dtype
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_gradient_that_nobody_holds_is_reused(backend, activation, dtype, layout):
    layer = dn.BatchNorm2d(SHAPE[1], activation=activation, device=backend, dtype=dtype)
    x, residual, grad = (layout(torch.randn(SHAPE).to(backend, dtype)) for _ in range(3))
    for training, inputs in (True, [x]), (True, [x, residual]), (False, [x, residual]):
        y = layer.train(training)(*(t.requires_grad_() for t in inputs))
        leaves = *inputs, *layer.parameters()
        expected = torch.autograd.grad(y, leaves, -grad, retain_graph=True)
        # Without an activation, the incoming gradient is the residual's.
        with overwrites(activation is not None or len(inputs) == 1):
            actual = torch.autograd.grad(-y, leaves, grad)
        assert all(map(torch.equal, actual, expected))


def passed_by_the_user(y, grad, seen):
    seen.append(-grad)
    return y, seen[0]


def kept_by_a_hook(keep):
    def use(y, grad, seen):
        y.register_hook(lambda g: seen.append(keep(g)))
        return -y, grad

    return use


def returned_by_a_hook(y, grad, seen):
    seen.append(-grad)
    y.register_hook(lambda g: seen[0])
    return -y, grad


def kept_by_a_node_hook(register):
    def use(y, grad, seen):
        negated = -y
        register(y.grad_fn, negated.grad_fn, lambda grads: seen.append(grads[0]))
        return negated, grad

    return use


def borrowed(lend):
    """The gradient is a new tensor on a new storage, but on memory that is not its own."""

    def use(y, grad, seen):
        seen.append(-grad)
        # This node's backward passes on an alias, which has no Python object.
        alias = torch.ops.aten._unsafe_view(y, y.shape)
        alias.register_hook(lambda g: lend(seen[0]))
        return -alias, grad

    return use


HOLDERS = {
    "the user": passed_by_the_user,
    "a hook": kept_by_a_hook(lambda g: g),
    "a hook, detached": kept_by_a_hook(torch.Tensor.detach),
    "a hook, as a view": kept_by_a_hook(lambda g: g[:]),
    "a hook's result": returned_by_a_hook,
    "a node's pre-hook": kept_by_a_node_hook(lambda ours, _, keep: ours.register_prehook(keep)),
    "a node's hook": kept_by_a_node_hook(
        lambda ours, _, keep: ours.register_hook(lambda _, grads: keep(grads))
    ),
    "the next node's hook": kept_by_a_node_hook(
        lambda _, later, keep: later.register_hook(lambda grads, _: keep(grads))
    ),
    "DLPack": borrowed(torch.from_dlpack),
}


@pytest.mark.parametrize("use", HOLDERS.values(), ids=HOLDERS)
def test_a_gradient_that_someone_holds_is_untouched(device, use):
    x, grad = torch.randn(2, *SHAPE, device=device)
    y, seen = dn.BatchNorm2d(SHAPE[1], activation="relu", device=device)(x.requires_grad_()), []
    with overwrites(0):
        torch.autograd.backward(*use(y, grad, seen))
    assert torch.equal(seen[0], -grad)


def test_a_gradient_that_is_retained_or_asked_for(device):
    x, grad = torch.randn(2, *SHAPE, device=device)
    y = dn.BatchNorm2d(SHAPE[1], activation="relu", device=device)(x.requires_grad_())
    assert torch.equal(torch.autograd.grad(-y, (y, x), grad, retain_graph=True)[0], -grad)
    y.retain_grad()
    (-y).backward(grad)
    assert torch.equal(y.grad, -grad)


def test_a_gradient_that_goes_to_several_nodes(device):
    """Only the last of them to run may have it, and none if a leaf keeps it."""
    layer = dn.BatchNorm2d(SHAPE[1], activation="relu", device=device)
    *leaves, grad = (torch.randn(SHAPE, device=device) for _ in range(4))
    first, second, third = (t.requires_grad_() for t in leaves)
    expected = [torch.autograd.grad(layer(x), x, -grad)[0] for x in (first, second)]
    with overwrites(1):
        actual = torch.autograd.grad(-(layer(first) + layer(second)), (first, second), grad)
    assert all(map(torch.equal, actual, expected))
    (-(layer(first) + third)).backward(grad)
    assert torch.equal(third.grad, -grad) and torch.equal(first.grad, expected[0])


def test_a_gradient_in_another_layout_gives_the_same_bits(backend):
    x, grad = torch.randn(2, *SHAPE, device=backend)
    y = dn.BatchNorm2d(SHAPE[1], device=backend)(x.requires_grad_())
    (expected,) = torch.autograd.grad(y, x, -grad, retain_graph=True)
    (actual,) = torch.autograd.grad(-y, x, channels_last(grad))
    assert torch.equal(actual, expected) and actual.stride() == x.stride()
