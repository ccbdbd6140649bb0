import contextlib
import copy
import gc
import threading
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import allow_mutation_on_saved_tensors, save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from torch_dnnl_norm._recompute.offers import Known

from support.oracle import ACTIVATIONS, DTYPES, GATED, LAYOUTS

MODIFIED = "modified by an inplace operation"


def memory_of(tensor):
    return weakref.ref(tensor.untyped_storage())


def aliasing_hooks():
    return saved_tensors_hooks(torch.Tensor.detach, lambda t: t)


class Net(nn.Module):
    """A convolution, our layer, and `reader`, which saves that layer's output."""

    def __init__(self, reader=None, activation="relu", **keywords):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm = dn.BatchNorm2d(4, activation=activation, **keywords)
        self.reader = reader or (lambda net, y: net.last(y))
        if self.norm.affine:
            self.norm.weight.data = torch.tensor([1.5, 0.0, -2.0, 1e-20])
            self.norm.bias.data.normal_()

    def normalize(self, x):
        return self.norm(self.first(x))

    def forward(self, x):
        y = self.normalize(x)
        if not torch.compiler.is_compiling():
            self.memory = memory_of(y)
        return self.reader(self, y).float().sin().sum()


class ResidualNet(Net):
    def __init__(self, kept, activation):
        super().__init__(activation=activation)
        self.kept, self.middle = kept, nn.Conv2d(4, 4, 1)

    def normalize(self, x):
        h = self.first(x)
        return self.norm(self.middle(h), h if self.kept else h.cumsum(1))


@pytest.fixture
def x(device):
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN's gradients vary from run to run.
        yield torch.randn(3, 3, 5, 7, device=device)


def compare(net, x, *, rebuilt=True, forward=Net.__call__, backward=torch.Tensor.backward,
            outside=contextlib.nullcontext):  # fmt: skip
    """Asserts the same bits with and without recompute, and whether it freed the output."""
    results = []
    for block in (contextlib.nullcontext, dn.recompute):
        model, input = copy.deepcopy(net).to(x.device), x.clone().requires_grad_()
        with outside():
            with block():
                loss = forward(model, input)
            freed = model.memory() is None
            backward(loss)
        grads = [p.grad for p in (input, *model.parameters())]
        results.append([loss, *grads, *model.buffers()])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert rebuilt is None or freed == rebuilt


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_same_bits_and_output_freed(x, activation, layout, dtype):
    compare(Net(activation=activation).to(dtype), LAYOUTS[layout](x.to(dtype)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kept", [False, True])
def test_residual_is_used_only_if_kept_anyway(x, activation, kept):
    compare(ResidualNet(kept, activation), x, rebuilt=kept or activation not in (None, *GATED))


@pytest.mark.parametrize("keywords", [{"affine": False}, {"momentum": None}, {"inplace": True}])
def test_layer_options(x, keywords):
    compare(Net(**keywords), x)


@pytest.mark.parametrize("inplace", [False, True])
def test_eval_mode(x, inplace):
    net = Net(inplace=inplace).eval()
    compare(net, x)
    net.norm.requires_grad_(False)  # The input is no longer kept, so there is nothing to gain.
    compare(net, x, rebuilt=False)


READERS = {
    "several": lambda net, y: net.last(y) + y * y + y.sin(),
    "transposed": lambda net, y: net.last(y.transpose(2, 3)),
    "sliced": lambda net, y: net.last(y[1:, :, ::2, 3:]),
    "expanded": lambda net, y: y[:1].expand(5, -1, -1, -1).sin(),
    "detached": lambda net, y: net.last(y.detach()) + y,
    "another layer of ours": lambda net, y: net.last(net.norm(y)),
    "scaled in place": lambda net, y: net.last(y.mul_(2)),
    "saved by a change in place": lambda net, y: y.sigmoid_(),
    "changed by a pointwise operator": lambda net, y: net.last(y.erf_()),
    "changed through a detached alias": lambda net, y: (y.detach().add_(1), net.last(y))[1],
    "another dtype": lambda net, y: y + y.view(torch.int32) * net.last.bias[0] * 1e-9,
    "one reader unused": lambda net, y: (y.cos(), y.sin())[1],
}


@pytest.mark.parametrize("reader", READERS)
def test_readers(x, reader):
    compare(Net(READERS[reader]), x)


STORED = {
    "changed": lambda net, y: net.last(y.cumsum_(1)),
    "changed through a view": lambda net, y: (y[0].add_(1), net.last(y))[1],
    "saved by a custom Function": lambda net, y: checkpoint(net.last, y, use_reentrant=True),
}


@pytest.mark.parametrize("reader", STORED)
def test_output_that_no_longer_matches_is_stored(x, reader):
    compare(Net(STORED[reader]), x, rebuilt=False)


def test_output_is_stored_if_the_input_changed_first(x):
    norm, w = dn.BatchNorm2d(3, device=x.device), x.new_ones((), requires_grad=True)
    with dn.recompute():
        y = norm(x)
        x.zero_()
        loss = (y * w).square().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, w)[0], 2 * y.detach().square().sum())


def test_many_readers_share_one_rebuild(x):
    net = Net(lambda net, y: torch.stack([row.sin() for row in y.unbind(2)])).to(x.device)
    with dn.recompute():
        loss = net(x)
    with torch.autograd.profiler.profile() as profile:
        loss.backward()
    assert [e.name for e in profile.function_events].count("dnnl_norm::_norm_forward") == 1


def test_shared_rebuild_ends_with_its_pass(x):
    with dn.recompute():
        y = dn.BatchNorm2d(3, device=x.device)(x.requires_grad_() * 1)
        used, *_waiting = y.sin(), y.cos(), y.tan(), y.square()
        del y
    seen = []
    used.grad_fn.register_prehook(lambda _: seen.append(memory_of(used.grad_fn._saved_self)))
    used.grad_fn.register_prehook(lambda _: seen.append(seen[0]() is not None))
    used.sum().backward(retain_graph=True)
    assert seen[0]() is None and seen[1]


def test_bias_and_running_statistics_may_change_before_backward(x):
    def forward(net, x):
        loss = net(x)
        for tensor in (net.norm.bias, net.norm.running_mean, net.norm.running_var):
            tensor.detach().add_(1)
        return loss

    compare(Net().eval(), x, forward=forward)


def test_autocast(x):
    compare(Net(), x, forward=torch.autocast(x.device.type, torch.bfloat16)(Net.__call__))


def test_retain_graph(x):
    def twice(loss):
        loss.backward(retain_graph=True)
        loss.backward()

    compare(Net(READERS["several"]), x, backward=twice)
    compare(Net(READERS["several"]), x, backward=twice, outside=save_on_cpu)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_create_graph(x, activation):
    def penalty(net, x):
        return torch.autograd.grad(net(x), x, create_graph=True)[0].square().sum()

    compare(Net(activation=activation), x, forward=penalty)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_inside_the_block(x, reentrant):
    run = partial(checkpoint, use_reentrant=reentrant)
    compare(Net(lambda net, y: run(lambda y: net.last(net.norm(y)), y)), x, rebuilt=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_block_inside_a_checkpoint(x, reentrant):
    grads = []
    net = ResidualNet(True, "relu").to(x.device)
    for function in (net, dn.recompute()(net.forward)):
        net.zero_grad()
        checkpoint(function, x.requires_grad_(), use_reentrant=reentrant).backward()
        grads.append([p.grad for p in net.parameters()])
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_outer_hooks_get_each_stored_tensor_once(x):
    shelves, sizes = [], []

    def hooks():
        shelves.append(shelf := [])
        sizes.append(0)

        def pack(tensor):
            shelf.append(tensor.detach().clone())
            sizes[-1] += tensor.nbytes
            return len(shelf) - 1

        def unpack(index):
            tensor, shelf[index] = shelf[index], None
            return tensor

        return saved_tensors_hooks(pack, unpack)

    compare(Net(), x, outside=hooks)
    assert all(tensor is None for tensor in shelves[1]) and sizes[1] < sizes[0]


def test_outer_hooks_that_change_the_layout(x):
    net = Net(lambda net, y: y.transpose(1, 3)[1:].square())
    hooks = partial(saved_tensors_hooks, lambda t: t.detach().contiguous(), lambda t: t)
    compare(net, LAYOUTS["channels_last"](x), outside=hooks)


def test_inner_hooks_take_precedence(x):
    def reader(net, y):
        with aliasing_hooks():
            return net.last(y)

    compare(Net(reader), x, rebuilt=False)


def test_nested_blocks_act_as_one(x):
    compare(Net(dn.recompute()(lambda net, y: net.last(y))), x)


@pytest.mark.parametrize("outside", [contextlib.nullcontext, aliasing_hooks])
@pytest.mark.parametrize("name", ["input", "weight", "other", "result", "output", "view"])
def test_changing_a_saved_tensor_raises_where_autograd_checks(x, name, outside):
    norm, other = dn.BatchNorm2d(3, activation="relu", device=x.device), torch.randn_like(x)
    with outside(), dn.recompute():
        y = norm(x)
        result = (y.sin() * other).exp()
    tensors = {"input": x, "output": y, "view": y[0], "weight": norm.weight, "other": other}
    tensors.get(name, result).detach().add_(1)
    del y, tensors
    with outside() if outside is aliasing_hooks else pytest.raises(RuntimeError, match=MODIFIED):
        result.sum().backward()


def test_changes_stay_legal_under_hooks_that_copy(x):
    def reader(net, y):
        result = y.sin()
        y.mul_(2)
        return result

    copying = partial(saved_tensors_hooks, torch.Tensor.clone, lambda t: t)
    compare(Net(reader), x, outside=copying)
    compare(Net(reader), x, outside=allow_mutation_on_saved_tensors, rebuilt=None)


def test_other_kinds_of_tensor_are_saved_as_usual(x):
    def reader(net, y):
        sparse = torch.eye(3, device=y.device).to_sparse()
        z = torch.view_as_complex(y[..., :2].contiguous())
        return torch.sparse.mm(sparse, y.flatten(1)).sum() + (z.conj() * z).real.sum()

    compare(Net(reader), x, rebuilt=None)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("outside", [contextlib.nullcontext, aliasing_hooks])
def test_nothing_leaks_in_100_steps(x, backward, outside):
    net, memories, outputs = Net(READERS["several"]).to(x.device), [], []
    net.norm.register_forward_pre_hook(lambda _, args: memories.append(memory_of(args[0])))
    if backward:  # Backward releases the input even if the output lives on.
        net.norm.register_forward_hook(lambda _, args, y: outputs.append(y))
    gc.disable()
    try:
        with outside(), dn.recompute():
            for _ in range(100):
                net(x).backward() if backward else net(x)
            assert not any(memory() is not None for memory in memories)
            outputs.clear()
            assert backward or sum(type(each) is Known for each in gc.get_objects()) < 100
    finally:
        gc.enable()


def test_block_is_per_thread_and_ends_on_an_error(x):
    net, losses = Net().to(x.device), []
    with pytest.raises(KeyError), dn.recompute():
        thread = threading.Thread(target=lambda: losses.append(net(x)))
        thread.start()
        thread.join()
        assert net.memory() is not None
        raise KeyError
    losses.append(net(x))
    assert net.memory() is not None


def test_empty_batch_and_no_grad(x):
    compare(Net(), x[:0], rebuilt=None)
    net = Net().to(x.device).eval()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), dn.recompute():
            loss = net(x)
        assert torch.equal(loss, net(x))


def test_does_nothing_under_functorch(x):
    net = Net().to(x.device).eval()

    def loss(x):
        return net.normalize(x).square().sum()

    assert torch.equal(torch.func.grad(dn.recompute()(loss))(x), torch.func.grad(loss)(x))


@pytest.mark.parametrize("place", ["outside", "inside", "decorator"])
@pytest.mark.parametrize("fullgraph", [True, False])
def test_compile(x, place, fullgraph):
    def reader(net, y):
        if not fullgraph:
            torch._dynamo.graph_break()
        return net.last(y)

    def inside(x):
        with dn.recompute():
            return net(x)

    def gradients(function, block=contextlib.nullcontext):
        with block():
            loss = function(x)
        return loss, *torch.autograd.grad(loss, list(net.parameters()))

    torch._dynamo.reset()
    net = Net(reader).to(x.device)
    compile = partial(torch.compile, backend="aot_eager", fullgraph=fullgraph)
    expected = gradients(compiled := compile(net))
    if place == "outside":
        actual = gradients(compiled, dn.recompute)
        with torch.compiler.set_stance("fail_on_recompile"):
            gradients(compiled, dn.recompute), gradients(compiled)
    else:
        actual = gradients(compile(inside if place == "inside" else dn.recompute()(net.forward)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_compiled_reader_of_an_eager_layer(x):
    torch._dynamo.reset()
    compare(
        Net(torch.compile(lambda net, y: y.sin(), backend="aot_eager", fullgraph=True)),
        x,
        rebuilt=False,
    )


@pytest.mark.parametrize(
    ("name", "limit"),
    [("mobilenet_v2", 0.25), ("efficientnet_b0", 0.27), ("densenet121", 0.27), ("resnet50", 0.6)],
)
def test_memory_of_whole_models(device, name, limit):
    pytest.importorskip("torchvision")
    from benchmarks import zoo
    from benchmarks.memory import allocations, variants

    ((_, model),) = zoo.models([name])
    forwards = variants(model.to(device), torch.randn(2, 3, 96, 96, device=device))
    stock, ours = (allocations(forwards[key], device)[0] for key in ("stock", "recompute"))
    assert 0.1 * stock < ours <= limit * stock


@pytest.mark.parametrize("name", ["efficientnet_b0", "resnet18"])
def test_same_bits_in_whole_models(x, name):
    model = dn.convert(pytest.importorskip("torchvision").models.get_model(name))
    model.memory = lambda: None

    def forward(model, x):
        torch.manual_seed(0)
        return model(x).square().sum()

    compare(model, x.new_empty(2, 3, 64, 64).normal_(), forward=forward, rebuilt=None)
