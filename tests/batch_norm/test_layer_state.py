"""Every way of running a layer follows stock's rules for its mode, counter and momentum."""

import copy
import warnings

import pytest
import torch
from torch import fx, nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils import checkpoint

import torch_dnnl_norm as dn

from support.model_checks import randomize


def ours_like(stock, cls=dn.BatchNorm1d):
    layer = cls(3, momentum=stock.momentum, track_running_stats=stock.running_mean is not None)
    layer.double().load_state_dict(stock.state_dict())
    layer.track_running_stats = stock.track_running_stats
    return layer


def script(layer):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(layer)


def compiled(layer):
    torch.compiler.reset()
    layer.compile(backend="aot_eager", fullgraph=True)
    return layer


WAYS = {
    "module": ours_like,
    "synchronized": lambda stock: ours_like(stock, dn.SyncBatchNorm),
    "converted": lambda stock: dn.convert(copy.deepcopy(stock)),
    "scripted": lambda stock: script(ours_like(stock)),
    "traced by fx": lambda stock: fx.symbolic_trace(ours_like(stock)),
    "compiled": lambda stock: compiled(ours_like(stock)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("tracking", ["always", "never", "no longer"])
def test_follows_stock(tracking, momentum, way):
    stock = nn.BatchNorm1d(3, momentum=momentum, track_running_stats=tracking != "never").double()
    randomize(stock).track_running_stats = tracking == "always"
    layer = WAYS[way](stock)
    for training in (True, True, False, True):
        x = torch.randn(6, 3, dtype=torch.float64) + 5
        assert_close(layer.train(training)(x), stock.train(training)(x))
        assert_close(dict(layer.state_dict()), dict(stock.state_dict()))


@pytest.mark.parametrize("way", ["module", "converted", "compiled"])
def test_the_first_batch_of_a_cumulative_average_forgets_the_past(way):
    layer = WAYS[way](nn.BatchNorm1d(3, momentum=None).double()).float()
    layer.running_mean.fill_(1e12)
    layer(torch.tensor([[1.0] * 3, [4.0] * 3]))
    assert layer.running_mean.tolist() == [2.5] * 3


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_statistics_keep_their_version(device, dtype, momentum):
    layer = dn.BatchNorm1d(3, momentum=momentum, device=device, dtype=dtype)
    versions = layer.running_mean._version, layer.running_var._version
    layer(torch.randn(4, 3, device=device, dtype=dtype) + 9)
    assert layer.running_mean.min() > 0.5
    assert (layer.running_mean._version, layer.running_var._version) == versions


@pytest.mark.parametrize("cls", [dn.BatchNorm1d, dn.SyncBatchNorm])
@pytest.mark.parametrize(
    "tool",
    [
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus()),
        lambda layer: prune.l1_unstructured(layer.requires_grad_(False), "bias", 1),
        lambda layer: vars(layer).update(weight=torch.full((3,), 2.0, dtype=torch.float64)),
    ],
    ids=["parametrized", "pruned", "shadowed"],
)
def test_a_copy_of_a_layer_whose_parameter_a_tool_has_moved(tool, cls):
    stock = randomize(nn.BatchNorm1d(3).double())
    layer, x = ours_like(stock, cls), torch.randn(4, 3, dtype=torch.float64)
    tool(stock), tool(layer)
    assert_close(copy.deepcopy(layer)(x), stock(x))
    assert layer.num_batches_tracked == 0


def test_fx_casts_the_residual_before_it_adds():
    layer = dn.BatchNorm1d(1, eps=1e-30, affine=False).eval()
    x, residual = torch.full((2, 1), -1.0).bfloat16(), torch.full((2, 1), 1.001)
    assert not fx.symbolic_trace(layer)(x, residual).any() and not layer(x, residual).any()


def test_selective_checkpointing_within_recompute_is_silent():
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    model = dn.convert(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU()))
    x = torch.randn(5, 3, requires_grad=True)
    with warnings.catch_warnings(), dn.recompute():
        warnings.simplefilter("error", FutureWarning)
        y = checkpoint.checkpoint(model, x, use_reentrant=False, context_fn=contexts)
    assert_close(*(torch.autograd.grad(z.sin().sum(), x) for z in (y, model(x))))
