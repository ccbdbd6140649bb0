"""Models with GroupNorm and InstanceNorm: converted, compiled and under recompute."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from benchmarks import memory, reach, unets, zoo

from support.compiling import rewritten
from support.model_checks import assert_same_step, compiled_calls, fused_calls, pair, step
from support.oracle import channels_last
from support.placements import copies

NORMS = {
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4),
    "tracking": lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "our group": lambda: dn.GroupNorm(2, 4),
    "our instance": lambda: dn.InstanceNorm2d(4, affine=True),
}
each_norm = pytest.mark.parametrize("norm", NORMS)


class Block(nn.Module):
    def __init__(self, norm="group"):
        super().__init__()
        self.conv, self.norm, self.last = nn.Conv2d(4, 4, 1), NORMS[norm](), nn.Conv2d(4, 4, 3)
        self.embedding, self.prelu = nn.Linear(4, 8), nn.PReLU(4)

    def modulation(self, x):
        return self.embedding(x.mean((2, 3)))[:, :, None, None].chunk(2, 1)


class Modulated(Block):
    def forward(self, x):
        scale, shift = self.modulation(x)
        return self.last(F.silu(self.norm(self.conv(x)) * (1 + scale) + shift))


class Reversed(Block):
    def forward(self, x):
        scale, shift = self.modulation(x)
        return self.prelu(x + (shift + scale * self.norm(self.conv(x))))


class Residual(Block):
    def forward(self, x):
        out = self.norm(self.conv(x))
        out += x
        return self.last(F.leaky_relu(out, inplace=True))


class ChangesItsOperands(Block):
    def forward(self, x):
        shift, residual = self.modulation(x)[0].clone(), x * 2
        y = self.norm(self.conv(x)) + shift + residual
        shift.mul_(2)
        y = F.gelu(y)
        residual.zero_()
        return y + shift


class ScalesAfterTheShift(Block):
    def forward(self, x):
        scale, shift = self.modulation(x)
        return F.relu((self.norm(self.conv(x)) + shift) * scale)


class ReadsItsOutputAgain(Block):
    def forward(self, x):
        scale, _ = self.modulation(x)
        y = self.norm(self.conv(x))
        return F.relu(y * scale) + y


class Gates(Block):
    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) * x)


FUSED = {
    Modulated: ("silu", False),
    Reversed: ("prelu", True),
    Residual: ("leaky_relu", True),
    ChangesItsOperands: (None, True),
    ScalesAfterTheShift: (None, False),
    ReadsItsOutputAgain: (None, False),
    Gates: (None, False),
}


def images(batch=3):
    return torch.randn(batch, 4, 6, 6, dtype=torch.float64)


@each_norm
@pytest.mark.parametrize("block", FUSED)
def test_spellings(block, norm):
    stock, ours = pair(block(norm))
    for arrange in torch.clone, channels_last:
        for training in True, False:
            assert_same_step(stock.train(training), ours.train(training), x := arrange(images()))
            assert ours(x).stride() == stock(x).stride()
    assert fused_calls(ours, x) == [FUSED[block]]
    assert dn.report(ours, x)[0][1:4] == (True, *FUSED[block])
    with torch.no_grad():
        assert_close([each(x) for each in copies(ours)], [stock(x)] * 3)
    assert len(fused_calls(dn.revert(ours), x)) == norm.startswith("our")


@pytest.mark.parametrize("block", [Modulated, Reversed, Residual, ScalesAfterTheShift])
def test_report_without_inputs(block):
    row = dn.report(dn.convert(block("instance")))[0]
    assert row.converted and row.activation == FUSED[block][0]


@pytest.mark.parametrize("norm", ["group", "tracking"])
@pytest.mark.parametrize("block", FUSED)
def test_under_dynamo_and_the_backend(block, norm):
    stock, ours = pair(block(norm))
    twin, calls = copy.deepcopy(stock), []
    y, seen = compiled_calls(copy.deepcopy(ours), x := images())
    assert_close(y, copy.deepcopy(stock)(x))
    assert seen == [FUSED[block]]
    torch.compiler.reset()
    compiled = rewritten(twin, calls)
    for arrange in torch.clone, channels_last:
        assert_same_step(stock, compiled, arrange(x))
    assert calls[0] == FUSED[block] and len(calls) == 2


@pytest.mark.parametrize("converted", [False, True])
def test_inductor_with_dynamic_shapes(device, converted):
    torch.compiler.reset()
    stock, ours = pair(nn.Sequential(Modulated("group"), Residual("tracking")).to(device))
    options = {} if converted else {"backend": "dnnl_norm"}
    compiled = torch.compile(
        ours if converted else dn.revert(ours), fullgraph=True, dynamic=True, **options
    )
    for batch in 3, 5:
        assert_same_step(stock, compiled, images(batch).to(device))


@each_norm
@pytest.mark.parametrize("block", [Modulated, Residual])
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compile"])
def test_recompute_holds_less_and_keeps_the_bits(device, block, norm, compiles):
    torch.compiler.reset()
    models = [
        dn.convert(copy.deepcopy(m), recompute=r)
        for m in [nn.Sequential(nn.Conv2d(4, 4, 1), block(norm)).to(device)]
        for r in (False, True)
    ]
    if compiles:
        models = [torch.compile(each, backend="aot_eager", fullgraph=True) for each in models]
    x = torch.randn(2, 4, 64, 64, device=device, requires_grad=True)
    assert_close(step(models[1], x), step(models[0], x), rtol=0, atol=0)
    plain, rebuilt = (memory.allocations(lambda m=m: m(x).sum(), device)[0] for m in models)
    assert rebuilt < plain - 0.9 * x.nbytes


@each_norm
def test_autocast_gives_stocks_dtype(device, norm):
    stock, ours = (each.to(device, torch.float32) for each in pair(Modulated(norm)))
    with torch.autocast(device, torch.bfloat16):
        x = images().to(device, torch.float32)
        assert_close(ours(x), stock(x), rtol=0.05, atol=0.05)
        assert fused_calls(ours, x) == [("silu", False)]


@pytest.mark.parametrize("prelu", [1, 5])
def test_an_unbatched_instance_norm(prelu):
    stock, ours = pair(
        nn.Sequential(
            nn.Conv2d(4, 5, 1), nn.InstanceNorm2d(5, track_running_stats=True), nn.PReLU(prelu)
        )
    )
    for model in stock, ours:
        model[2].weight.data = torch.linspace(0.1, 0.9, prelu).double()
    assert_same_step(stock, ours, x := channels_last(torch.randn(1, 4, 5, 5).double())[0])
    assert fused_calls(ours, x) == [("prelu" if prelu == 1 else None, False)]


class InFloat32(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


class AdaptiveGroupNorm(nn.Module):
    def forward(self, x):
        scale = x.mean((2, 3), keepdim=True)
        return F.group_norm(x, 2) * (1 + scale) + scale


class Doubles(nn.InstanceNorm2d):
    def _apply_instance_norm(self, input):
        return 2 * super()._apply_instance_norm(input)


@pytest.mark.parametrize(
    "layer,dtype,calls",
    [
        (InFloat32(2, 4), torch.float32, [("silu", False)]),
        (InFloat32(2, 4), torch.bfloat16, [(None, False)]),
        (AdaptiveGroupNorm(), torch.float32, [("silu", False)]),
        (Doubles(4), torch.float32, []),
    ],
    ids=["float32", "casts", "adaptive", "overrides a step"],
)
def test_classes_of_the_users(layer, dtype, calls):
    stock, x = nn.Sequential(layer, nn.SiLU()), images().to(dtype)
    ours = dn.convert(copy.deepcopy(stock))
    assert_close(ours(x), stock(x))
    assert fused_calls(ours, x) == calls


def test_a_patched_function_is_called(monkeypatch):
    model, real = dn.convert(Residual("instance").double()), F.instance_norm
    monkeypatch.setattr(F, "instance_norm", lambda *args: real(*args) + 1)
    assert fused_calls(model, images()) == []
    assert "instance_norm has been replaced" in dn.report(model)[0].reason


def test_stocks_errors_and_warnings_stay():
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        dn.convert(Residual("instance"))(torch.ones(2, 4, 1, 1))
    with pytest.raises(RuntimeError, match="divisible by num_groups"):
        dn.convert(nn.Sequential(nn.GroupNorm(2, 4, affine=False), nn.ReLU()))(torch.ones(2, 3, 5))
    with pytest.warns(UserWarning, match="num_features"):
        dn.convert(nn.Sequential(nn.InstanceNorm1d(4), nn.ReLU()))(torch.ones(2, 3, 5))


def test_with_hooks_checkpointing_ddp_and_channels_last_together(tmp_path):
    stock, ours = pair(nn.Sequential(Modulated("group"), Reversed("instance"), Residual("group")))
    dn.convert(ours, recompute=True)
    for model in stock, ours:
        model.to(memory_format=torch.channels_last)
        model[2].norm.register_forward_hook(lambda _, inputs, output: output + inputs[0])
        model[1].forward = partial(checkpoint, model[1].forward, use_reentrant=False)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(ours, find_unused_parameters=True)
        assert_same_step(stock, wrapped, channels_last(images()))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", unets.MODELS)
def test_models_of_other_libraries(name):
    for library in "monai", "diffusers", "timm", "transformers", "einops":
        pytest.importorskip(library)
    [(_, model, x)] = unets.models([name], side=32)
    stock, ours = pair(model)
    x = x[:1].double() if x.dim() == 5 else x.double()
    expected, actual = step(stock, x), step(ours, x)
    assert_close(actual, expected)
    sites = [reach.count_sites(zoo.outputs(each(x))) for each in (stock, ours)]
    assert sites[0] > 10 and sites[1] == name.startswith(
        "UNet2D"
    )  # Its last, behind a __getattr__.


@pytest.mark.parametrize("norm", ["instance", "batch"])
def test_monais_metatensor_fuses_and_keeps_its_metadata(norm):
    monai = pytest.importorskip("monai")
    shape = [3] * 3, [1, 2, 2], [2, 2]
    stock, ours = pair(monai.networks.nets.DynUNet(2, 1, 2, *shape, norm_name=norm, res_block=True))
    samples = [
        monai.data.MetaTensor(
            torch.randn(1, 32, 32).double(), affine=torch.eye(3) * n, meta={"case": n}
        )
        for n in (1, 2)
    ]
    x = monai.data.list_data_collate(samples)
    y, expected = ours(x), stock(x)
    assert type(y) is type(expected) and y.is_batch
    assert_close([y.affine, y.meta["case"]], [expected.affine, expected.meta["case"]])
    assert fused_calls(copy.deepcopy(ours), x) == fused_calls(copy.deepcopy(ours), x.as_tensor())
    assert_close(step(ours, x)[2], step(stock, x)[2])

    rebuilding = dn.convert(copy.deepcopy(ours), recompute=True)
    assert_close(step(rebuilding, x)[2], step(ours, x)[2], rtol=0, atol=0)
    held = [memory.allocations(lambda m=m: m(x).sum(), "cpu")[0] for m in (stock, rebuilding)]
    assert held[1] < 0.7 * held[0]

    layer = dn.InstanceNorm2d(1, activation="relu")
    assert fused_calls(layer, x) == [("relu", False)]
    assert_close(layer(x).affine, x.affine)
