"""One residual block, with its norm in each place and class that a setting must hold in."""

import copy
import io

import pytest
import torch
from torch import nn

import torch_dnnl_norm as dn

from support.model_checks import randomize


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 1), norm

    def forward(self, x):
        return torch.relu(self.bn(self.conv(x)) + x)


def timms():
    return pytest.importorskip("timm.layers").BatchNormAct2d(4, apply_act=False)


def hooked(model):
    model.bn.register_forward_pre_hook(_do_nothing)
    return dn.convert(model)


def _do_nothing(*_):
    return None


def stock():
    return nn.BatchNorm2d(4)


# What makes the norm, and what is then done to the block.
PLACEMENTS = {
    "stock": (stock, lambda model: model),
    "converted": (stock, dn.convert),
    "unfused": (stock, lambda model: dn.convert(model, fuse=False)),
    "hooked": (stock, hooked),
    "reverted": (stock, lambda model: dn.revert(dn.convert(model))),
    "synchronized": (stock, dn.SyncBatchNorm.convert_sync_batchnorm),
    "ours": (lambda: dn.BatchNorm2d(4), lambda model: model),
    "ours converted": (lambda: dn.BatchNorm2d(4), dn.convert),
    "stock sync converted": (lambda: nn.SyncBatchNorm(4), dn.convert),
    "timm": (timms, lambda model: model),
    "timm converted": (timms, dn.convert),
}
FUSED = ["converted", "ours converted", "stock sync converted", "timm converted"]


def placed(name, setting, setting_first=False):
    """A block with a stock norm, and its twin in that placement, with `setting` applied."""
    make_norm, place = PLACEMENTS[name]
    reference, model = randomize(Block(stock()).double()), Block(make_norm()).double()
    model.load_state_dict(reference.state_dict())
    return reference, place(setting(model)) if setting_first else setting(place(model))


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def copies(model):
    return [model, copy.deepcopy(model), pickled(model)]
