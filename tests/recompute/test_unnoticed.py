"""No program can tell that it runs in a recompute block, and the block costs it no memory."""

import contextlib
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import torch_dnnl_norm as dn
from benchmarks.memory import allocations
from torch_dnnl_norm._core import torch_private
from torch_dnnl_norm._recompute import backend_flags, is_active
from torch_dnnl_norm._recompute.ledger import Ledger

from support.rebuilding import SMALLEST, counting_rebuilds

same_bits = partial(assert_close, rtol=0, atol=0)


def compare(program, block=dn.recompute):
    """`program` takes two saved activations, and gives tensors. It must reach a rebuild."""
    results = []
    for each in (contextlib.nullcontext, block):
        torch.manual_seed(0)
        leaf = torch.randn(2, 16, 8, requires_grad=True)
        with counting_rebuilds() as rebuilds:
            with each():
                a, b = leaf.cumsum(1).sin().cumsum(2).tanh().unbind()
                outputs = [F.gelu(a + b).cos(), *program(a, b)]
                values = [output.detach().clone() for output in outputs]
                loss = sum(output.sin().sum() for output in outputs)
                del a, b, outputs
            loss.backward()
        results.append((values, leaf.grad, torch.get_rng_state()))
    same_bits(*results)
    assert rebuilds


class Tagged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.factor = 3
        ctx.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].factor


class Reusing(torch.autograd.Function):
    """Its backward writes over what only it has saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square() / 2

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].mul_(grad)


def reused(a, b):
    h = a.cumsum(0)
    return h.repeat(4, 1), Reusing.apply(h)


def fast_encoder(a, b):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1).eval()
    with torch.no_grad():
        return [encoder(a[None], src_key_padding_mask=torch.arange(16)[None] > 9)]


def logged(a, b):
    h = a * b
    loss = h.sin()
    with torch.inference_mode():
        h.detach().numpy().mean()
    return [loss]


def dual(a, b):
    with forward_ad.dual_level():
        return list(forward_ad.unpack_dual((forward_ad.make_dual(a, b) * 2).sin_().exp()))


def made_parameter(a, b):
    return [nn.Parameter(a * b) * a]


PROGRAMS = {
    "a weighted loss": lambda a, b: [F.l1_loss(a, b, weight=torch.rand(16, 8))],
    "the encoder's fast path": fast_encoder,
    "a saved tensor's attribute": lambda a, b: [Tagged.apply(a * b)],
    "a backward that reuses its input": reused,
    "inference mode": logged,
    "grad": lambda a, b: [torch.func.grad(lambda t: (t * b).sin().sum())(a)],
    "jacrev": lambda a, b: [torch.func.jacrev(torch.sin)(a[0])],
    "jvp": lambda a, b: torch.func.jvp(lambda t: (t * b).tanh(), (a,), (b,)),
    "vmap": lambda a, b: [torch.vmap(lambda s, t: (s * t).relu_())(a, b)],
    "functionalize": lambda a, b: [torch.func.functionalize(lambda t: (t * 2).sin_())(a)],
    "dual tensors": dual,
    "a trace": lambda a, b: [torch.jit.trace(lambda t: (t * 2).relu_().sin(), a.detach())(b)],
    "a new parameter": made_parameter,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_stocks_bits(name):
    compare(PROGRAMS[name])


def test_no_mode_and_no_hook_is_in_force_between_operators():
    with dn.recompute():
        x = torch.randn(8, requires_grad=True).exp().sin()
        assert is_active() and not torch.overrides.has_torch_function((x,))
        assert torch_private.dispatch_modes() == 0
        assert torch_private.innermost_saved_hooks(True) is None


def test_the_profiler_sees_the_block_and_may_start_or_stop_within_it():
    def profiled(a, b):
        with torch.profiler.profile(record_shapes=True) as profile:
            result = (a * b).sin()
        assert {"aten::mul", "aten::sin"} <= {event.name for event in profile.events()}
        return [result]

    compare(profiled)
    with torch.profiler.profile(profile_memory=True):
        compare(lambda a, b: [])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_collective_is_a_write(is_async, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    inputs, weight = torch.randn(2, 64, 4), torch.randn(16, 4)

    def gradient(store, block, rank):
        group, w = dist.ProcessGroupGloo(store, rank, 2), weight.clone().requires_grad_()
        with block():
            h = F.linear(inputs[rank], w)
            work = dist.all_reduce(h.detach(), group=group, async_op=is_async)
            loss = (work is None or work.wait()) * (h * 2).sin().sum()
            del h, work
        return torch.autograd.grad(loss, w), group  # The group must outlive its peer's collective.

    with ThreadPoolExecutor(2) as pool, counting_rebuilds():
        stock, ours = (
            [grad for grad, _ in list(pool.map(partial(gradient, dist.HashStore(), block), (0, 1)))]
            for block in (contextlib.nullcontext, dn.recompute)
        )
    same_bits(ours, stock)


def test_a_rebuild_uses_the_weight_that_autocast_had_cached():
    gradients = []
    for block in (contextlib.nullcontext, dn.recompute):
        torch.manual_seed(0)
        layer, x = nn.Linear(4, 64), torch.randn(256, 4)
        with torch.autocast("cpu"), counting_rebuilds() as rebuilds:
            layer(x)
            layer.weight.data.mul_(2)
            with block():
                loss = layer(x).sin().sum()
            gradients.append(torch.autograd.grad(loss, layer.weight))
    same_bits(*gradients)
    assert rebuilds


def test_a_rebuild_on_another_thread_leaves_the_number_of_threads_alone(threads):
    def read_threads():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    threads(2)
    with counting_rebuilds() as rebuilds, ThreadPoolExecutor(1) as pool:
        pool.submit(torch.get_num_threads).result()  # That thread starts with two.
        threads(3)
        with dn.recompute():
            loss = torch.randn(100_003, requires_grad=True).exp().sigmoid().sin().sum()
        threads(1)
        pool.submit(loss.backward).result()
        assert rebuilds and pool.submit(torch.get_num_threads).result() == 2
    assert torch.get_num_threads() == read_threads() == 1


@pytest.mark.parametrize("count", [1, 3])
def test_a_rebuild_splits_its_work_as_forward_did(count, threads):
    """A loop's last few elements are not vectorized, and may be rounded otherwise."""
    x, gradients = torch.randn(200_003, requires_grad=True), []
    for block in (contextlib.nullcontext, dn.recompute):
        threads(count)
        weight = torch.ones_like(x).requires_grad_()
        with block():
            loss = (F.mish(x.cumsum(0).sin().cumsum(0).cos()) * weight).sum()
        threads(5)
        gradients.append(torch.autograd.grad(loss, weight))
    same_bits(*gradients)


def test_a_rebuild_leaves_a_precision_following_its_parent():
    layer = nn.Linear(4, 64)
    with counting_rebuilds() as rebuilds:
        with dn.recompute():
            loss = layer(torch.randn(256, 4)).sin().sum()
        with torch.backends.flags(fp32_precision="tf32"):
            loss.backward()
    assert rebuilds and torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_a_convolution_that_cudnn_would_time_anew_is_stored():
    cuda, convolution = torch.device("cuda"), torch.ops.aten.convolution.default
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert not backend_flags.is_repeatable(convolution, cuda)
        assert backend_flags.is_repeatable(torch.ops.aten.mm.default, cuda)
        assert backend_flags.is_repeatable(convolution, torch.device("cpu"))
    assert backend_flags.is_repeatable(convolution, cuda)


def test_small_results_never_reach_python(monkeypatch):
    monkeypatch.delenv(SMALLEST)
    cell, x, calls = nn.LSTMCell(256, 256), torch.randn(16, 256), []

    def note(frame, event, _):
        if event == "call" and "torch_dnnl_norm" in frame.f_code.co_filename:
            calls.append(frame.f_code.co_name)

    with dn.recompute():
        state = cell(x, cell(x))  # The watcher asks about each operator once.
        sys.setprofile(note)
        try:
            cell(x, state)
            small, _ = list(calls), x.repeat(16, 1).requires_grad_().sin()
        finally:
            sys.setprofile(None)
    assert not small and "offer" in calls


def test_the_smallest_size_is_checked(monkeypatch):
    monkeypatch.setenv(SMALLEST, "1 MB")
    with pytest.raises(ValueError, match=SMALLEST), dn.recompute():
        pass
    assert not is_active()


def test_an_operator_that_raises_leaves_nothing_behind():
    def failing(a, b):
        with pytest.raises(RuntimeError, match="must match"):
            a.exp().mul_(b.T)
        assert torch_private.innermost_saved_hooks(True) is None
        return [a * b]

    compare(failing)
    with pytest.raises(RuntimeError, match="must match"), dn.recompute():
        h = torch.randn(4, 3, requires_grad=True).exp()
        h * h.T
    assert not is_active() and torch_private.innermost_saved_hooks(True) is None
    torch._lazy_clone(h.detach())  # It would refuse a storage that still had our tripwire.


def test_an_interrupt_within_a_callback_is_not_lost():
    x = torch.randn(8, requires_grad=True)
    interrupted = mock.patch.object(Ledger, "offer", side_effect=KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt), interrupted, dn.recompute():
        x.cumsum(0) * 2
    assert not is_active()


def test_a_block_in_a_generator_may_be_closed_on_another_thread():
    def steps():
        with dn.recompute():
            yield torch.randn(8, requires_grad=True).exp()

    def run():
        next(generator := steps())
        with ThreadPoolExecutor(1) as other:
            other.submit(generator.close).result()
        assert not is_active()
        compare(lambda a, b: [])

    # As with `no_grad`, the first thread is left with some of the block's settings.
    with ThreadPoolExecutor(1) as first:
        first.submit(run).result()


def test_a_block_in_a_generator_may_be_closed_during_an_operator():
    def steps():
        with dn.recompute():
            yield

    def pack(tensor):
        generator.close()
        return tensor.detach()

    x = torch.randn(8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        next(generator := steps())
        y = x.exp().sin()
    assert not is_active() and torch_private.innermost_saved_hooks(True) is None
    same_bits(*(torch.autograd.grad(each.sum(), x) for each in (y, x.exp().sin())))


def shallow(a, b, c, x):
    return c(a(x) + b(x))


def scores(q, bias):
    result = q @ q.mT
    for _ in range(4):
        result = result + bias
    return result.softmax(-1)


def collected(layers, x, features):
    """The program keeps every activation, so that rebuilding any would save nothing."""
    features.clear()
    for layer in layers:
        features.append(x := layer(x))
    return x


@pytest.mark.parametrize("name", ["shallow", "scores", "collected"])
def test_the_block_adds_next_to_nothing_to_a_peak(name):
    layers = [
        nn.Linear(64, 64),
        nn.GELU(),
        nn.LayerNorm(64),
        nn.AvgPool1d(4),
        nn.Linear(16, 64),
    ] * 3
    forward = {
        "shallow": partial(
            shallow, nn.Linear(8, 128), nn.Linear(8, 128), nn.Linear(128, 8), torch.randn(4096, 8)
        ),
        "scores": partial(
            scores, torch.randn(16, 256, 8, requires_grad=True), torch.randn(256, 256)
        ),
        "collected": partial(collected, layers, torch.randn(4096, 64), []),
    }[name]

    def peak(block):
        return allocations(lambda: block()(forward)().sum(), "cpu")[1]

    peak(torch.enable_grad)  # From now on the parameters have gradients.
    assert peak(dn.recompute) <= 1.06 * peak(torch.enable_grad)


def test_a_dropped_operand_is_kept_only_if_small_and_only_briefly():
    with dn.recompute():
        small = torch.randn(1, 4, 8, 8, requires_grad=True).cumsum(1)
        large = F.interpolate(small, scale_factor=2)
        memory = weakref.ref(small.untyped_storage())
        del small
        assert memory() is not None
        for _ in range(8):
            large = large + 1
        assert memory() is None
