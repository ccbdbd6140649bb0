"""Primitives keep working through pickles, those of 0.1.0 included."""

import copy
import pickle
import pickletools

import pytest
import torch
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm import primitives

from support import ROOT


@pytest.fixture(params=["released", "saved again", "copied"])
def stored(request):
    """Primitives, their inputs and their results, as 0.1.0 pickled them."""
    released = torch.load(ROOT / "tests/data/primitives_0.1.0.pt", weights_only=False)
    if request.param == "saved again":
        return pickle.loads(pickle.dumps(released))
    return copy.deepcopy(released) if request.param == "copied" else released


def test_stored_primitives_compute_what_they_did(stored):
    x, dy, packed = stored["inputs"]
    mean, workspace = torch.empty(3), torch.empty_like(stored["forward result"].workspace)
    out = {"mean": mean, "workspace": workspace}
    result = stored["forward"].execute(x, scale_shift=packed, out=out)
    assert type(stored["forward result"]) is primitives.BatchNormForwardResult
    assert_close(result[:3], stored["forward result"][:3])
    for bits in (workspace, stored["forward result"].workspace):
        grads = stored["backward"].execute(
            x, mean, result.variance, dy, scale_shift=packed, workspace=bits
        )
        assert_close(grads, stored["backward result"])
    assert_close(stored["leaky"].execute(x), stored["leaky result"])
    assert_close(stored["lrn"].execute(x), stored["lrn result"])
    assert_close(stored["lrn backward"].execute(x, dy), stored["lrn backward result"])
    assert primitives.BatchNormBackward(128, x, flags=14, hint=stored["forward"])


def test_stored_primitives_answer_every_query(stored):
    assert stored["relu"] == primitives.Relu(0.25) and not stored["empty"]
    assert stored["leaky"].post_ops == (stored["relu"],)
    assert stored["post-op"].post_ops == (primitives.Relu(),)
    assert stored["forward"].post_ops == stored["lrn"].post_ops == ()
    assert stored["lrn backward"].kind is dn.PrimitiveKind.LRN
    assert dn.info().cpu_isa in stored["backward"].impl_info
    assert stored["forward"].scale_shift_desc.shape == (2, 3)
    assert stored["backward"].diff_scale_shift_desc.shape == (2, 3)


def test_new_pickles_name_public_paths(stored):
    texts = {str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(stored))}
    ours = {text for text in texts if text.startswith("torch_dnnl_norm")}
    assert ours == {"torch_dnnl_norm", "torch_dnnl_norm.primitives"}
