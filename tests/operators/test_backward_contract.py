"""What autograd promises of every node: BatchNorm's, masked, synchronized, and LRN's."""

import copy
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn

from support.masking import pack, random_mask, scatter
from support.model_checks import randomize
from support.oracle import ACTIVATIONS, assert_near
from support.ranks import Ranks

SHAPE = 6, 4, 9
KINDS = [None, "relu", "silu"]


class Case:
    """One of our layers on this rank's share of a batch, beside stock on all of it."""

    def __init__(self, device, node, activation, dtype=torch.float64):
        self.node, self.activation, self.device = node, activation, device
        self.stock = randomize(nn.BatchNorm1d(SHAPE[1], dtype=dtype)).train(node != "frozen")
        make = dn.SyncBatchNorm if node == "synchronized" else dn.BatchNorm1d
        if node == "groups":
            self.stock, make = (
                randomize(nn.GroupNorm(2, SHAPE[1], dtype=dtype)),
                partial(dn.GroupNorm, 2),
            )
        self.layer = make(SHAPE[1], activation=activation, device=device, dtype=dtype)
        self.layer.train(node != "frozen").load_state_dict(self.stock.state_dict())
        self.mask = random_mask(SHAPE) if node == "masked" else torch.ones(SHAPE[::2]).bool()
        self.x, self.grad = torch.randn(2, *SHAPE, dtype=dtype)
        self.x.requires_grad_()
        self.input = self.own(self.x.detach()).requires_grad_()

    def own(self, whole):
        if self.node == "synchronized":
            whole = whole.chunk(dist.get_world_size())[dist.get_rank()]
        return whole.to(self.device, copy=True)

    def ours(self):
        if self.node == "lrn":
            return dn.functional.local_response_norm(self.input, 3, 0.5)
        if self.node == "groups":
            return self.layer(self.input)
        return self.layer(self.input, mask=self.own(self.mask) if self.node == "masked" else None)

    def expected(self, grad):
        if self.node == "lrn":
            y = F.local_response_norm(self.x, 3, 0.5)
        elif self.node == "groups":
            y = ACTIVATIONS[self.activation](self.stock(self.x))
        else:
            z = self.stock(pack(self.x, self.mask))
            y = scatter(ACTIVATIONS[self.activation](z), self.mask)
        return self.own(torch.autograd.grad(y, self.x, grad)[0])


class Drop(torch.autograd.Function):
    """Hands back an undefined gradient, as DDP does for an output that the loss ignores."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def undefined_stays_undefined(*arguments):
    case = Case(*arguments)
    leaves = case.input, *case.layer.parameters()
    for create_graph in (False, True):
        loss = Drop.apply(case.ours()).sum()
        grads = torch.autograd.grad(loss, leaves, create_graph=create_graph, allow_unused=True)
        assert grads == (None, None, None)


def tangent_is_kept(*arguments):
    case = Case(*arguments)
    tangent = torch.randn_like(case.grad)
    for create_graph in (False, True):
        y = case.ours()
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(case.own(case.grad), case.own(tangent))
            (result,) = torch.autograd.grad(y, case.input, dual, create_graph=create_graph)
            both = forward_ad.unpack_dual(result)
        for actual, grad in zip(both, (case.grad, tangent), strict=True):
            assert_near(actual, case.expected(grad))


def quantize(t):
    """It takes nothing but float32, as many such hooks do."""
    assert t.dtype == torch.float32
    return (t * 4096).round().int()


def lossy_hooks_cost_only_their_rounding(*arguments):
    for hooks in [(torch.Tensor.half, torch.Tensor.float), (quantize, lambda t: t / 4096)]:
        for block in (torch.enable_grad, dn.recompute):
            case = Case(*arguments, torch.float32)
            with saved_tensors_hooks(*hooks), block():
                y = case.ours()
            (actual,) = torch.autograd.grad(y, case.input, case.own(case.grad))
            assert_near(actual, case.expected(case.grad), 4e-3)


def data_write_gives_stocks_gradient_or_the_originals(*arguments):
    case = Case(*arguments)

    def write(layer):
        layer.weight.data.mul_(-0.5), layer.bias.data.add_(1)

    original, outputs = case.expected(case.grad), [case.ours(), case.ours()]
    case.stock.register_forward_hook(lambda layer, *_: write(layer) and None)
    allowed = original, case.expected(case.grad)
    write(case.layer)
    for y, create_graph in zip(outputs, (False, True), strict=True):
        (actual,) = torch.autograd.grad(y, case.input, case.own(case.grad), None, create_graph)
        assert any(torch.allclose(actual, each, rtol=0, atol=1e-12) for each in allowed)


def bias_may_change_before_backward(*arguments):
    case = Case(*arguments)
    y = case.ours()
    with torch.no_grad():
        case.layer.bias.add_(1)
    (actual,) = torch.autograd.grad(y, case.input, case.own(case.grad))
    assert_near(actual, case.expected(case.grad))


PROMISES = [
    undefined_stays_undefined,
    tangent_is_kept,
    lossy_hooks_cost_only_their_rounding,
    data_write_gives_stocks_gradient_or_the_originals,
    bias_may_change_before_backward,
]


@pytest.mark.parametrize("node", ["training", "frozen", "masked", "groups", "lrn"])
@pytest.mark.parametrize("promise", PROMISES)
def test_in_one_process(device, promise, node):
    for activation in KINDS:
        promise(device, node, activation)


def one_rank_has_no_gradient(*arguments):
    """Its input still affects the other rank's loss, through the statistics."""
    case, first = Case(*arguments), dist.get_rank() == 0
    case.grad[: SHAPE[0] // 2] = 0
    for create_graph in (False, True):
        y = Drop.apply(case.ours()) if first else case.ours()
        leaves, grad = (case.input, case.layer.weight), case.own(case.grad)
        dx, dweight = torch.autograd.grad(y, leaves, grad, None, create_graph, allow_unused=True)
        assert_near(dx, case.expected(case.grad))
        assert (dweight is None) == first
    dx.square().sum().backward()  # The ranks are still in step.


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_on_two_ranks(device, tmp_path):
    ranks = Ranks(2, device, tmp_path)
    try:
        for promise in (*PROMISES, one_rank_has_no_gradient):
            for activation in KINDS:
                ranks.run(promise, "synchronized", activation)
    finally:
        ranks.stop()


class Workspaces(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for t in tree_leaves(result):
            if isinstance(t, torch.Tensor) and t.dtype == torch.uint8 and "dnnl" in func.name():
                self.storages.append(weakref.ref(t.untyped_storage()))
        return result


def test_the_bits_are_freed_by_a_checkpoint_and_else_by_backward():
    layer, x = dn.BatchNorm1d(4, activation="relu"), torch.randn(SHAPE, requires_grad=True)
    with Workspaces() as seen:
        outputs = [checkpoint(layer, x, use_reentrant=False)]
        for hooks in save_on_cpu(), saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
            with hooks:
                outputs.append(layer(x))
    assert [each() is None for each in seen.storages] == [True, False, False]
    loss = sum(outputs).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert not any(each() for each in seen.storages)
    with pytest.raises(RuntimeError, match="second time"):
        outputs[-1].sum().backward()


def test_one_dummy_tensor_for_both_running_statistics():
    x, ours, stock = torch.randn(SHAPE), torch.ones(4), torch.ones(4)
    actual = dn.functional.batch_norm(x, ours, ours, training=True)
    assert_close((actual, ours), (F.batch_norm(x, stock, stock, training=True), stock))


def test_half_precision_parameters_beside_float32_statistics(device):
    stock = randomize(nn.BatchNorm1d(4, device=device))
    for parameter in stock.parameters():
        parameter.data = parameter.data.bfloat16().float()
    model = dn.convert(nn.Sequential(copy.deepcopy(stock), nn.ReLU()))
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    x = torch.randn(SHAPE, device=device).bfloat16()
    assert_near(model(x), stock(x.float()).relu())
    assert_close(list(model.buffers()), list(stock.buffers()))
