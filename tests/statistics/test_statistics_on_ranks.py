"""Masks, freezing and guards in real processes. Each also computes the whole batch with stock."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from torch_dnnl_norm._sync import exchange

from support.masking import pack, poisoned, random_mask, scatter
from support.model_checks import randomize
from support.oracle import ACTIVATIONS
from support.ranks import Ranks

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
SHAPE = 4, 3, 40


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    running = {kind: Ranks(2, kind, tmp_path_factory.mktemp("ranks")) for kind in ("cpu", "cuda")}
    yield running
    for ranks in running.values():
        ranks.stop()


def own(t, device):
    return t.detach().chunk(2)[dist.get_rank()].to(device, copy=True)


class Subclass(torch.Tensor):
    """Runs on the reference."""


def masked_job(device):
    masks = [random_mask(SHAPE, "padded"), random_mask(SHAPE)]
    masks[1][:2] = False  # The first rank has nothing.
    ways = "kernels", "reference", "second order", "recompute", "compiled"
    for mask, activation, way in itertools.product(masks, [None, "relu", "silu"], ways):
        if way == "compiled" and (activation != "relu" or device != "cpu"):
            continue
        stock = randomize(nn.BatchNorm1d(3, momentum=None).double())
        layer = dn.SyncBatchNorm(3, momentum=None, activation=activation).to(device, torch.float64)
        layer.load_state_dict(stock.state_dict())
        x, residual, grad = (poisoned(torch.randn(SHAPE).double(), mask) for _ in range(3))
        inputs = [own(t.requires_grad_(), device).requires_grad_() for t in (x, residual)]
        z = stock(pack(x, mask)) + pack(residual, mask)
        expected = scatter(ACTIVATIONS[activation](z), mask)

        run = (
            torch.compile(layer, backend="aot_eager", fullgraph=True)
            if way == "compiled"
            else layer
        )
        given = inputs[0].as_subclass(Subclass) if way == "reference" else inputs[0]
        with dn.recompute() if way == "recompute" else torch.enable_grad():
            y = run(given, inputs[1], mask=own(mask, device)).as_subclass(torch.Tensor)
            objective = y.sin()
        options = {"create_graph": way == "second order"}
        ours = torch.autograd.grad(objective, [*inputs, layer.weight], own(grad, device), **options)
        wanted = torch.autograd.grad(expected.sin(), [x, residual, stock.weight], grad, **options)
        assert_close([y, *ours[:2]], [own(t, device) for t in (expected, *wanted[:2])])
        dist.all_reduce(weight_grad := ours[2].detach())
        assert_close(
            [weight_grad, layer.state_dict()], [wanted[2], stock.state_dict()], check_device=False
        )
        if way == "second order":
            (second,) = torch.autograd.grad(ours[0].square().sum(), inputs[0])
            assert_close(second, own(torch.autograd.grad(wanted[0].square().sum(), x)[0], device))


def test_masks(pools, device):
    pools[device].run(masked_job)


def too_few_job(device):
    layer, x = dn.SyncBatchNorm(3, device=device), torch.randn(SHAPE, device=device)
    mask = torch.zeros(4, 40, dtype=torch.bool, device=device)
    mask[0, 0] = dist.get_rank() == 0
    assert not layer(x, mask=mask).any()
    assert_close(layer.state_dict(), nn.BatchNorm1d(3, device=device).state_dict())
    if device == "cpu":  # On a GPU the other rank's error is an assertion, which ends its process.
        with pytest.raises(
            RuntimeError, match=["mask to have shape", "another rank"][dist.get_rank()]
        ):
            layer(x, mask=mask if dist.get_rank() else mask[0])


def test_one_position_and_a_bad_mask(pools, device):
    pools[device].run(too_few_job)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.frozen = nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)
        self.masked, self.last = nn.BatchNorm1d(3), nn.BatchNorm1d(3)

    def body(self, x, mask):
        x = torch.relu(self.frozen(self.conv(x)))
        return torch.relu(self.last(self.masked(x, mask=mask)))

    def forward(self, x, mask):
        return checkpoint(self.body, x, mask, use_reentrant=False)


def together_job(device):
    stock = randomize(Net().double())
    model = dn.guard_statistics(copy.deepcopy(stock).to(device))
    dn.freeze(model.frozen)
    model = dn.convert(dn.SyncBatchNorm.convert_sync_batchnorm(model))
    parallel = DistributedDataParallel(model).train()
    stock.frozen.eval().requires_grad_(False)
    for _ in range(2):
        x, mask = torch.randn(SHAPE).double(), random_mask(SHAPE)
        with mock.patch.object(exchange, "gather", wraps=exchange.gather) as gather:
            y = parallel(own(x, device), own(mask, device))
        assert gather.call_count == 2  # None for the frozen layer.
        y.sin().mean().backward()
        rows = stock.masked(pack(torch.relu(stock.frozen(stock.conv(x))), mask))
        torch.relu(stock.last(scatter(rows, mask))).sin().mean().backward()
    grads = [[p.grad for p in each.parameters()] for each in (model, stock)]
    assert_close(*grads, check_device=False)
    if dist.get_rank() == 1:  # One rank's overflow reaches every rank's statistics.
        x.fill_(torch.nan)
    assert parallel(own(x, device), own(mask, device)).isnan().any()
    for name in ("masked", "last"):
        stock.get_submodule(name).num_batches_tracked += 1
    assert_close(model.state_dict(), stock.state_dict(), check_device=False)


def test_all_three_under_ddp(pools, device):
    pools[device].run(together_job)
