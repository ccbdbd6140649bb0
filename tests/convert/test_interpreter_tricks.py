"""What each trick assumes of CPython, and that no innocent program sets one off."""

import contextlib
import functools
import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm._core import interpreter_tricks as tricks

from support.blocks import RELU, images
from support.model_checks import fused_calls, pair


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.gain = nn.BatchNorm2d(4), 1.0

    def forward(self, x):
        return self.bn(x).relu() * self.gain


class Sharing(nn.Module):
    def __init__(self, other):
        self.__dict__ = other.__dict__

    def forward(self, x):
        return -self.bn(x)


@contextlib.contextmanager
def frozen_heap():
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class TestAssumptions:
    def test_callers_are_the_innermost_frames_and_show_their_variables(self):
        def inner():
            found = list(tricks.callers(2))
            return [(frame.f_code, tricks.modules_in(frame)) for frame in found]

        def outer(module):
            return inner(), tricks.is_called_by(outer.__code__), tricks.is_called_by(inner.__code__)

        frames = [(inner.__code__, []), (outer.__code__, [module := nn.ReLU()])]
        assert outer(module) == (frames, True, False)
        assert (lambda: tricks.caller(1))() is tricks.caller(0) and tricks.caller(10_000) is None

    @pytest.mark.parametrize("prepare", [lambda model: model, dn.convert])
    def test_each_holder_of_a_dict_adds_one_reference_and_can_be_found(self, prepare):
        model = prepare(Block())
        assert tricks.references_to_dict(model) == tricks.UNSHARED_REFERENCES
        sharing = Sharing(model)
        assert tricks.references_to_dict(model) == tricks.UNSHARED_REFERENCES + 1
        assert set(tricks.modules_with_dict(vars(model))) == {model, sharing}

    @pytest.mark.parametrize("hooked", [False, True])
    def test_a_called_module_is_within_two_frames_of_its_forward(self, hooked):
        model = nn.Module()
        model.forward = functools.partial(tricks.called_modules_with_dict, vars(model))
        if hooked:
            model.register_forward_pre_hook(lambda *_: None)
        assert model() == [model] and model.forward() == []

    def test_partial_calls_a_subclass_that_is_kept_whole(self):
        class Doubling(functools.partial):
            def __call__(self, *args):
                return 2 * super().__call__(*args)

        tricks.keep_whole(doubled := Doubling(abs))
        assert functools.partial(doubled, -3)() == 6


def test_partial_of_a_method_keeps_its_module():
    (stock, ours), x = pair(Block()), images()
    assert_close(functools.partial(ours.forward, x)(), stock(x))
    assert fused_calls(functools.partial(functools.partial(ours.forward)), x) == [RELU]
    layer = dn.freeze(ours).bn
    assert functools.partial(layer.train, True)() is layer and not layer.training


@pytest.mark.parametrize("heap", [contextlib.nullcontext, frozen_heap])
def test_a_program_may_hold_a_modules_dict(heap):
    (stock, ours), x = pair(Block()), images()
    searches, search = [], gc.get_referrers
    with heap(), mock.patch.object(gc, "get_referrers", lambda d: searches.append(1) or search(d)):
        attributes = vars(ours)
        for gain in (2.0, 3.0):
            stock.gain = attributes["gain"] = gain
            assert_close(ours(x), stock(x))
    assert len(searches) == 1 and ours.forward.__self__ is ours


@pytest.mark.parametrize("heap", [contextlib.nullcontext, frozen_heap])
def test_a_module_that_shares_a_dict_never_runs_the_others_forward(heap):
    model, x = pair(Block())[1], images()
    attributes = vars(model)
    model(x)
    sharing = Sharing(model)
    del attributes  # The count of references is now the same as in the last call.
    with heap(), pytest.raises(RuntimeError, match="share one __dict__"):
        sharing(x)


def test_a_module_inherits_the_dict_of_one_that_was_freed_under_gc_freeze():
    sharing, x = Sharing(pair(Block())[1]), images()
    gc.collect()
    with frozen_heap():
        assert_close(sharing(x), -sharing.bn(x))


class KeepingNormsInEval(Block):
    def train(self, mode=True):
        super().train(mode).bn.eval()
        return self


def train(model):
    model.bn.train(False)


@pytest.mark.parametrize(("cls", "set_mode"), [(Block, train), (KeepingNormsInEval, None)])
def test_a_mode_that_any_other_train_gives_a_frozen_layer_is_its_own(cls, set_mode):
    model = dn.freeze(cls())
    (set_mode or cls.train)(model)
    assert dn.unfreeze(model).training and not model.bn.training


def test_a_function_that_only_has_a_tools_name_is_not_taken_for_it():
    def fuse_conv_bn_eval(layer):
        return layer.eps

    def convert_sync_batchnorm(layer):
        return layer.eps, layer.running_var, layer.activation

    def reset_batch_norm_and_save_state(layer):
        layer.running_var = torch.full([4], 3.0)

    layer = dn.freeze(dn.BatchNorm2d(4, eps=0.5, activation="relu"))
    assert fuse_conv_bn_eval(layer) == convert_sync_batchnorm(layer)[0] == 0.5
    reset_batch_norm_and_save_state(layer)
    assert layer.running_var.eq(3).all()


def test_a_pasted_copy_of_a_tool_is_still_refused():
    def fuse_conv_and_bn(layer):
        return layer.weight / (layer.running_var + layer.eps).sqrt()

    with pytest.raises(TypeError, match="would drop the activation"):
        fuse_conv_and_bn(dn.BatchNorm2d(4, activation="relu"))
