"""One of every public object, as each release pickled it, with what it computed then."""

import io
import pickle

import pytest
import torch
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support import ROOT


def load(release):
    for library in ("torchvision", "timm"):
        pytest.importorskip(library)
    return torch.load(ROOT / f"tests/data/public_objects_{release}.pt", weights_only=False)


@pytest.fixture(scope="module")
def saved():
    return load("0.1.0")


def test_modules_compute_fuse_and_train_as_they_did(saved):
    assert len(saved["modules"]) == 13
    for name, case in saved["modules"].items():
        module, x = case["module"], case["input"]
        assert [tuple(row[:4]) for row in dn.report(module)] == case["fused"], name
        with torch.no_grad():
            assert_close(module(x.clone()), case["output"], msg=name)
        assert_close(dict(module.state_dict()), case["state"], msg=name)
        module(x.requires_grad_().clone()).sin().sum().backward()
        assert x.grad.any(), name


def test_primitives_compute_as_they_did(saved):
    p = saved["primitives"]
    result = p["forward"].execute(p["src"])
    assert_close(result[:3], p["result"][:3])
    for each in (result, p["result"]):
        gradients = p["backward"].execute(p["src"], *each[1:3], p["diff_dst"], workspace=each[3])
        assert_close(gradients, p["gradients"])
    assert_close(p["lrn_forward"].execute(p["src"]), p["lrn_result"])
    assert_close(p["lrn_backward"].execute(p["src"], p["diff_dst"]), p["lrn_gradient"])
    assert not p["empty"]


def test_values_and_functions(saved):
    values = saved["values"]
    assert values["relu"] == dn.primitives.Relu(0.25) and values["flags"] is dn.Flags(11)
    assert values["kind"] is dn.PropKind.BACKWARD
    assert values["algorithm"] is dn.Algorithm.LRN_WITHIN_CHANNEL
    assert type(values["info"]) is type(dn.info()) and values["info"].cpu_isa == "avx2"
    assert values["report"] == dn.report(saved["modules"]["converted"]["module"])
    assert values["functions"] == [
        *(dn.convert, dn.revert, dn.report, dn.recompute, dn.info, dn.functional.batch_norm),
        *(dn.functional.local_response_norm, dn.SyncBatchNorm.convert_sync_batchnorm),
    ]


@pytest.fixture(params=["0.2.0", "0.3.0"])
def release(request):
    return request.param


@pytest.fixture(params=["released", "saved again"])
def later(request, release):
    """Models in training: frozen and guarded ones, and from 0.3.0 group norms and recompute."""
    released = load(release)
    return released if request.param == "released" else pickle.loads(pickle.dumps(released))


def test_later_versions_compute_and_fuse_as_they_did(later):
    for name, case in later["modules"].items():
        module = case["module"].train()
        assert [tuple(row[:4]) for row in dn.report(module)] == case["fused"], name
        assert_close(module(case["input"]), case["output"], msg=name)
        assert_close(dict(module.state_dict()), case["state"], msg=name)


def test_later_versions_stay_frozen_and_guarded(later):
    for name, case in later["modules"].items():
        module, x = case["module"], case["input"]
        if name.startswith("frozen"):
            assert not module.train()[1].training, name
            assert dn.unfreeze(module)[1].training and module[1].weight.requires_grad, name
        if "guarded" in name:
            module(x * torch.inf)
            assert module[1].running_var.isfinite().all(), name


def test_version_3_still_recomputes():
    modules, x = load("0.3.0")["modules"], torch.randn(16, 4, 64, 64)
    for name in ("recomputing", "recomputing block", "recomputing without norms"):
        module = modules[name]["module"]
        held = held_by(module, x)
        assert held < 0.8 * held_by(dn.convert(module), x), name


def held_by(module, x):
    with torch.profiler.profile(profile_memory=True) as run:
        loss = module(x).sum()
    assert loss.requires_grad
    return sum(event.self_cpu_memory_usage for event in run.key_averages())


def test_values_and_functions_of_later_versions(later):
    assert type(later["info"]) is type(dn.info())
    assert later["report"] == dn.report(later["modules"]["block"]["module"])
    assert [row.name for row in later["benchmark"]] == ["stock", "converted", "recompute"]
    assert "converted" in str(later["benchmark"])
    assert later["functions"] == [getattr(dn, f.__name__) for f in later["functions"]]
    for function in later.get("functional", ()):
        assert function is getattr(dn.functional, function.__name__)


def test_a_new_pickle_names_only_public_modules_and_the_home_of_the_rest(saved, later):
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps([saved, later]))).load()
    ours = {(module.removeprefix(dn.__name__), name) for module, name in names if "dnnl" in module}
    homes = "", ".functional", ".primitives", "._stored"
    assert {each for each in ours if each[0] not in homes} == {("._convert", "rebuild")}
    assert ("._stored", "rebuild_frozen") in ours
