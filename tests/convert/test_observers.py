"""Nothing that looks at a converted module, its class or its methods can tell."""

import abc
import copy
import functools
import gc
import inspect
import pickle
import weakref
from types import MethodType
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm._convert import planning

from support.blocks import PLAIN, RELU, Parts, check_block, images, twins
from support.model_checks import assert_same_step, compiled_calls, fused_calls, pair


class Block(Parts):
    scale = 1.0

    def forward(self, x: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        """Its own words."""
        return self.bn(x).relu() * gain

    @classmethod
    def rescale(cls, scale):
        cls.scale = scale


class Strict(type):
    def __new__(cls, name, bases, namespace):
        return super().__new__(cls, name, bases, namespace)


class MixinFirst(abc.ABC, Block):
    pass


class WithAMetaclass(Block, metaclass=Strict):
    pass


class Final(Block):
    def __init_subclass__(cls):
        raise TypeError("final")


class WithSlots(Block):
    __slots__ = ("extra",)


class NamingItsType(Block):
    def forward(self, x):
        return super(type(self), self).forward(x)


@pytest.mark.parametrize("cls", [MixinFirst, WithAMetaclass, Final, WithSlots, NamingItsType])
def test_any_class_fuses_and_gains_no_subclass(cls):
    members = dict(vars(cls))
    assert type(check_block(cls, [RELU])) is cls
    assert not cls.__subclasses__()
    assert {k: v for k, v in vars(cls).items() if k != "__slotnames__"} == members


@pytest.mark.parametrize("fuse", [True, False])
def test_every_module_keeps_its_class_and_lists_the_same_attributes(fuse):
    stock = nn.Sequential(Block(), nn.BatchNorm2d(4), nn.LocalResponseNorm(3))
    ours = dn.guard_statistics(dn.convert(copy.deepcopy(stock), fuse=fuse))
    for a, b in zip(stock.modules(), ours.modules(), strict=True):
        assert type(a) is type(b) and dir(a) == dir(b) and len(vars(a)) == len(vars(b))
        assert list(vars(a)) == list(vars(b)) == list({**vars(b)})


def test_a_class_method_gets_the_class(monkeypatch):
    monkeypatch.setattr(Block, "scale", 1.0)
    twins(Block)[1].rescale(2.0)
    assert Block.scale == 2.0


@pytest.mark.parametrize(
    "look",
    [
        *(inspect.signature, inspect.getfullargspec, inspect.getsource, inspect.getsourcefile),
        *(inspect.ismethod, inspect.getdoc, inspect.getmodule, inspect.get_annotations),
        lambda method: inspect.signature(method.__func__),
        lambda method: (method.__name__, method.__qualname__, method.__code__, method.__defaults__),
        lambda method: repr(method).split(" of ")[0],
    ],
)
def test_inspect_sees_the_method_as_written(look):
    stock, ours = twins(Block)
    assert look(ours.forward) == look(stock.forward)
    assert ours.forward.__self__ is weakref.WeakMethod(ours.forward)().__self__ is ours


@pytest.mark.parametrize(
    "patch",
    [
        {"side_effect": lambda x: -x},
        {"autospec": True, "side_effect": lambda self, x: -x},
        {"new": staticmethod(torch.neg)},
        {"new": classmethod(lambda cls, x: -x)},
        {"new": functools.partialmethod(lambda self, sign, x: sign * x, -1)},
    ],
)
def test_anything_may_take_forwards_place_on_the_class(patch):
    model, x = dn.convert(nn.Sequential(Block().double())), images()
    with mock.patch.object(Block, "forward", **patch):
        assert_close([model(x), model[0](x), model[0].forward(x)], [-x] * 3)
        assert dn.report(model, x)[0].activation is dn.report(model)[0].activation is None
    assert fused_calls(model, x) == [RELU]


def test_a_mock_on_the_instance_comes_and_goes():
    model, x = twins(Block)[1], images()
    with mock.patch.object(model, "forward", side_effect=torch.neg):
        assert_close(model(x), -x)
    assert fused_calls(model, x) == [RELU] and "forward" not in list(vars(model))


def other_forward(self, x: torch.Tensor) -> torch.Tensor:
    return self.bn(x).tanh()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_compiles_the_forward_that_the_class_has_now(monkeypatch):
    class Patched(Block):
        pass

    model, x = twins(Patched)[1].eval(), images()
    monkeypatch.setattr(Patched, "forward", other_forward, raising=False)
    assert_close(torch.jit.script(model)(x), model.bn(x).tanh())


@pytest.mark.parametrize("of_function", [False, True])
def test_a_wrapper_that_is_removed_by_following_wrapped_leaves_it_converted(of_function):
    stock, ours = twins(Block)
    inner = ours.forward.__func__ if of_function else ours.forward
    unwrapped = inspect.unwrap(functools.wraps(inner)(lambda *args: None))
    ours.forward = MethodType(unwrapped, ours) if of_function else unwrapped
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert fused_calls(model, images()) == [RELU] and dn.report(model)[0].activation == "relu"
    assert fused_calls(dn.revert(ours), images()) == []
    assert_close(ours(x := images()), stock(x))


def by_hand(module):
    duplicate = object.__new__(type(module))
    vars(duplicate).update(vars(module))
    return duplicate


def as_a_replica(module):
    return module._replicate_for_data_parallel()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("make", [copy.copy, as_a_replica, by_hand])
def test_a_shallow_copy_runs_its_own_layers(make, portable):
    model = dn.convert(Block().double(), portable=portable)
    duplicate, x = make(model), images()
    duplicate._modules = {"bn": nn.BatchNorm2d(4, eps=0.5).double()}
    assert fused_calls(duplicate, x) == [RELU] * (make is not by_hand)
    assert_close(duplicate(x), duplicate.bn(x).relu())


class CopyingItself(Block):
    def __deepcopy__(self, memo):
        memo[id(self)] = duplicate = object.__new__(type(self))
        duplicate.__dict__ = copy.deepcopy(self.__dict__, memo)
        return duplicate

    def __getstate__(self):
        return self.__dict__

    def __setstate__(self, state):
        self.__dict__ = state


def test_a_class_that_copies_in_its_own_way_stays_converted():
    stock, ours = twins(CopyingItself)
    for duplicate in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same_step(copy.deepcopy(stock), duplicate, images())
        assert fused_calls(duplicate, images()) == [RELU] and ours.bn.num_batches_tracked == 0


class Sharing(Block):
    def __init__(self, other):
        self.__dict__ = other.__dict__

    def forward(self, x):
        return -self.bn(x)


def test_a_module_that_takes_over_anothers_attributes_runs_its_own_forward_or_raises():
    model, x = twins(Block)[1], images()
    sharing = Sharing(model)
    with pytest.raises(RuntimeError, match="share one __dict__"):
        sharing(x)
    del model
    gc.collect()  # The error's frames hold it.
    assert_close(sharing(x), -sharing.bn(x))


def test_a_model_is_freed_without_the_garbage_collector():
    model = dn.freeze(dn.guard_statistics(dn.convert(nn.Sequential(Block().double()))))
    model(images())
    gc.collect()
    gc.disable()
    try:
        tensors = [weakref.ref(each) for each in (*model.parameters(), *model.buffers())]
        del model
        assert not any(each() is not None for each in tensors)
    finally:
        gc.enable()


def test_a_method_outlives_its_module():
    stock = twins(Block)[0]
    forward, x = dn.convert(copy.deepcopy(stock)).forward, images()
    assert_close(forward(x), stock(x))
    assert fused_calls(forward, x) == [RELU]


@pytest.mark.parametrize("before", [lambda model: model, dn.convert, dn.guard_statistics])
def test_a_convert_that_raises_leaves_the_model_as_it_was(before, monkeypatch):
    model = before(nn.Sequential(Block(), nn.SyncBatchNorm(4), Block()).double())

    def state():
        return [(type(m), dir(m)) for m in model.modules()], dn.report(model)

    expected = state()
    monkeypatch.setattr(planning, "_is_worth_changing", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        dn.convert(model, fuse=False)
    assert state() == expected


def test_quantization_finds_its_classes():
    from torch.ao import quantization

    def prepared(convert):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        fused = quantization.fuse_modules_qat(convert(model), [["0", "1", "2"]])
        return quantization.prepare_qat(convert(fused))

    stock, ours = prepared(lambda model: model), prepared(dn.convert)
    assert type(ours[0]) is type(stock[0])
    assert_close(ours(x := images().float()), stock(x))


@pytest.mark.parametrize("make", [Block, lambda: nn.Sequential(Block())])
def test_blocks_of_one_class_share_a_compiled_graph(make):
    graphs, (stock, ours) = [], pair(nn.Sequential(*(make() for _ in range(10))))
    torch.compiler.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in ours:
        block.compile(backend=backend, fullgraph=True)
    assert_close(ours(x := images().requires_grad_() * 1), stock(x))
    assert len(graphs) == 1 and "dnnl_norm" in graphs[0].code


def test_a_compiled_model_follows_convert_and_revert():
    model, calls, x = nn.Sequential(Block().double()), [], images()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda g, _: calls.append("dnnl_norm" in g.code) or g)
    for change in (lambda model: model, dn.convert, functools.partial(dn.convert, fuse=False)):
        change(model)
        compiled(x)
    assert calls == [False, True, True]
    assert compiled_calls(model, x)[1] == [PLAIN] and compiled_calls(dn.revert(model), x)[1] == []
