"""What is rebuilt beyond a norm, and that it means the same whatever happens before backward."""

import contextlib
import copy
import ctypes
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from benchmarks.memory import allocations
from torch_dnnl_norm._core.watcher import HAS_TRIPWIRES

from support import opinfo_check, recompute_fuzzer, write_fuzzer
from support.blocks import ADD_RELU, RELU
from support.model_checks import fused_calls, randomize
from support.processes import in_new_process
from support.ranks import Ranks
from support.rebuilding import counting_rebuilds

same_bits = partial(assert_close, rtol=0, atol=0)


class Program(nn.Module):
    """`make` gives a tensor from two that autograd keeps. Then `sin` saves that."""

    def __init__(self, make):
        super().__init__()
        self.make, self.first, self.second = make, nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1)
        self.wide, self.narrow = nn.Conv2d(4, 16, 3, padding=1), nn.Conv2d(4, 6, 1)
        self.up, self.linear = nn.ConvTranspose2d(4, 4, 2, 2), nn.Linear(8, 32)
        self.norm, self.scale = dn.BatchNorm2d(16, activation="relu"), nn.Parameter(torch.rand(8))
        self.register_buffer("running", torch.ones(2, 4))

    def forward(self, x):
        made = self.make(self, self.first(x).exp(), self.second(x).exp())
        self.memory = weakref.ref(made.untyped_storage())
        return made.sin().sum()


def run(make, block, *, between=None, around=contextlib.nullcontext, device="cpu", layout=None):
    """The gradients, and whether the made tensor was freed before backward."""
    torch.manual_seed(0)
    model = Program(make).to(device, memory_format=layout or torch.contiguous_format)
    x = torch.randn(4, 3, 8, 8).to(device, memory_format=layout or torch.contiguous_format)
    with around(), block():
        loss = model(x.requires_grad_())
    freed = model.memory() is None
    with between(model, x) or contextlib.nullcontext() if between else contextlib.nullcontext():
        loss.backward()
    return [x.grad, *(p.grad for p in model.parameters()), *model.buffers()], freed


def check(make, rebuilt=True, block=dn.recompute, **options):
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN's gradients vary from run to run.
        expected, (actual, freed) = (
            run(make, contextlib.nullcontext, **options)[0],
            run(make, block, **options),
        )
    same_bits(actual, expected)
    assert rebuilt is None or freed == rebuilt


CHEAP = {
    "add": lambda m, a, b: torch.add(a, b, alpha=2) + 1,
    "product": lambda m, a, b: a * b.mean((2, 3), True) * m.scale,
    "concatenation": lambda m, a, b: torch.cat([a, b], dim=1),
    "concatenation of parts that nobody keeps": lambda m, a, b: torch.cat([a.cumsum(1), b.neg()]),
    "concatenation of views": lambda m, a, b: torch.cat([*a.chunk(2, 1), b[:, ::2]], 1),
    "activation": lambda m, a, b: F.hardswish(a - b),
    "activation that saves its output": lambda m, a, b: F.relu(a - b),
    "activation in place": lambda m, a, b: F.relu(a - b, inplace=True),
    "add in place": lambda m, a, b: (a * 2).add_(b),
    "average pool": lambda m, a, b: F.avg_pool2d(a, 3, 1, 1),
    "upsampling": lambda m, a, b: F.interpolate(a, scale_factor=2, mode="bilinear"),
    "nearest upsampling": lambda m, a, b: F.interpolate(a, scale_factor=2),
    "padding": lambda m, a, b: F.pad(a, [1, 1, 2, 2]),
    "cast": lambda m, a, b: a.double(),
    "convolution": lambda m, a, b: m.wide(a),
    "transposed convolution": lambda m, a, b: m.up(a),
    "linear": lambda m, a, b: m.linear(a),
    "norm of a convolution of a sum": lambda m, a, b: m.norm(m.wide(a + b)),
    "stock BatchNorm": lambda m, a, b: F.batch_norm(a, *m.running, training=True),
    "stock GroupNorm": lambda m, a, b: F.group_norm(a, 2),
    "stock InstanceNorm": lambda m, a, b: F.instance_norm(a.contiguous()),
    "LayerNorm": lambda m, a, b: F.layer_norm(a, [8], m.scale),
    "RMSNorm": lambda m, a, b: F.rms_norm(a, [8], m.scale),
    "RMSNorm written out": lambda m, a, b: m.scale * (a * a.pow(2).mean(-1, True).add(1).rsqrt()),
    "LRN": lambda m, a, b: dn.functional.local_response_norm(a, 3),
    "GELU written out": lambda m, a, b: 0.5 * a * (1 + torch.tanh(0.8 * (a + 0.04 * a.pow(3)))),
    "PReLU": lambda m, a, b: F.prelu(a - b, m.scale[:4]),
    "softmax": lambda m, a, b: a.softmax(-1),
    "dropout": lambda m, a, b: F.dropout(a, 0.3),
    "dropout in place": lambda m, a, b: F.dropout(a + b, 0.3, inplace=True),
    "a permuted copy": lambda m, a, b: a.permute(3, 1, 0, 2).reshape(8, -1),
    "attention's scores": lambda m, a, b: (a.reshape(-1, 32, 2) @ b.reshape(-1, 2, 32)).softmax(-1),
}
DIFFER_ON_CUDA = {
    "upsampling": "its gradient is summed by atomics, in an order that varies",
    "dropout": "one kernel draws the mask and applies it, so only the mask is packed",
}
STORED = {
    "convolution that hardly widens": lambda m, a, b: m.narrow(a),
    "noise": lambda m, a, b: F.rrelu(a - b, training=True),
    "sum of terms that nobody keeps": lambda m, a, b: a.cumsum(1) + b.cumsum(1),
    "large parameter": lambda m, a, b: a + nn.Parameter(torch.ones_like(a)),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", [*CHEAP, *STORED])
def test_cheap_results_are_rebuilt_with_the_same_bits(name, layout, device):
    if device == "cuda" and name in DIFFER_ON_CUDA:
        pytest.skip(DIFFER_ON_CUDA[name])
    check((CHEAP | STORED)[name], name in CHEAP, device=device, layout=layout)


@pytest.mark.parametrize(
    "name", ["convolution", "transposed convolution", "linear", "attention's scores", "add"]
)
def test_convolutions_can_be_left_out(name):
    check(CHEAP[name], name == "add", partial(dn.recompute, convolutions=False))


def test_options_are_checked():
    with pytest.raises(TypeError, match="convolutions to be True or False"):
        dn.recompute(convolutions="no")
    with pytest.raises(TypeError, match="recompute to be True or False"):
        dn.convert(nn.ReLU(), recompute=1)


class Bumping(torch.autograd.Function):
    """Writes as a kernel of the program's own would."""

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.data_ptr()
        with torch._C.DisableTorchFunction():
            return x.zero_()


_LIBRARY = torch.library.Library("test_recipes", "DEF")
_LIBRARY.define("lying_zero(Tensor t) -> ()")
_LIBRARY.impl("lying_zero", lambda t: ctypes.memset(t.data_ptr(), 0, t.nbytes) and None, "CPU")

WRITES = {
    "method": lambda t: t.zero_(),
    "operator": lambda t: t.__imul__(3),
    "item": lambda t: t.__setitem__(0, 7),
    "view": lambda t: t[1].add_(1),
    "data": lambda t: t.data.mul_(2),
    "out": lambda t: torch.ones(t.shape, out=t.detach()),
    "inplace": lambda t: F.dropout(t, inplace=True),
    "foreach": lambda t: torch._foreach_add_([t], 1),
    "aten": lambda t: torch.ops.aten.fill_.Scalar(t, 1),
    "init": nn.init.normal_,
    "numpy": lambda t: t.detach().numpy().fill(1),
    "kernel": Bumping.apply,
    "foreign operator": torch.ops.test_recipes.lying_zero,
    "TorchScript": torch.jit.CompilationUnit("def f(t):\n  return 1 + t.detach().zero_()\n").f,
    "statistics": lambda t: F.batch_norm(
        torch.randn(2, 4), *t.detach()[0, 0, :2, :4], training=True
    ),
    "inference mode": torch.inference_mode()(lambda t: t.data.zero_()),
    "copy-on-write": lambda t: (torch._lazy_clone(t), t.data.zero_()),
    "shared memory": lambda t: t.detach().share_memory_().zero_(),
}
if HAS_TRIPWIRES:
    WRITES |= {
        "pointer": lambda t: ctypes.memset(t.data_ptr(), 0, t.nbytes),
        "DLPack": lambda t: torch.from_dlpack(t.detach()).zero_(),
        "thread": lambda t: ThreadPoolExecutor(1).submit(t.data.zero_).result(),
        "resize": lambda t: t.untyped_storage().resize_(0),
    }


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("when", ["before it is saved", "after it is saved", "after the block"])
@pytest.mark.parametrize("write", WRITES)
def test_a_part_may_be_written_after_it_was_read(write, when, hooks):
    def make(m, a, b):
        m.part = [a.cumsum(1)]
        joined = torch.cat([m.part[0], b])
        if when == "before it is saved":
            WRITES[write](m.part[0])
        result = joined.cos()
        if when == "after it is saved":
            WRITES[write](m.part[0])
        return result + joined

    def between(m, x):
        if when == "after the block":
            WRITES[write](m.part[0])

    aliasing = partial(torch.autograd.graph.saved_tensors_hooks, torch.Tensor.detach, lambda t: t)
    check(make, None, between=between, around=aliasing if hooks else contextlib.nullcontext)


def test_an_operand_that_only_an_unused_branch_saved_may_be_written():
    def make(m, a, b):
        m.part = [part := a.cumsum(1)]
        m.unused = part.cos()
        return part + b

    check(make, between=lambda m, x: m.part[0].detach().zero_() is None)


def test_an_operand_that_its_own_operator_overwrites_is_treated_as_by_autograd():
    def make(m, a, b):
        total = a + b
        return total.mul_(total.detach())

    for block in (contextlib.nullcontext, dn.recompute):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run(make, block)


def test_data_that_numpy_shares_may_be_written():
    def make(m, a, b):
        m.array = torch.rand(4, 1, 8, 8).numpy()
        result = a + torch.from_numpy(m.array)
        m.array.fill(0)
        return result

    check(make)


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.data.mul_(2),
        lambda p: setattr(p, "data", p * 2),
        lambda p: p.detach().untyped_storage().resize_(0) and None,
    ],
)
def test_a_bias_may_change_or_be_resharded(change):
    def between(m, x):
        change(m.wide.bias)

    check(CHEAP["norm of a convolution of a sum"], between=between)


@pytest.mark.parametrize("refill", ["in the block", "after the block", "during backward"])
@pytest.mark.parametrize("size", [0, 2], ids=["freed", "grown"])
def test_the_storage_of_a_saved_operand_may_be_resized_and_refilled(size, refill):
    x, gradients = torch.randn(64, 512, requires_grad=True), []
    for block in (contextlib.nullcontext, dn.recompute):
        with counting_rebuilds() as rebuilds:
            with block():
                h = x.cumsum(0)
                loss = (middle := F.gelu(h)).sin().sum()
                values, storage = h.detach().clone(), h.untyped_storage()

                def restore(*_, h=h, values=values, storage=storage):
                    storage.resize_(values.nbytes)
                    h.data.copy_(values)

                if refill == "during backward":
                    middle.register_hook(restore)
                del middle
                storage.resize_(size * h.nbytes)
                torch.full_like(values, 7)  # This may get the memory that was freed.
                if refill == "in the block":
                    restore()
            if refill == "after the block":
                restore()
            gradients += torch.autograd.grad(loss, x)
    assert rebuilds
    same_bits(*gradients)


def test_a_rebuild_uses_the_weights_that_forward_did():
    def between(m, x):
        m.wide.weight.data.mul_(2)

    check(CHEAP["convolution"], between=between)


@pytest.mark.parametrize("name", ["convolution", "linear", "norm of a convolution of a sum", "add"])
@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize("setting", ["autocast", "no oneDNN", "threads"])
def test_settings_may_differ_in_backward(name, during, setting, threads):
    @contextlib.contextmanager
    def changed():
        threads(1 if setting == "threads" else 2)
        with (
            torch.autocast("cpu", enabled=setting == "autocast"),
            torch.backends.mkldnn.flags(enabled=setting != "no oneDNN", allow_tf32=None),
        ):
            yield
        threads(2)

    if during == "forward":
        check(CHEAP[name], None, around=changed)
    else:
        check(CHEAP[name], between=lambda m, x: changed())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("factor", [lambda m: m * 0.1, torch.sigmoid, lambda m: m / 3])
def test_the_default_dtype_may_differ_in_backward(factor, dtype):
    x, gradients = torch.randn(64, 8, dtype=torch.float64, requires_grad=True), []
    for block in (contextlib.nullcontext, dn.recompute):
        with counting_rebuilds() as rebuilds:
            torch.set_default_dtype(dtype)
            try:
                with block():
                    loss = (factor(x.cumsum(0) > 0) * x).sum()
            finally:
                torch.set_default_dtype(torch.float32)
            gradients += torch.autograd.grad(loss, x)
    assert rebuilds
    same_bits(*gradients)


def test_a_rebuild_draws_no_number_calls_no_hook_and_counts_no_batch():
    model, calls = Program(CHEAP["norm of a convolution of a sum"]), []
    model.wide.register_forward_hook(lambda *_: calls.append(1))
    with dn.recompute():
        loss = model(torch.randn(4, 3, 8, 8))
    before = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    loss.backward()
    same_bits((torch.get_rng_state(), model.state_dict()), before)
    assert model.memory() is None and calls == [1]


def test_a_result_that_a_mode_has_changed_keeps_its_change():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is torch.cat else result

    class DoublingInPlace(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result.mul_(2) if function is torch.ops.aten.cat.default else result

    for mode in (Doubling, DoublingInPlace):
        check(CHEAP["concatenation"], around=mode)
        check(CHEAP["norm of a convolution of a sum"], around=mode)
        check(CHEAP["concatenation"], between=lambda m, x, mode=mode: mode())


def test_a_recipe_keeps_little_alive_and_goes_with_its_tensor():
    gc.disable()
    try:
        x, memories = torch.randn(8, 8, requires_grad=True), []
        with dn.recompute():
            for _ in range(100):
                x = x + 1
                memories.append(weakref.ref(x.untyped_storage()))
            assert sum(each() is not None for each in memories) == 1
            del x
            assert not any(each() is not None for each in memories)
    finally:
        gc.enable()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(16, 4, 1), nn.Conv2d(4, 16, 1)
        self.bn, self.bn2 = nn.BatchNorm2d(4), nn.BatchNorm2d(16)

    def forward(self, x):
        return (self.bn2(self.up(self.bn(self.down(x)).relu())) + x).relu()


def chain(blocks, **options):
    torch.manual_seed(0)
    return dn.convert(randomize(nn.Sequential(*(Residual() for _ in range(blocks)))), **options)


def images():
    return torch.randn(4, 16, 8, 8, generator=torch.Generator().manual_seed(1))


def test_a_long_chain_takes_work_and_memory_in_proportion():
    figures, block = [], chain(1)
    for count in (100, 1000):

        def forward(count=count):
            with dn.recompute():
                return nn.Sequential(*[block] * count)(images()).sum()

        with counting_rebuilds() as calls:
            forward().backward()
        figures.append(len(calls) / count)
    assert 2 < figures[0] <= figures[1] * 1.05 <= 4
    held, peak = allocations(partial(forward, 200), "cpu")
    assert held < peak < held + 10 * images().nbytes and held < 200 * 1.2 * images().nbytes


def gradients(model, step, device):
    x = images().to(device).requires_grad_()
    step(model, x)
    return [x.grad, *(p.grad for p in model.parameters()), *model.buffers()]


def twice(model, x):
    loss = model(x).sin().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def penalized(model, x):
    (grad,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    grad.square().sum().backward()


def in_a_checkpoint(model, x, reentrant):
    model[1].register_forward_hook(lambda *args: None)
    hidden = checkpoint(model[1], model[0](x), use_reentrant=reentrant)
    model[2](hidden).sin().sum().backward()


def under(context):
    def step(model, x):
        with context():
            loss = model(x).float().sin().sum()
        loss.backward()

    return step


STEPS = {
    "retain_graph": twice,
    "create_graph": penalized,
    "several forward passes": lambda m, x: (m(x) * m(2 * x)).sum().backward(),
    "a backward that never comes": lambda m, x: (m(x), m(2 * x).sin().sum().backward()),
    "part of the graph": lambda m, x: m(x).sin().sum().backward(inputs=[m[2].down.weight]),
    "checkpoint": partial(in_a_checkpoint, reentrant=False),
    "reentrant checkpoint": partial(in_a_checkpoint, reentrant=True),
    "autocast": lambda m, x: under(partial(torch.autocast, x.device.type))(m, x),
    "the user's hooks": under(torch.autograd.graph.save_on_cpu),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("step", STEPS)
def test_a_model_that_recomputes_by_itself_gives_the_same_bits(step, layout, device):
    models = [chain(3, recompute=each).to(device, memory_format=layout) for each in (False, True)]
    with torch.backends.cudnn.flags(enabled=False):
        same_bits(*(gradients(model, STEPS[step], device) for model in models))


def held(model):
    return allocations(lambda: model(images()).sum(), "cpu")[0]


def test_copies_and_pickles_keep_recomputing_and_revert_ends_it():
    model, usual = chain(3, recompute=True), held(chain(3))
    assert fused_calls(model, images()) == [RELU, ADD_RELU] * 3
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert held(each) < 0.6 * usual
    assert held(chain(3, recompute=True, fuse=False)) < 0.7 * held(chain(3, fuse=False))
    assert held(dn.convert(model)) == usual
    stock = held(dn.revert(chain(3, recompute=True)))
    portable = chain(3, recompute=True, portable=True)
    assert held(pickle.loads(pickle.dumps(portable))) == stock > held(copy.deepcopy(portable))


def test_a_model_that_recomputes_exports_standard_operators():
    model = chain(2, recompute=True).eval()
    for strict in (False, True):
        program = torch.export.export(model, (images(),), strict=strict)
        assert "dnnl_norm" not in str(program.graph)
        assert_close(program.module()(images()), model(images()))


def test_a_model_that_recomputes_compiles_within_a_checkpoint():
    def step(model, x):
        torch.compiler.reset()
        checkpointed = partial(checkpoint, model, use_reentrant=False)
        torch.compile(lambda x: checkpointed(x), backend="aot_eager", fullgraph=True)(
            x
        ).sum().backward()

    same_bits(*(gradients(chain(1, recompute=each), step, "cpu") for each in (False, True)))


def on_ranks(device, wrap):
    from torch.distributed.fsdp import fully_shard

    results, mesh = [], dist.init_device_mesh(device, (dist.get_world_size(),))
    for recomputes in (False, True):
        model = chain(3, recompute=recomputes).to(device, memory_format=torch.channels_last)
        dn.SyncBatchNorm.convert_sync_batchnorm(model[0])
        if wrap == "ddp":
            wrapped = nn.parallel.DistributedDataParallel(model)
        else:
            wrapped = model = model.to(memory_format=torch.contiguous_format)
            for module in (*model, model):
                fully_shard(module, mesh=mesh, reshard_after_forward=True)
        with counting_rebuilds() as calls:
            for _ in range(2):
                wrapped(images().to(device) * (1 + dist.get_rank())).sin().sum().backward()
        assert len(calls) >= 12 if recomputes else not calls
        results.append([p.grad if wrap == "ddp" else p.grad.to_local() for p in model.parameters()])
    same_bits(*results)


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_ddp_and_fsdp2_give_the_same_bits(tmp_path):
    ranks = Ranks(2, "cpu", tmp_path)
    try:
        for wrap in ("ddp", "fsdp2"):
            ranks.run(on_ranks, wrap)
    finally:
        ranks.stop()


def test_random_programs_keep_every_bit():
    counts = recompute_fuzzer.fuzz(range(200))
    assert counts["differentiated"] > 100 and counts["rebuilds"] > 200


def test_random_programs_that_write_by_every_route_get_stocks_gradients():
    counts = write_fuzzer.fuzz(range(300))
    assert counts["compared"] > 150 and counts["raised"] > 10 and counts["rebuilds"] > 300


@in_new_process()
def test_torchs_own_samples_keep_every_bit():
    pytest.importorskip("expecttest")
    counts, rebuilt = opinfo_check.check(2, [torch.float32])
    assert counts["compared"] > 1000 and len(rebuilt) > 150
