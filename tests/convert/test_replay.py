"""A replay is quick, follows every change, and shows in no other way.

The program fuzzer makes random changes between calls. These are the cases that it cannot make.
"""

import copy
import gc
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm._convert.replaying import replays as replaying

from support.blocks import ADD_RELU, PLAIN, RELU, Parts, images, twins
from support.changes import replays
from support.model_checks import assert_same_step, fused_calls, pair

GAIN = 2.0


def amplify(x, offset=1.0):
    return x * GAIN + offset


class Block(Parts):
    times = 1

    def __init__(self):
        super().__init__()
        self.adds, self.gains = True, [1.0, 0.5]
        self.tail = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x, negates=False):
        y = self.bn(self.conv(x))
        if self.adds:
            y += x
        y = self.relu(y)
        for gain in self.gains:
            y = y * gain
        for _ in range(self.times):
            y = self.tail(y)
        return -y if negates else amplify(y) + getattr(self, "extra", 0)


def recordings():
    return mock.patch.object(replaying, "record", side_effect=replaying.record)


def python_calls(model, x):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event == "call"))
    try:
        model(x)
    finally:
        sys.setprofile(None)
    return sum(calls)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "efficientnet_b0", "densenet121"])
def test_a_network_makes_fewer_python_calls_than_stock(name, training):
    stock = pytest.importorskip("torchvision.models").get_model(name).train(training)
    ours, x = dn.convert(copy.deepcopy(stock)), torch.randn(2, 3, 32, 32)
    with torch.set_grad_enabled(training):
        ours(x)
        assert python_calls(ours, x) < python_calls(stock, x)


def test_one_recording_serves_other_tensors_parameters_and_copies():
    stock, ours = twins(Block)
    with recordings() as record, replays() as replayed:
        assert fused_calls(ours, images()) == [ADD_RELU, PLAIN]
        ours.load_state_dict(stock.state_dict())
        assert_same_step(stock, ours, images()[:1, :, 1:].to(memory_format=torch.channels_last))
        assert_same_step(stock.float(), copy.deepcopy(ours).float(), images().float())
    assert record.call_count == 1 and replayed == [Block.forward] * 3


def other_amplify(x, offset=1.0):
    return x - offset


CHANGES = {
    "a flag": lambda m, patch: patch.setattr(m, "adds", False),
    "a list's item": lambda m, patch: m.gains.__setitem__(0, 3.0),
    "a list's length": lambda m, patch: m.gains.append(3.0),
    "a new attribute": lambda m, patch: setattr(m, "extra", 5),
    "a class attribute": lambda m, patch: patch.setattr(Block, "times", 2),
    "a shadowed class attribute": lambda m, patch: setattr(m, "times", 0),
    "a global": lambda m, patch: patch.setitem(globals(), "GAIN", 3.0),
    "a shadowed built-in": lambda m, patch: patch.setitem(globals(), "range", lambda n: ()),
    "a function's code": lambda m, patch: patch.setattr(
        amplify, "__code__", other_amplify.__code__
    ),
    "a default": lambda m, patch: patch.setattr(amplify, "__defaults__", (4.0,)),
    "a stride": lambda m, patch: setattr(m.tail[0], "stride", (2, 2)),
    "an order": lambda m, patch: m.tail.append(m.tail.pop(0)),
    "a shared layer": lambda m, patch: m.tail.__setitem__(1, m.bn),
    "an iterator": lambda m, patch: patch.setattr(nn.Sequential, "__iter__", lambda self: iter(())),
    "a bias": lambda m, patch: setattr(m.conv, "bias", None),
    "no statistics": lambda m, patch: vars(m.bn)["_buffers"].update(
        running_mean=None, running_var=None
    ),
    "a parametrization": lambda m, patch: nn.utils.parametrizations.weight_norm(m.conv),
    "freezing": lambda m, patch: dn.freeze(m),
    "a guard": lambda m, patch: dn.guard_statistics(m),
    "a reverted child": lambda m, patch: dn.revert(m.tail),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect_on_the_next_call(change, monkeypatch):
    stock, ours = twins(Block)
    with replays() as replayed:
        assert_same_step(stock, ours, images())
    assert replayed == [Block.forward]
    for model in stock, ours:
        change(model, monkeypatch)
    assert_same_step(stock, ours, images())


def test_an_argument_that_decides_a_branch_is_checked():
    (stock, ours), x = twins(Block), images()
    for arguments in (x, False), (x, True), (x, torch.tensor(False)), (x,):
        assert_close(ours(*arguments), stock(*arguments))


def test_code_that_changes_the_model_during_a_call_is_obeyed():
    class Swapping(nn.Module):
        def forward(self, x):
            self.parent[0][-1] = nn.Tanh()
            return x

    models = pair(nn.Sequential(nn.BatchNorm2d(4), Swapping(), nn.ReLU()))
    for model in models:
        model[1].parent = [model]
    assert_same_step(*models, images())


def test_the_blocks_beside_a_hook_are_replayed_and_the_whole_once_it_is_gone():
    stock, ours = pair(nn.Sequential(Block(), Block()))
    assert_same_step(stock, ours, images())
    with ours[0].relu.register_forward_hook(lambda *_: None), replays() as replayed:
        assert_same_step(stock, ours, images())
    assert replayed == [
        nn.Sequential.forward,
        Block.forward,
    ]  # The first one's tail, and the second.
    with recordings() as record, replays() as replayed:
        assert_same_step(stock, ours, images())
    assert replayed == [nn.Sequential.forward] and record.call_count == 0


def test_a_model_that_keeps_changing_is_seldom_recorded():
    stock, ours = pair(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    with recordings() as record:
        for step in range(1, 40):
            stock[0].momentum = ours[0].momentum = 1 / step
            assert_same_step(stock, ours, images())
    assert record.call_count < 10


@pytest.mark.parametrize(
    "spoil",
    [
        lambda m: setattr(m.tail[0].weight, "data", torch.ones(4, 3, 1, 1).double()),
        lambda m: setattr(m.tail[1], "running_mean", torch.ones(3).double()),
        lambda m: m.bn.float(),
    ],
)
def test_an_error_in_a_replay_has_stocks_lines_and_leaves_stocks_state(spoil):
    seen, x = [], images()
    for model in pair(nn.Sequential(Block())):
        model(x)
        spoil(model[0])
        with replays() as replayed, pytest.raises(RuntimeError) as caught:
            model(x)
        frames = traceback.extract_tb(caught.value.__traceback__)
        places = [(f.name, f.lineno, f.line) for f in frames if f.filename == __file__]
        seen.append((repr(caught.value), places, model.state_dict()))
    assert replayed == [nn.Sequential.forward] and seen[0][:2] == seen[1][:2]
    assert_close(seen[0][2], seen[1][2])


@pytest.mark.parametrize("hooked", [False, True], ids=["recorded", "given up"])
def test_a_recording_keeps_no_layer_or_tensor_alive(hooked):
    ours = twins(Block)[1]
    if hooked:
        ours.relu.register_forward_hook(lambda *_: None)
    gc.collect()
    gc.disable()
    try:
        ours(images())
        parts = [
            weakref.ref(each) for each in (ours.conv, ours.bn.weight, ours.tail[1].running_var)
        ]
        ours.conv, ours.bn, ours.tail = nn.Identity(), nn.Identity(), nn.Identity()
        assert not any(part() is not None for part in parts)
    finally:
        gc.enable()


def test_inference_frees_each_result_as_early_as_stock():
    def peak(model):
        with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
            model(x)
        events = sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        sizes = torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"])
        return sizes.cumsum(0).max()

    layers = [nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(8)]
    (stock, ours), x = pair(nn.Sequential(*layers).eval()), images()
    assert peak(ours) <= peak(stock)


def splits_and_joins(m, x):
    parts = list(m.conv(x).repeat(1, 2, 1, 1).chunk(2, 1))
    parts.extend(F.relu(layer(parts[-1])) for layer in (m.bn, m.bn2))
    return torch.cat([part * index for index, part in enumerate([parts[0], parts[3]])], 1)


def test_lists_and_comprehensions_are_replayed():
    stock, ours = twins(splits_and_joins)
    dn.convert(ours, fuse=False, recompute=True)
    with replays() as replayed:
        assert_same_step(stock, ours, images())
    assert replayed == [splits_and_joins] and fused_calls(ours, images()) == [PLAIN, PLAIN]


def test_threads_share_a_replay():
    (stock, ours), inputs = pair(Block().eval()), [images() for _ in range(32)]
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(ours, inputs)), list(map(stock, inputs)))


def test_a_norm_that_waits_in_derived_code_passes_through_a_replay():
    def forward(m, x):
        if x.sum().isnan():  # No replay can hold this branch.
            return x
        y = m.first(m.bn(m.conv(x)))
        x = m.second(x)
        return m.relu(m.last(y) + x)

    stock = twins(forward)[0]
    stock.first = nn.Sequential(nn.ReLU(), nn.BatchNorm2d(4))
    stock.second = stock.last = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    stock, ours = pair(stock)
    with replays() as replayed:
        assert_same_step(stock, ours, images())
    assert replayed == [nn.Sequential.forward] * 3
    assert fused_calls(ours, images()) == [RELU, PLAIN, PLAIN, ADD_RELU]


SPOILED = []


def pad_to_even(x):
    if x.shape[-1] % 2:
        x = F.pad(x, (0, 1))
    return x


def pad_or_spoil(x):
    if x.shape[-1] % 2:
        return F.pad(x, (0, 1))
    SPOILED[0].relu = nn.Tanh()
    return x


@pytest.mark.parametrize("pad", [pad_to_even, pad_or_spoil])
def test_a_function_that_branches_on_a_shape_is_called_if_no_path_runs_unknown_code(pad):
    models = twins(lambda m, x: m.relu(m.bn(m.conv(m.pad(x)))))
    for x in images(), images()[..., 1:]:
        outputs = []
        for model in models:
            SPOILED[:], model.pad = [model], pad
            with replays() as replayed:
                outputs.append(model(x))
        assert_close(*outputs)
        assert bool(replayed) == (pad is pad_to_even)


def test_a_long_loop_is_not_unrolled():
    def forward(m, x):
        total = 0
        for index in range(30_000):
            total = total + index % 2
        return m.bn(x).relu() / total

    with replays() as replayed:
        assert_same_step(*twins(forward), images())
    assert not replayed
