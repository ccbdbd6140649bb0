"""Derived code shows to no operand, debugger, hook, patch or checkpoint, and leaves no trace."""

import contextlib
import copy
import functools
import gc
import importlib
import io
import pdb
import sys
import threading
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from torch_dnnl_norm._convert.analysis import DryRun
from torch_dnnl_norm._convert.running import callees

from support.blocks import ADD_RELU, RELU, Parts, check_block, images, twins
from support.model_checks import fused_calls, pair, step


def residual_block(m, x):
    y = m.bn(m.conv(x))
    y = y + m.conv2(x)
    return m.relu(y)


@pytest.mark.parametrize(
    "layout", ["to_sparse", "to_sparse_csr", "to_sparse_csc", "to_mkldnn", "nested"]
)
@pytest.mark.filterwarnings("ignore:.*(Sparse|nested)")
def test_a_norm_may_wait_beside_a_tensor_of_any_layout(layout):
    def forward(m, x, other):
        y = m.bn(x)
        other = other * other if layout in ("to_mkldnn", "nested") else other @ y.view(8, -1)
        return y.relu(), other

    dense, (stock, ours) = torch.eye(8), (model.float() for model in twins(forward))
    if layout == "nested":
        other = torch.nested.nested_tensor([dense, dense[:2]], layout=torch.jagged)
    else:
        other = getattr(dense, layout)()
    assert_close(ours(x := images().float(), other)[0], stock(x, other)[0])


def debugger(commands):
    shown = io.StringIO()
    return pdb.Pdb(stdin=io.StringIO(commands), stdout=shown, nosigint=True, readrc=False), shown


def test_a_debugger_that_starts_in_forward_sees_tensors():
    session, shown = debugger("p type(y + 1)\nc\n")

    def forward(m, x):
        y = m.bn(m.conv(x))
        session.set_trace()
        return y.relu()

    twins(forward)[1](images())
    assert "torch.Tensor" in shown.getvalue()


def test_a_debugger_that_stops_at_a_line_sees_tensors():
    line = residual_block.__code__.co_firstlineno + 2
    session, shown = debugger(
        f"b {__file__}:{line}\nc\np type(y + 1)\nclear {__file__}:{line}\nc\n"
    )
    model = twins(residual_block)[1]
    session.runcall(model, images())
    assert "torch.Tensor" in shown.getvalue()
    assert fused_calls(model, images()) == [ADD_RELU]


def test_a_frame_shows_its_tensors_after_an_error():
    def forward(m, x):
        y = m.bn(m.conv(x))
        raise ValueError(y.dim())

    with pytest.raises(ValueError) as caught:
        twins(forward)[1](images())
    y = caught.traceback[-1].locals["y"]
    assert y.isfinite().all() and repr(y).startswith("tensor(")


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("where", ["", "0", "0.0", "everywhere"])
def test_an_old_style_backward_hook_sees_stocks_last_node(where):
    seen, x = ([], []), images()
    models = pair(nn.Sequential(nn.Sequential(twins(residual_block)[0])))
    for model, log in zip(models, seen, strict=True):
        everywhere = nn.modules.module.register_module_backward_hook
        own = model.get_submodule(where.removesuffix("everywhere")).register_backward_hook
        register = everywhere if where == "everywhere" else own
        try:
            with register(lambda m, *gradients, log=log: log.append(gradients)):
                step(model, x)
        finally:
            nn.modules.module._global_is_full_backward_hook = None
    assert_close(*seen)
    assert seen[0] and fused_calls(models[1], x) == [ADD_RELU]


def test_nothing_of_torchs_is_taken_for_a_patch():
    assert not any(map(callees.patch_within, [*callees.KNOWN, *callees.OPERATOR_METHODS]))


def shifted(function):
    return lambda *args, **kwargs: function(*args, **kwargs).add(1)


PATCHES = [
    *((torch, name) for name in ("relu_", "batch_norm")),
    *((torch.Tensor, "__add__"), (nn.ReLU, "__call__"), (nn.ReLU, "_call_impl")),
    *((nn.BatchNorm2d, "__call__"), (nn.BatchNorm2d, "forward"), (nn.Conv2d, "_conv_forward")),
    *(("relu", "_call_impl"), ("bn", "_call_impl"), ("conv", "_conv_forward")),
]


@pytest.mark.parametrize(("owner", "name"), PATCHES)
def test_a_patch_at_any_depth_is_called(owner, name):
    results, x = [], images()
    for model in twins(residual_block):
        model(x)
        target = getattr(model, owner) if isinstance(owner, str) else owner
        with mock.patch.object(target, name, shifted(getattr(target, name))):
            results.append(step(model, x))
    assert_close(*results)
    assert fused_calls(model, x) == [ADD_RELU]


@pytest.mark.parametrize("name", ["relu", "bn", "conv"])
def test_a_class_attribute_that_comes_later_hides_a_child(name):
    stock, ours = twins(residual_block)
    ours(x := images())
    with mock.patch.object(type(stock), name, staticmethod(torch.tanh), create=True):
        assert_close(ours(x), stock(x))


@pytest.mark.parametrize(
    ("owner", "name"), [("conv", "_conv_forward"), (nn.Conv2d, "_conv_forward"), (F, "conv2d")]
)
def test_what_a_convolution_keeps_is_not_overwritten(owner, name):
    model, kept = twins(residual_block)[1].eval(), []
    target = getattr(model, owner) if isinstance(owner, str) else owner
    original = getattr(target, name)

    def keeping(*args):
        kept.append((output := original(*args), output.clone()))
        return output

    with torch.no_grad(), mock.patch.object(target, name, keeping):
        model(images())
    assert kept and all(torch.equal(*each) for each in kept)


class Passing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def nothing(*_):
    return None


CHANGES = {
    "hook on the norm": lambda m: m.bn.register_forward_hook(nothing),
    "hook on the activation": lambda m: m.relu.register_forward_pre_hook(nothing),
    "hook in between": lambda m: m.conv2.register_forward_hook(nothing),
    "global hook": lambda m: nn.modules.module.register_module_forward_hook(nothing),
    "spy": lambda m: mock.patch.object(torch, "batch_norm", wraps=torch.batch_norm),
    "mode": lambda m: Passing(),
}


@pytest.mark.parametrize("within", [contextlib.nullcontext, dn.recompute])
@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoints_rerun_fuses_as_its_first_run_did(change, during, within):
    def run(model, x):
        with within():
            return model(model(x))

    gradients, x = [], images()
    for model in twins(residual_block):
        with CHANGES[change](model) if during == "forward" else contextlib.nullcontext():
            loss = checkpoint(run, model, x, use_reentrant=False).sin().sum()
        with CHANGES[change](model) if during == "backward" else contextlib.nullcontext():
            for _ in range(2):
                loss.backward(retain_graph=True)
        gradients.append([p.grad for p in model.parameters()])
    assert_close(*gradients)


def test_a_model_may_be_converted_between_a_checkpoint_and_its_rerun():
    stock = twins(residual_block)[0]
    ours, x = copy.deepcopy(stock), images()
    losses = [checkpoint(model, x, use_reentrant=False).sum() for model in (stock, ours)]
    dn.convert(ours)
    torch.autograd.backward(losses)
    assert_close(ours.conv.weight.grad, stock.conv.weight.grad)


def block_from(source, folder, name="block"):
    (folder / f"{name}.py").write_text(source)
    with mock.patch.object(sys, "path", [str(folder)]), mock.patch.dict(sys.modules):
        importlib.invalidate_caches()
        return importlib.import_module(name)


def test_first_calls_leave_the_warning_filters_alone_and_repeat_no_warning(tmp_path):
    source = "def forward(m, x):\n    '\\d'\n    return m.bn(x).relu() if 1 is 1 else x\n"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        forwards = [block_from(source + "#" * n, tmp_path, f"b{n}").forward for n in range(8)]
    models, x = [twins(residual_block)[1] for _ in forwards], images()
    for model, forward in zip(models, forwards, strict=True):
        type(model).forward = forward
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters, before = warnings.filters, list(warnings.filters)
        with mock.patch.object(warnings, "catch_warnings", side_effect=AssertionError):
            threads = [threading.Thread(target=model, args=(x,)) for model in models]
            for action in ("start", "join"):
                for thread in threads:
                    getattr(thread, action)()
        assert warnings.filters is filters and filters == before and not caught
    assert all(fused_calls(model, x) == [RELU] for model in models)


@pytest.mark.parametrize("layer", ["conv", "bn"])
def test_a_parametrized_model_is_freed(layer):
    model = twins(residual_block)[0]
    nn.utils.parametrize.register_parametrization(getattr(model, layer), "weight", nn.Tanh())
    dn.report(dn.convert(model), images())
    model(images()).sum().backward()
    tensors = [weakref.ref(each) for each in model.parameters()]
    del model
    gc.collect()
    assert not any(each() is not None for each in tensors)


class Recursive(Parts):
    def forward(self, x, depth=1):
        if x.shape[0] > depth:
            return sum([self.forward(x, depth + 1) for _ in range(4)])
        return self.bn(x).relu()


class EitherWay(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) if x.dim() == 4 else self.inner(x[None])[0]


class Looping(Parts):
    def forward(self, x):
        for _ in range(5000):
            for _ in range(5000):
                if x.dim() == 4:
                    return self.bn(x).relu()
        return x


@pytest.mark.parametrize(
    "make",
    [
        Recursive,
        Looping,
        lambda: functools.reduce(lambda m, _: EitherWay(m), range(20), Recursive()),
    ],
)
def test_the_dry_run_takes_few_steps_whatever_the_program_might(make):
    with mock.patch.object(DryRun, "step", autospec=True, side_effect=DryRun.step) as steps:
        stock, ours = pair(make())
    assert steps.call_count < 20_000
    assert_close(ours(x := images()), stock(x))
    assert set(fused_calls(ours, x)) == {RELU}


@pytest.mark.parametrize("branches", [100, 260, 600])
def test_a_long_chain_of_branches_fuses_or_runs_as_written(branches, tmp_path):
    chain = "".join(f"    elif len(x) == {n + 3}:\n        x = x + {n}\n" for n in range(branches))
    source = (
        f"def forward(m, x):\n    if x is None:\n        pass\n{chain}    return m.bn(x).relu()"
    )
    model = check_block(block_from(source, tmp_path).forward)
    assert dn.report(model)[0].converted and len(fused_calls(model, images())) == 1


def test_a_file_that_was_edited_and_loaded_again_fuses(tmp_path):
    for body, expected in ("m.bn(x).relu()", RELU), ("(m.bn(x) + x).relu()", ADD_RELU):
        with mock.patch.object(sys, "dont_write_bytecode", True):
            module = block_from(f"def forward(m, x):\n    return {body}\n", tmp_path)
        check_block(module.forward, [expected])


def test_a_global_may_share_its_name_with_a_comprehensions_variable(tmp_path):
    module = block_from(
        "def forward(m, x):\n    global feat\n    feat = m.bn(x)\n"
        "    [feat for feat in (1, 2)]\n    return feat.relu()\n",
        tmp_path,
    )
    check_block(module.forward)
    assert type(module.feat) is torch.Tensor and module.feat.min() < 0


@pytest.mark.parametrize("mode", [torch.autocast("cpu", enabled=False), torch.enable_grad()])
def test_a_forward_under_one_of_torchs_decorators_fuses(mode):
    assert dn.report(check_block(mode(residual_block), [ADD_RELU]))[0].activation == "relu"
