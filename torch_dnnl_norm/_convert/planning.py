"""Chooses the methods that run in their derived form: as few as can reach every norm."""

from collections.abc import Iterator
from types import FunctionType
from typing import TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from .._core.checks import check_flag, check_model
from .._kinds import OUR_LAYERS
from .._overlay import has_foreign
from .._sync import SyncBatchNorm
from .._sync.stand_ins import stand_in, stock_class
from .analysis import DryRun, direct_layers
from .conversions import Conversion, can_be_converted, cover_parts, set_conversion
from .deriving.source import nested_code
from .running.callees import describe
from .running.norms import is_norm

_Model = TypeVar("_Model", bound=nn.Module)


def convert(
    model: _Model, *, fuse: bool = True, portable: bool = False, recompute: bool = False
) -> _Model:
    """Runs `model`'s norms on our kernels, fused with what follows them.

    Those are BatchNorm, GroupNorm, InstanceNorm and LRN. Changes the model in place and returns
    it. Its modules, parameters and buffers stay the same objects under the same names.
    :func:`report` says what was fused.

    Args:
        fuse: If False, only the norm layers change, and each runs alone.
        portable: If True, pickles of the model hold stock classes, and load without this package.
        recompute: If True, every call that records gradients runs as inside :func:`recompute`.
            That covers the model, each of its modules, and public methods such as ``encode``.
    """
    check_flag("fuse", fuse)
    check_flag("portable", portable)
    check_flag("recompute", recompute)
    check_model(model)
    before = {module: (Conversion.of(module), type(module)) for module in model.modules()}
    try:
        revert(model)
        for module, entries in _plan(model, fuse, recompute):
            set_conversion(module, Conversion(entries, recompute, portable))
        if recompute:
            for module in model.modules():
                cover_parts(module, portable)
    except BaseException:
        for module, (conversion, cls) in before.items():
            set_conversion(module, conversion)
            if type(module) is not cls:
                module.__class__ = cls
        raise
    return model


def revert(model: _Model) -> _Model:
    """Undoes :func:`convert` in place, and returns the model. Layers built from ours stay."""
    check_model(model)
    for module in model.modules():
        set_conversion(module, None)
    return model


def _plan(
    model: nn.Module, fuse: bool, recompute: bool
) -> Iterator[tuple[nn.Module, tuple[str, ...]]]:
    """Each module and its entries. Later ones are chosen with the earlier ones converted."""
    layers = [module for module in model.modules() if is_norm(module)]
    for layer in layers:
        if stand_in(stock := stock_class(layer), SyncBatchNorm) is not stock:
            yield layer, ("forward",)
    called: set[nn.Module] = set()
    parents = list(_parents_of_norms(model, set(), set())) if fuse or recompute else []
    # A parent without derived code is converted too, to open the pool's scope for its whole call.
    for parent in parents:
        if can_be_converted(stock := stock_class(parent)):
            entries = _choose_entries(parent, called) if fuse else ()
            if entries or recompute or describe(stock.forward).may_derive:
                yield parent, entries
    for layer in layers:
        if layer not in called and _is_worth_changing(layer):
            yield layer, ("forward",)
    if recompute and Conversion.of(model) is None and can_be_converted(stock_class(model)):
        yield model, ()


def _parents_of_norms(
    module: nn.Module, seen: set[nn.Module], with_norms: set[nn.Module]
) -> Iterator[nn.Module]:
    """The modules with a norm inside, children first. Adds them and the norms to `with_norms`."""
    seen.add(module)
    for child in module.children():
        if child not in seen:
            yield from _parents_of_norms(child, seen, with_norms)
    if is_norm(module):
        with_norms.add(module)
    elif not with_norms.isdisjoint(module.children()):
        with_norms.add(module)
        yield module


def _choose_entries(module: nn.Module, called: set[nn.Module]) -> tuple[str, ...]:
    """The methods that call a norm or are handed one. Adds the norms that they call to `called`."""
    entries = []
    for name, method in _methods_that_use_children(module):
        run = DryRun(planning=True)
        run.follow(module, method)
        # A real run can often follow what the analysis cannot, so any forward with a norm counts.
        has_norms = name == "forward" and any(map(is_norm, direct_layers(module)))
        shares_a_run = method is nn.Sequential.forward  # Its blocks then start none of their own.
        if module in run.entered and (module in run.holders or has_norms or shares_a_run):
            entries.append(name)
            if not has_foreign(module, name):
                called.update(run.outcomes.keys() - run.doubted)
    return tuple(entries)


def _methods_that_use_children(module: nn.Module) -> Iterator[tuple[str, FunctionType]]:
    children = {name for name, _ in module.named_children()}
    members: dict[str, object] = {}
    for cls in reversed(type(module).__mro__):
        if cls is not nn.Module:
            members |= vars(cls)
    for name, method in sorted(members.items(), key=lambda item: (item[0] != "forward", item[0])):
        if type(method) is not FunctionType or name.startswith("__"):
            continue
        if name == "forward":
            yield name, method
        elif not hasattr(nn.Sequential, name) and method.__code__.co_argcount > 1:
            codes = method.__code__, *nested_code(method.__code__)
            if any(children.intersection(code.co_names) for code in codes):
                yield name, method


def _is_worth_changing(layer: nn.Module) -> bool:
    """Whether a norm that no derived code is known to call should get an entry of its own."""
    forward = type(layer).forward
    if isinstance(layer, (*OUR_LAYERS, LazyModuleMixin)) or type(forward) is not FunctionType:
        return False
    run = DryRun(planning=True)
    run.follow(layer, forward)
    return layer in run.outcomes and can_be_converted(stock_class(layer))
