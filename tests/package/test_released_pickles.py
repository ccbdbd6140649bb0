"""One of every public object, as release 0.1.0 pickled it, with what it computed then."""

import pytest
import torch
from torch.testing import assert_close

import torch_dnnl_norm as dn

from support import ROOT


@pytest.fixture(scope="module")
def saved():
    for library in ("torchvision", "timm"):
        pytest.importorskip(library)
    return torch.load(ROOT / "tests/data/public_objects_0.1.0.pt", weights_only=False)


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
