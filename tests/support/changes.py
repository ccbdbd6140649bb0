"""What a program may do to a model between two calls.

Each change is a context manager that takes the model and a source of choices, and yields what to
call. A hook or a patch ends with the context. Other changes stay.
"""

import contextlib
import traceback
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from torch_dnnl_norm._convert.replaying import ReplayingExecutor
from torch_dnnl_norm._convert.replaying import replays as replaying
from torch_dnnl_norm._convert.replaying.symbols import Unrecordable

ALL = []


@contextlib.contextmanager
def replays():
    """Lists the functions that ran as replays. A recording may give up, but must not crash."""
    functions, crashes, replay, record = [], [], ReplayingExecutor.replay, replaying.record

    def recording(*args):
        try:
            return record(*args)
        except Exception as error:
            crashes.extend([] if isinstance(error, Unrecordable) else [traceback.format_exc()])
            raise

    def noting(executor, run, kept, function, *rest):
        if (prepared := replay(executor, run, kept, function, *rest)) is not None:
            functions.append(function)
        return prepared

    with (
        mock.patch.object(ReplayingExecutor, "replay", noting),
        mock.patch.object(replaying, "record", recording),
    ):
        yield functions
    assert not crashes, crashes[0]


def change(function):
    ALL.append(manager := contextlib.contextmanager(function))
    return manager


def _layer(model, rng, kind=nn.Module):
    """One of that kind, or else a new one that the model does not use."""
    layers = [m for m in model.modules() if isinstance(m, kind) and not any(m.children())]
    return rng.choice(layers) if layers else nn.BatchNorm2d(4)


def _halved(function):
    return lambda *args, **kwargs: 0.5 * function(*args, **kwargs)


@contextlib.contextmanager
def nothing(model, rng):
    yield model


@change
def forward_hook(model, rng):
    module = rng.choice([m for m in model.modules() if m is not model])
    with module.register_forward_hook(lambda module, args, output: 0.5 * output):
        yield model


@change
def pre_hook(model, rng):
    with _layer(model, rng).register_forward_pre_hook(lambda module, args: args[0] + 1):
        yield model


@change
def global_hook(model, rng):
    def hook(module, args, output):
        return output + 1 if isinstance(module, nn.BatchNorm2d | nn.Conv2d) else None

    with nn.modules.module.register_module_forward_hook(hook):
        yield model


@change
def patched_function(model, rng):
    names = [(F, "relu"), (F, "conv2d"), (F, "batch_norm"), (F, "silu"), (torch, "batch_norm")]
    space, name = rng.choice([*names, (F, "group_norm"), (torch.Tensor, "__add__")])
    with mock.patch.object(space, name, _halved(getattr(space, name))):
        yield model


@change
def patched_class(model, rng):
    cls = type(rng.choice([m for m in model.modules() if m is not model]))
    with mock.patch.object(cls, "forward", _halved(cls.forward)):
        yield model


@change
def patched_layer(model, rng):
    layer = _layer(model, rng)
    with mock.patch.object(layer, "forward", _halved(layer.forward)):
        yield model


@change
def swapped_layer(model, rng):
    layer = _layer(model, rng)
    new = rng.choice([nn.Tanh(), nn.SiLU(), nn.Identity(), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)])
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child is layer and not isinstance(child, nn.ModuleList):
                setattr(parent, name, new.double())
    yield model


@change
def longer_container(model, rng):
    containers = [m for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]
    if containers:
        rng.choice(containers).append(rng.choice([nn.ReLU(), nn.Tanh()]))
    yield model


@change
def other_mode(model, rng):
    module = rng.choice([model, _layer(model, rng)])
    module.train(not module.training)
    yield model


@change
def other_option(model, rng):
    options = {"eps": 0.3, "momentum": 0.7, "negative_slope": 0.4, "p": 0.5, "max_val": 2.0}
    options |= {"approximate": "tanh", "padding_mode": "circular", "track_running_stats": False}
    found = [(m, name) for m in model.modules() for name in options if name in vars(m)]
    if found:
        module, name = rng.choice(found)
        setattr(module, name, options[name])
    yield model


@change
def other_parameter(model, rng):
    layer = _layer(model, rng, nn.Conv2d | nn.BatchNorm2d)
    if layer.weight is not None:
        layer.weight = nn.Parameter(2 * layer.weight.detach(), requires_grad=rng.random() < 0.5)
    yield model


class _HalvingNorms(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 0.5 * result if function is F.batch_norm else result


@change
def other_kind_of_tensor(model, rng):
    yield lambda x: [y.as_subclass(torch.Tensor) for y in model(x.as_subclass(_HalvingNorms))]


@change
def other_shape(model, rng):
    shapes = [lambda x: x[:1], lambda x: x.transpose(2, 3), lambda x: x[..., :2, :2]]
    shapes += [lambda x: x[..., :1, :1], lambda x: x[0], lambda x: x[:, :3]]
    reshape = rng.choice(shapes)
    yield lambda x: model(reshape(x))
