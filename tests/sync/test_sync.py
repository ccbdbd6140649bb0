"""SyncBatchNorm in real processes. Each also computes the whole batch with stock, in float64."""

import contextlib
import copy
import hashlib
import itertools
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from torch_dnnl_norm._batch_norm.state import state_of, update_running
from torch_dnnl_norm._norm.epilogue import Epilogue
from torch_dnnl_norm._sync import exchange, reference, training
from torch_dnnl_norm._sync import function as sync_function

from support import emulation
from support.oracle import (
    ACTIVATIONS,
    DTYPES,
    LAYOUTS,
    TOLERANCE,
    assert_near,
    away_from_kinks,
    exact,
)
from support.ranks import Ranks, in_one_graph

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    running = {}

    def pool(size, device):
        if (size, device) not in running:
            running[size, device] = Ranks(size, device, tmp_path_factory.mktemp("ranks"))
        return running[size, device]

    yield pool
    for ranks in running.values():
        ranks.stop()


@pytest.fixture(params=[2, 3])
def ranks(request, pools, device):
    return pools(request.param, device)


@pytest.fixture
def pair(pools, device):
    return pools(2, device)


@pytest.fixture
def trio(pools, device):
    return pools(3, device)


class Subclass(torch.Tensor):
    """Runs on the reference."""


class Collectives(TorchDispatchMode):
    """Records the number of values that each collective sends."""

    def __init__(self):
        super().__init__()
        self.sizes, self.names = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace and "wait" not in func.__name__:
            self.names.add(func.name())
            self.sizes.append(min(t.numel() for t in args if isinstance(t, torch.Tensor)))
        return func(*args, **(kwargs or {}))


def mine(whole, batches, group=None):
    return whole.split(batches[: dist.get_world_size(group)])[dist.get_rank(group)]


def summed(tensor, group=None):
    total = tensor.to(torch.float64, copy=True)
    dist.all_reduce(total, group=group)
    return total


def digest(*tensors):
    return hashlib.sha256(repr([t.tolist() for t in tensors]).encode()).hexdigest()


def check_layer(
    device, batches=(3, 1, 2), shape=(5, 3, 7), dtype=torch.float64, layout="planar",
    activation="relu", adds=False, offset=0.0, group=None, wrap=lambda layer: layer,
    parameter_dtype=None, **options,
):  # fmt: skip
    """Two steps against stock on the whole batch. Returns a digest of the running statistics."""
    wide = parameter_dtype or torch.promote_types(dtype, torch.float32)
    stock = nn.BatchNorm1d(shape[0], dtype=torch.float64, **options)
    for parameter in stock.parameters():
        parameter.data.copy_(torch.randn(shape[0]).to(wide))
    layer = dn.SyncBatchNorm(
        shape[0], process_group=group, device=device, dtype=wide, activation=activation, **options
    )
    layer.load_state_dict(stock.state_dict())
    call = wrap(layer)
    size = sum(batches[: dist.get_world_size(group)])
    for _ in range(2):
        x, residual, grad = (torch.randn(size, *shape, dtype=torch.float64) for _ in range(3))
        x, residual = (exact(t.to(dtype), True) for t in (x + offset, residual))
        z = stock((x - offset).reshape(size, shape[0], -1)).view(x.shape) + adds * residual
        grad = away_from_kinks(grad, z, activation).to(dtype)
        expected = ACTIVATIONS[activation](z)
        expected.backward(grad.double())

        def local(whole):
            return mine(whole.detach(), batches, group).to(device, dtype, copy=True)

        input = LAYOUTS[layout](local(x)).requires_grad_()
        addend = local(residual).requires_grad_() if adds else None
        output = call(input, addend)
        output.backward(local(grad))
        assert output.dtype == dtype and (not output.numel() or output.stride() == input.stride())
        pairs = [(output, expected), (input.grad, x.grad)]
        for actual, whole in pairs + ([(addend.grad, residual.grad)] if adds else []):
            assert_near(actual, mine(whole, batches, group), floor=whole.abs().max().item())

    # Each rank rounds its share in each of two steps, and then their sum.
    for ours, theirs in zip(layer.parameters(), stock.parameters(), strict=True):
        scale = summed(ours.grad.abs(), group).max().item()
        assert_near(summed(ours.grad, group), theirs.grad, 2 * TOLERANCE[wide], floor=scale)
    if layer.track_running_stats:
        moved = offset * (1 if layer.momentum is None else 1 - (1 - layer.momentum) ** 2)
        assert_near(layer.running_mean, stock.running_mean + moved, 2 * TOLERANCE[wide])
        assert_near(layer.running_var, stock.running_var, 2 * TOLERANCE[wide])
        assert layer.num_batches_tracked == 2
    return digest(*layer.buffers())


def agree(ranks, function, *arguments, **keywords):
    assert len(set(ranks.run(function, *arguments, **keywords))) == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_matches_one_process(ranks, activation, dtype):
    for layout, adds in itertools.product(LAYOUTS, [False, True]):
        agree(ranks, check_layer, activation=activation, dtype=dtype, layout=layout, adds=adds)


CASES = {
    "rank 2, one value on a rank": {"shape": (4,), "batches": (1, 6, 1)},
    "rank 3": {"shape": (1, 9)},
    "rank 5": {"shape": (3, 2, 3, 4), "layout": "channels_last"},
    "first rank empty": {"batches": (0, 3, 2), "adds": True},
    "second rank empty": {"batches": (3, 0, 0), "activation": "silu"},
    "large mean": {"dtype": torch.float32, "offset": 1e6},
    "large mean, empty rank": {"dtype": torch.float32, "offset": 1e6, "batches": (0, 3, 2)},
    "cumulative average, empty rank": {"momentum": None, "batches": (0, 3, 2)},
    "no parameters": {"affine": False},
    "no running statistics": {"track_running_stats": False},
    "half-precision parameters": {"dtype": torch.bfloat16, "parameter_dtype": torch.bfloat16},
}


@pytest.mark.parametrize("case", CASES)
def test_cases(ranks, case):
    agree(ranks, check_layer, **CASES[case])


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "counts,counted",
    [((5, 0, 9), 1), ((0, 3), 1), ((0, 1), 0), ((0, 0), 1), ((4, torch.nan), 0)],
    ids=str,
)
def test_merge_kernel_has_the_bits_of_the_reference(backend, counts, counted, dtype, cumulative):
    rows = torch.rand(len(counts), 1 + 2 * 300, dtype=torch.float64)
    rows[:, 0] = torch.tensor(counts)
    rows[:, 1:301] += 1e4
    running, counter = torch.rand(300, 2).to(dtype), torch.tensor(6, device=backend)
    ours = running.to(backend, copy=True)
    *actual, accepted = torch.ops.dnnl_norm._norm_merge(
        rows.to(backend), *ours.T, 0.3, counter, cumulative
    )
    expected = reference.merge(rows)
    update_running(*running.T, *expected, 1 / 7 if cumulative else 0.3)
    torch.testing.assert_close(
        [*actual, ours], [*expected, running], rtol=0, atol=0, equal_nan=True, check_device=False
    )
    assert counter.item() == 6 + counted and accepted.item() == (torch.nan not in counts)


def with_many_ranks(device):
    with mock.patch.object(sync_function, "MOST_RANKS_IN_KERNEL", 2):
        return check_layer(device, adds=True)


def test_more_ranks_than_the_kernel_adds(trio):
    agree(trio, with_many_ranks)


def on_the_emulator(device, **case):
    with emulation.emulate():
        return check_layer(device, adds=True, **case)


@pytest.mark.emulator
@pytest.mark.parametrize("case", ["first rank empty", "cumulative average, empty rank", "rank 5"])
def test_on_the_cuda_kernels(pools, case):
    agree(pools(3, "cpu"), on_the_emulator, **{k: v for k, v in CASES[case].items() if k != "adds"})


class OtherLaunches(TorchDispatchMode):
    """Records the operators, other than ours, that would launch a kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "dnnl_norm" and not func.is_view and "empty" not in func.name():
            self.names.append(func.name())
        return func(*args, **(kwargs or {}))


def count_launches(device, momentum):
    layer = dn.SyncBatchNorm(8, momentum=momentum, activation="relu")
    x, residual, grad = (torch.randn(99, 8, requires_grad=True) for _ in range(3))
    as_on_a_gpu = mock.patch.object(training, "_is_at_hand", lambda value: False)
    with as_on_a_gpu, emulation.emulate() as ours, OtherLaunches() as others:
        torch.autograd.grad(layer(x, residual), [x, residual, *layer.parameters()], grad)
    assert layer.num_batches_tracked == 1
    gather = "c10d::_allgather_base_"
    assert others.names == [gather, "aten::_assert_async.msg", gather]
    assert len(ours) == 7


@pytest.mark.emulator
@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_step_is_ten_launches(pools, momentum):
    pools(2, "cpu").run(count_launches, momentum)


def reference_on_rank_0(layer):
    if dist.get_rank() != 0:
        return layer
    return lambda x, residual: layer(x.as_subclass(Subclass), residual).as_subclass(torch.Tensor)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_rank_without_the_kernels(pair, activation):
    for case in ({"adds": True}, CASES["large mean"], CASES["first rank empty"]):
        agree(pair, check_layer, activation=activation, wrap=reference_on_rank_0, **case)


def saved_contiguous(layer):
    def call(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
            return layer(*inputs)

    return call


def test_saved_tensor_hooks_that_change_the_layout(pair):
    agree(pair, check_layer, layout="channels_last", wrap=saved_contiguous)


def known_values(device):
    rank = dist.get_rank()
    layer = dn.SyncBatchNorm(1, device=device)
    layer(torch.tensor([[0.0]] if rank == 0 else [[2.0], [4.0], [6.0]], device=device))
    assert layer.running_mean.item() == pytest.approx(0.3, rel=1e-6)
    assert layer.running_var.item() == pytest.approx(1.566667, rel=1e-6)

    before = digest(layer.running_mean, layer.running_var)
    layer(torch.empty(0, 1, device=device)).sum().backward()
    assert digest(layer.running_mean, layer.running_var) == before
    assert layer.weight.grad == 0 and layer.bias.grad == 0

    layer = dn.SyncBatchNorm(1, momentum=1.0, device=device, dtype=torch.float64)
    constant = torch.full((3 + 4 * rank, 1), 1e10 + 0.1, device=device, dtype=torch.float64)
    assert not layer(constant).any() and layer.running_var == 0


def test_known_values(pair):
    pair.run(known_values)


def in_subgroups(device):
    rank = dist.get_rank()
    two, one = dist.new_group([0, 2]), dist.new_group([1])
    if rank != 1:
        assert copy.deepcopy(dn.SyncBatchNorm(3, process_group=two)).process_group is two
        return check_layer(device, group=two)
    x = torch.randn(4, 3, device=device)
    for group in (one, two):  # As with stock, a rank outside the group is on its own.
        with Collectives() as sent:
            output = dn.SyncBatchNorm(3, process_group=group, device=device)(x)
        assert not sent.sizes and torch.equal(output, dn.BatchNorm1d(3, device=device)(x))


def test_subgroups(trio):
    first, _, last = trio.run(in_subgroups)
    assert first == last


def count_collectives(device):
    def sizes(layer):
        with Collectives() as sent:
            layer.to(device)(
                torch.randn(4, 6, 9, device=device, requires_grad=True)
            ).sum().backward()
        assert sent.names <= {"c10d::_allgather_base_"}  # Which every backend has.
        return sent.sizes

    assert sizes(dn.SyncBatchNorm(6, activation="silu", momentum=None)) == [13, 12]
    assert sizes(dn.SyncBatchNorm(6).eval()) == []
    assert sizes(dn.SyncBatchNorm(6, track_running_stats=False).eval()) == []
    assert sizes(dn.SyncBatchNorm(6, flags=dn.Flags.USE_GLOBAL_STATS)) == []


def test_one_small_collective_each_way_and_none_in_eval(ranks):
    ranks.run(count_collectives)


def without_values(device):
    """Meta tensors have no values, so this fails if the host reads one off the CPU."""
    layer = dn.SyncBatchNorm(3, momentum=None, activation="relu", device="meta")
    layer(torch.empty(4, 3, 2, device="meta", requires_grad=True)).sum().backward()
    if device == "cuda" and dist.get_backend() == "nccl":
        layer, x = dn.SyncBatchNorm(3, momentum=None).cuda(), torch.randn(4, 3, device=device)
        layer(x)
        torch.cuda.set_sync_debug_mode("error")
        layer(x).sum().backward()
        torch.cuda.set_sync_debug_mode("default")


def test_host_waits_for_no_device_value(pair):
    pair.run(without_values)


def only_one_rank_wants_the_input_gradient(device):
    whole = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    nn.BatchNorm1d(3).double()(whole).sin().sum().backward()
    x = mine(whole.detach(), (2, 3)).to(device).requires_grad_(dist.get_rank() == 0)
    dn.SyncBatchNorm(3).to(device, torch.float64)(x).sin().sum().backward()
    if x.requires_grad:
        assert_near(x.grad, whole.grad[:2])


def test_only_one_rank_wants_the_input_gradient(pair):
    pair.run(only_one_rank_wants_the_input_gradient)


def second_order(device, activation, batches):
    def penalize(function, x, residual):
        x, residual = x.clone().requires_grad_(), residual.clone().requires_grad_()
        (grad,) = torch.autograd.grad(function(x, residual).sin().sum(), x, create_graph=True)
        grad.square().sum().backward()
        return grad, x.grad, residual.grad

    stock = nn.BatchNorm1d(3).double()
    stock.weight.data.normal_()
    layer = dn.SyncBatchNorm(3, activation=activation).to(device, torch.float64)
    layer.load_state_dict(stock.state_dict())
    whole = torch.randn(2, sum(batches), 3, 4, dtype=torch.float64)
    expected = penalize(lambda x, r: ACTIVATIONS[activation](stock(x) + r), *whole)
    actual = penalize(layer, *(mine(t, batches).to(device) for t in whole))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, mine(theirs, batches))
    for ours, theirs in zip(layer.parameters(), stock.parameters(), strict=True):
        assert_near(summed(ours.grad), theirs.grad)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_create_graph(trio, activation):
    trio.run(second_order, activation, (3, 0, 2))


def learned_slope(device, wrap):
    """Only the converter gives this layer a PReLU, through the method that it calls."""
    stock = nn.Sequential(nn.BatchNorm1d(3), nn.PReLU()).double()
    layer, slope = dn.SyncBatchNorm(3).to(device, torch.float64), stock[1].weight.detach()
    whole, slope = torch.randn(5, 3, 4, dtype=torch.float64), slope.to(device).requires_grad_()

    def ours(x):
        state, epilogue = state_of(layer, True), Epilogue(None, "prelu", slope)
        x = x.as_subclass(Subclass) if wrap and dist.get_rank() == 0 else x
        return layer._normalize(x, state, epilogue, False).as_subclass(torch.Tensor)

    def gradients(function, x, slope):
        loss = function(x.requires_grad_()).sin().sum()
        first = torch.autograd.grad(loss, (x, slope), retain_graph=True)
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return first, torch.autograd.grad(grad.square().sum(), (x, slope))

    actual = gradients(ours, mine(whole, (2, 3)).to(device, copy=True), slope)
    for own, expected in zip(actual, gradients(stock, whole, stock[1].weight), strict=True):
        assert_near(own[0], mine(expected[0], (2, 3)))
        assert_near(summed(own[1]), expected[1])


@pytest.mark.parametrize("one_rank_without_kernels", [False, True])
def test_prelu(pair, one_rank_without_kernels):
    pair.run(learned_slope, one_rank_without_kernels)


def small_model(activation="relu"):
    norm = dn.SyncBatchNorm(4, activation=activation)
    return nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), norm, nn.Conv2d(4, 2, 1)).double()


def check_model(device, stock, model, batches=(3, 2, 1), side=4, forwards=1, tolerance=None,
                block=contextlib.nullcontext):  # fmt: skip
    """`model` under DDP against `stock` on the whole batch."""
    parallel = DistributedDataParallel(model.to(device))
    size = dist.get_world_size()
    wholes = torch.randn(forwards, sum(batches[:size]), 3, side, side, dtype=torch.float64)
    sum(stock(whole).sin().sum() for whole in wholes).backward()
    with block():
        loss = sum(parallel(mine(whole, batches).to(device)).sin().sum() for whole in wholes)
    (loss * size).backward()
    largest = max(p.grad.abs().max().item() for p in stock.parameters())
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, tolerance, floor=largest)
    for ours, theirs in zip(model.buffers(), stock.buffers(), strict=True):
        assert_near(ours.double(), theirs.double(), tolerance, floor=1.0)
    return digest(*model.buffers(), *(p.grad for p in model.parameters()))


def data_parallel(device, recomputes=False, **keywords):
    model = small_model()
    first, _, last = copy.deepcopy(model)
    stock = nn.Sequential(first, nn.BatchNorm2d(4), nn.ReLU(), last).double()
    block = dn.recompute if recomputes else contextlib.nullcontext
    return check_model(device, stock, model, block=block, **keywords)


@pytest.mark.parametrize("keywords", [{}, {"forwards": 2}, {"batches": (0, 3, 2)}], ids=str)
def test_ddp_with_and_without_recompute(ranks, keywords):
    digests = [ranks.run(data_parallel, recomputes, **keywords) for recomputes in (False, True)]
    assert len({*digests[0], *digests[1]}) == 1


def recomputed(device, activation):
    model, grads, memories = small_model(activation).to(device), [], []
    model[1].register_forward_hook(
        lambda *args: memories.append(weakref.ref(args[2].untyped_storage()))
    )
    x = mine(torch.randn(5, 3, 4, 4, dtype=torch.float64), (2, 3)).to(device)
    with dn.recompute():
        output = model(x)
    assert memories[0]() is None
    with Collectives() as sent:
        grads.append(torch.autograd.grad(output.square().sum(), list(model.parameters())))
    assert len(sent.sizes) == 1
    for output in (model(x), checkpoint(model, x, use_reentrant=False)):
        grads = torch.autograd.grad(output.square().sum(), list(model.parameters())), grads[-1]
        torch.testing.assert_close(*grads, rtol=0, atol=0)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_recompute_frees_the_output_and_sends_nothing_more(pair, activation):
    pair.run(recomputed, activation)


def compiled(device, backend, **case):
    torch._dynamo.reset()
    options = {"backend": backend, "fullgraph": in_one_graph(device)}
    return check_layer(device, wrap=lambda layer: torch.compile(layer, **options), **case)


def compiled_on_rank_0(device):
    return compiled(device, "aot_eager") if dist.get_rank() == 0 else check_layer(device)


def test_compiled_and_eager_ranks_understand_each_other(pair):
    agree(pair, compiled_on_rank_0)


def compiled_without_a_functional_collective(device):
    torch._dynamo.reset()
    graphs = []

    def wrap(layer):
        def call(x, residual):
            return layer(x * 1, residual) * 1

        return torch.compile(call, backend=lambda graph, _: graphs.append(graph.code) or graph)

    with mock.patch.object(exchange, "_FUNCTIONAL", set()):
        result = check_layer(device, wrap=wrap, adds=True)
    assert graphs and not any("c10d" in code for code in graphs)
    return result


def test_compile_on_a_backend_without_the_functional_collective(pair):
    agree(pair, compiled_without_a_functional_collective)


def alone(device, compiler=None):
    """One GPU is enough for NCCL, if the only rank goes through the collectives all the same."""
    assert dist.get_backend() == ("nccl" if device == "cuda" else "gloo")
    with mock.patch.object(exchange, "FEWEST_PEERS", 1):
        if compiler:
            return compiled(device, compiler, adds=True)
        count_collectives(device)
        without_values(device)
        return check_layer(device, adds=True, momentum=None)


def test_one_rank_makes_the_collectives(pools, device):
    pools(1, device).run(alone)


def test_one_rank_makes_the_compiled_collectives(pools, device):
    pools(1, device).run(alone, "aot_eager")


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_compile(pair, activation):
    agree(pair, compiled, "aot_eager", activation=activation, adds=True, layout="channels_last")


def test_compile_with_inductor_and_an_empty_rank(pair):
    agree(pair, compiled, "inductor", dtype=torch.float32, momentum=None, batches=(0, 3), adds=True)


def compiled_dynamic(device):
    torch._dynamo.reset()
    group = dist.new_group([0, 1])
    call = torch.compile(
        lambda f, *args: f(*args), backend="aot_eager", fullgraph=in_one_graph(device), dynamic=True
    )
    for batches, stance in (((4, 6), "default"), ((8, 2), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check_layer(device, batches, group=group, wrap=lambda f: lambda *args: call(f, *args))


def test_compile_with_dynamic_shapes_in_a_subgroup(pair):
    pair.run(compiled_dynamic)


BAD_CALLS = {
    "channels": (lambda x: (x[:, :2],), RuntimeError, "expected 3 channels"),
    "rank": (lambda x: (x[0],), ValueError, "at least 2D"),
    "integers": (lambda x: (x.long(),), NotImplementedError, "dtype"),
    "dtype": (lambda x: (x.double(),), RuntimeError, "dtype"),
    "residual": (lambda x: (x, x[:1]), RuntimeError, "residual"),
    "no tensor": (lambda x: (None,), TypeError, "to be a tensor"),
}


def bad_call_on_rank_0(device, name):
    layer, x = dn.SyncBatchNorm(3), torch.randn(4, 3)
    before = digest(*layer.buffers())
    spoil, error, message = BAD_CALLS[name]
    if dist.get_rank() != 0:
        spoil, error, message = lambda x: (x,), RuntimeError, "another rank"
    with pytest.raises(error, match=message):
        layer(*spoil(x))
    assert digest(*layer.buffers()) == before
    check_layer(device)


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_input_raises_on_every_rank_and_keeps_them_in_step(pools, name):
    pools(3, "cpu").run(bad_call_on_rank_0, name)


def one_value_in_all(device):
    layer = dn.SyncBatchNorm(3)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(torch.randn(dist.get_rank(), 3))
    assert layer.num_batches_tracked == 0


def test_one_value_in_all_raises(pools):
    pools(2, "cpu").run(one_value_in_all)


def last_rank_dies(device):
    layer, x = dn.SyncBatchNorm(3), torch.randn(4, 3)
    layer(x)
    before = digest(*layer.buffers())
    dist.barrier()
    if dist.get_rank() == 2:
        os._exit(1)
    with pytest.raises(RuntimeError):
        layer(x)
    return digest(*layer.buffers()) == before


def test_survivors_of_a_dead_rank_raise(pools):
    ranks = pools(3, "cpu")
    try:
        assert ranks.run(last_rank_dies, survivors=2) == [True, True]
    finally:
        ranks.stop()


def library_model(name):
    if name == "timm":
        import timm

        return timm.create_model("test_efficientnet", num_classes=3)
    if name == "transformers":
        from transformers import ResNetConfig, ResNetModel

        config = ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
        return nn.Sequential(ResNetModel(config).embedder, ResNetModel(config).encoder.stages[0])
    from torchvision.models.resnet import BasicBlock

    shortcut = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8))
    return nn.Sequential(BasicBlock(3, 8, downsample=shortcut), BasicBlock(8, 8))


def converted_model(device, name, steps, hooked=False):
    stock = library_model(name).double()
    model = copy.deepcopy(stock)
    for step in steps:
        model = step(model)
    if hooked and dist.get_rank() == 0:  # This rank then fuses nothing.
        for module in model.modules():
            module.register_forward_hook(lambda *args: None)
    return check_model(device, stock, model, side=32, tolerance=1e-10, block=dn.recompute)


SYNCHRONIZE = dn.SyncBatchNorm.convert_sync_batchnorm
ROUTES = {
    "stock model": [SYNCHRONIZE],
    "converted model": [dn.convert, SYNCHRONIZE],
    "stock's layers": [nn.SyncBatchNorm.convert_sync_batchnorm, dn.convert],
}


@pytest.mark.parametrize("route", ROUTES)
def test_whole_model_under_ddp(ranks, route):
    pytest.importorskip("torchvision")
    agree(ranks, converted_model, "torchvision", ROUTES[route])


@pytest.mark.parametrize("name", ["torchvision", "timm", "transformers"])
@pytest.mark.parametrize("hooked", [False, True])
def test_libraries_with_hooks_on_one_rank(pair, name, hooked):
    pytest.importorskip(name)
    agree(pair, converted_model, name, ROUTES["converted model"], hooked)


def compiled_model(device, backend):
    torch._dynamo.reset()
    stock = library_model("torchvision")[0].double()
    model = SYNCHRONIZE(dn.convert(copy.deepcopy(stock)))
    model.compile(backend=backend, fullgraph=in_one_graph(device))
    return check_model(device, stock, model)


@pytest.mark.parametrize("compiler", ["aot_eager", "dnnl_norm"])
def test_compiled_model_under_ddp(pair, compiler):
    pytest.importorskip("torchvision")
    agree(pair, compiled_model, compiler)


def traced(device):
    check_layer(device, wrap=lambda layer: torch.fx.symbolic_trace(Calls(layer)), adds=True)
    if hasattr(torch.jit, "trace"):
        with pytest.raises(RuntimeError, match="cannot record"):
            torch.jit.trace(dn.SyncBatchNorm(3, device=device), torch.randn(2, 3, device=device))


class Calls(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, residual):
        return self.layer(x, residual)


def test_tracing_never_drops_the_synchronization(pair):
    pair.run(traced)


def distributed_tensor(device):
    from torch.distributed.tensor import DTensor, Shard

    mesh = dist.init_device_mesh(device, (2,))
    x = DTensor.from_local(torch.randn(4, 3, device=device), mesh, [Shard(0)])
    layer = dn.SyncBatchNorm(3, device=device)
    with pytest.raises(TypeError, match=r"got a DTensor: pass input\.to_local"):
        layer(x)
    assert layer(x.to_local()).shape == (4, 3) and layer.num_batches_tracked == 1


def test_a_dtensor_is_refused_by_name(pools):
    pools(2, "cpu").run(distributed_tensor)
