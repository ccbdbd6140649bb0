"""convert, revert and report on models made of torch.nn alone."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support.model_checks import assert_same_step, fused_calls, pair, randomize


def stack(act=None, norm=None):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), norm or nn.BatchNorm2d(4), act or nn.ReLU(), nn.Conv2d(4, 2, 1)
    )


def images(channels=3):
    return torch.randn(4, channels, 6, 6, dtype=torch.float64) * 4


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("act", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.LeakyReLU(0.3), "leaky_relu"),
        (nn.ReLU6(), "relu6"),
        (nn.Hardtanh(0, 6), "relu6"),
        (nn.SiLU(), "silu"),
        (nn.Hardswish(), "hardswish"),
        (nn.Hardtanh(0, 1), None),
        (nn.Softplus(), None),
    ],
)
def test_sequential_fuses_what_it_can(act, name, training, device):
    stock, ours = pair(stack(act).train(training).to(device))
    x = images().to(device)
    assert_same_step(stock, ours, x)
    assert fused_calls(ours, x) == [(name, False)]
    (row,) = dn.report(ours)
    assert row[:4] == ("1", True, name, False)
    assert (row.reason is None) == (name is not None)


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_every_kind_of_batch_norm(rank, options):
    norm = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[rank]
    stock, ours = pair(norm(3, **options))
    for training in (True, True, False):
        x = torch.randn([4, 3, 2, 2, 2][:rank], dtype=torch.float64)
        assert_same_step(stock.train(training), ours.train(training), x)
    assert fused_calls(ours, x) == [(None, False)]


@pytest.mark.parametrize("size", [2, 5])
def test_lrn(size):
    stock, ours = pair(nn.LocalResponseNorm(size, 0.1, 0.6, 2.0))
    assert_same_step(stock, ours, images(7))
    assert fused_calls(ours, images(7)) == ["lrn"]
    with torch.autocast("cpu"):
        assert_close(ours(x := images(7).bfloat16()), stock(x), atol=0.02, rtol=0.02)


def test_output_strides_are_stocks():
    x = torch.randn(4, 6, 6, 6, dtype=torch.float64)
    last = x.contiguous(memory_format=torch.channels_last)
    for view in (x, last, last[:, :, ::2], x[..., ::2], x.transpose(2, 3), last.transpose(2, 3)):
        stock, ours = pair(nn.BatchNorm2d(6))
        assert ours(view).stride() == stock(view).stride()
    stock, ours = pair(nn.BatchNorm1d(6))
    assert ours(x[0].transpose(1, 2)).stride() == stock(x[0].transpose(1, 2)).stride()


def test_nothing_else_changes():
    model = stack().eval()
    model[0].train()

    def state():
        tensors = [(key, id(t)) for key, t in model.state_dict(keep_vars=True).items()]
        modules = [(name, id(m), m.training, [*vars(m)]) for name, m in model.named_modules()]
        return tensors, modules, repr(model)

    before, stock_classes = state(), [type(m) for m in model.modules()]
    assert dn.convert(model) is model
    assert state() == before == (dn.convert(model), state())[1]
    assert [type(m) for m in model.modules()] == stock_classes
    assert fused_calls(model, images().float()) == [("relu", False)]
    assert dn.revert(model) is model
    assert state() == before and all(type(vars(m)) is dict for m in model.modules())
    assert fused_calls(model, images().float()) == []
    assert not dn.report(model)[0].converted


def test_shared_modules():
    norm, act = nn.BatchNorm2d(3), nn.ReLU()
    stock, ours = pair(nn.Sequential(norm, act, nn.Conv2d(3, 3, 1), norm, norm, act))
    assert_same_step(stock, ours, images())
    assert fused_calls(ours, images()) == [("relu", False), (None, False), ("relu", False)]
    assert ours[0] is ours[3] and len(dn.report(ours)) == 1


def save_and_load(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, save_and_load])
def test_copies_stay_fused_and_independent(clone):
    stock, ours = pair(stack())
    twin = clone(ours)
    assert_same_step(stock, twin, images())
    assert fused_calls(twin, images()) == [("relu", False)]
    assert ours[1].num_batches_tracked == 0


def test_pickles_name_only_the_rebuild_function():
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(dn.convert(stack())))).load()
    assert {name for name in names if "dnnl" in name} == {"torch_dnnl_norm._convert.rebuild"}


def test_loads_in_a_new_process_without_importing_model_libraries(tmp_path):
    torch.save(dn.convert(stack()), tmp_path / "model.pt")
    code = f"""
import sys, torch
model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
import torch_dnnl_norm as dn
assert dn.report(model)[0].activation == "relu"
dn.convert(dn.revert(model))
assert not {{"torchvision", "timm", "transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=f"{dn.__path__[0]}/..")


@pytest.mark.parametrize("index", [1, 2])
@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_hooks_see_what_they_saw_before(index, kind):
    stock, ours = pair(stack())
    seen = [], []
    for model, log in zip((stock, ours), seen, strict=True):
        register = getattr(model[index], f"register_{kind}")
        handle = register(lambda module, *values, log=log: log.append(values))
    assert_same_step(stock, ours, images())
    assert len(seen[0]) == 1
    assert_close(seen[1], seen[0])
    assert "hook" in dn.report(ours)[0].reason
    handle.remove()
    assert fused_calls(ours, images()) == [("relu", False)]


def test_global_hooks_see_every_module():
    _, ours = pair(stack())
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        ours(images())
    assert seen == [*ours, ours]


def override_forward(model):
    model[2].forward = torch.tanh


def patch_in_place(model):
    model[2].max_val = 1.0


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.__setitem__(1, nn.GroupNorm(2, 4).double()),
        lambda model: model.__setitem__(1, nn.BatchNorm2d(4).double()),
        lambda model: model.__setitem__(2, nn.Tanh()),
        lambda model: model.__setitem__(2, nn.SiLU()),
        lambda model: model.insert(2, nn.Tanh()),
        lambda model: model.__delitem__(2),
        lambda model: model[1].eval(),
        lambda model: nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Tanh()),
        lambda model: nn.SyncBatchNorm.convert_sync_batchnorm(model),
        override_forward,
        patch_in_place,
    ],
)
def test_later_changes_give_stocks_result(change):
    stock, ours = pair(stack(nn.ReLU6()))
    change(stock)
    change(ours)
    assert_same_step(stock, ours, images())


def test_parts_give_stocks_result():
    stock, ours = pair(stack(nn.ReLU(inplace=True)))
    assert_same_step(stock[:2], ours[:2], images())
    assert_same_step(stock[1], ours[1], images(4))
    assert_close(ours[1](input=(x := images(4))), stock[1](x))
    before = x.clone()
    ours[1:3].eval()(x)
    assert torch.equal(x, before)
    assert ours[2:3](x) is x and x.min() == 0


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Shifted(nn.ReLU):
    def forward(self, x):
        return super().forward(x) + 1


class Skipping(nn.Sequential):
    def forward(self, x):
        return self[2](y := self[1](self[0](x))) + y


@pytest.mark.parametrize(
    ("model", "activation"),
    [(stack(norm=Doubled(4)), None), (stack(Shifted()), "relu"), (Skipping(*stack()[:3]), None)],
)
def test_subclasses_run_their_own_code(model, activation):
    stock, ours = pair(model)
    assert_same_step(stock, ours, images())
    assert fused_calls(ours, images()) == [(activation, False)]
    assert dn.report(ours)[0][1:3] == (True, activation)


def test_a_view_of_a_strided_channels_last_input_works_as_on_stock():
    x = torch.randn(4, 3, 9, 9, dtype=torch.float64).contiguous(memory_format=torch.channels_last)
    stock, ours = pair(nn.BatchNorm2d(3))
    for view in (x[:, :, ::2, ::2], x[:, :, :1, :1].clone(), x[:, :, :1], x[:1], x[:, :, :, ::9]):
        assert ours(view).stride() == stock(view).stride()


def test_without_fusion_only_the_norms_change():
    stock = randomize(stack().double())
    ours = dn.convert(dn.convert(copy.deepcopy(stock)), fuse=False)
    assert [type(m) for m in ours.modules()] == [type(m) for m in stock.modules()]
    assert [m for m in ours.modules() if "forward" in vars(m)] == [ours[1]]
    assert_same_step(stock, ours, images())
    assert fused_calls(ours, images()) == [(None, False)]
    assert "fuse=True" in dn.report(ours)[0].reason
    with pytest.raises(TypeError, match="expected fuse to be True or False"):
        dn.convert(ours, fuse="no")
    assert dn.report(ours)[0].converted


def test_our_own_layers_fuse_and_survive_revert():
    model = nn.Sequential(
        *(dn.BatchNorm2d(3, flags=dn.Flags.USE_GLOBAL_STATS), nn.ReLU()),
        *(dn.BatchNorm2d(3, activation="silu"), nn.ReLU6()),
    )
    stock, ours = pair(model)
    assert_same_step(stock, ours, images())
    assert fused_calls(ours, images()) == [("relu", False), ("silu", False)]
    assert [row.activation for row in dn.report(ours)] == ["relu", "silu"]
    assert type(dn.revert(ours)[0]) is dn.BatchNorm2d


def test_other_devices_run_as_stock():
    model = dn.convert(stack()).to("meta")
    assert model(torch.empty(4, 3, 6, 6, device="meta")).shape == (4, 2, 4, 4)


def test_functorch_runs_as_stock():
    stock, ours = pair(randomize(stack()).eval())
    x = images()[:, None]
    assert_close(torch.vmap(ours)(x), torch.vmap(stock)(x))


def test_report_prints_a_table():
    model = dn.convert(nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(), nn.BatchNorm1d(2)))
    assert str(dn.report(model)).splitlines() == [
        "name  converted  activation  residual  reason",
        "0     yes        relu        no        -",
        "2     yes        -           no        no activation follows it",
        "2 of 2 norm layers converted, 1 fused with an activation, 0 with a residual",
    ]
    assert len(dn.report(nn.ReLU())) == 0


@pytest.mark.parametrize("function", [dn.convert, dn.revert, dn.report])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"expected model to be an nn\.Module, but got dict"):
        function({})
