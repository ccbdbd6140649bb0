"""Chooses the modules whose classes change: as few as can reach every norm."""

from collections.abc import Iterator
from types import FunctionType
from typing import TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from .._batch_norm.modules import FusedBatchNorm
from .._lrn.modules import LocalResponseNorm
from .analysis import DryRun
from .classes import (
    Conversion,
    can_be_converted,
    check_model,
    converted_class,
    set_class,
    stock_class,
)
from .deriving.source import nested_code
from .running.norms import is_norm
from .sync_layers import synchronized_base

_Model = TypeVar("_Model", bound=nn.Module)
OUR_LAYERS = (FusedBatchNorm, LocalResponseNorm)


def convert(model: _Model, *, fuse: bool = True, portable: bool = False) -> _Model:
    """Runs `model`'s BatchNorm and LRN layers on our kernels, fused with what follows them.

    Changes the model in place and returns it. Its modules, parameters and buffers stay the same
    objects under the same names. :func:`report` says what was fused.

    Args:
        fuse: If False, only the norm layers change, and each runs alone.
        portable: If True, pickles of the model hold stock classes, and load without this package.
    """
    for name, option in ("fuse", fuse), ("portable", portable):
        if not isinstance(option, bool):
            raise TypeError(f"expected {name} to be True or False, but got {option!r}")
    revert(model)

    def change(module: nn.Module, entries: tuple[str, ...]) -> None:
        if entries and can_be_converted(stock := stock_class(module)):
            set_class(module, converted_class(Conversion(stock, entries, portable)))

    layers = [module for module in model.modules() if is_norm(module)]
    for layer in layers:
        if synchronized_base(stock_class(layer)) is not None:
            change(layer, ("forward",))
    called: set[nn.Module] = set()
    for parent in _parents_of_norms(model, set(), set()) if fuse else ():
        if can_be_converted(stock_class(parent)):
            change(parent, _choose_entries(parent, called))
    for layer in layers:
        if layer not in called and _is_worth_changing(layer):
            change(layer, ("forward",))
    return model


def revert(model: _Model) -> _Model:
    """Undoes :func:`convert` in place, and returns the model. Layers built from ours stay."""
    check_model(model)
    for module in model.modules():
        set_class(module, stock_class(module))
    return model


def _parents_of_norms(
    module: nn.Module, seen: set[nn.Module], with_norms: set[nn.Module]
) -> Iterator[nn.Module]:
    """Children first. Adds those modules, and the norms themselves, to `with_norms`."""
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
        # What the analysis cannot follow, a real run often can.
        has_norms = name == "forward" and any(map(is_norm, _direct_layers(module)))
        if (module, method.__name__) in run.entered and (module in run.holders or has_norms):
            entries.append(name)
            called.update(run.outcomes)
    return tuple(entries)


def _direct_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        yield from _direct_layers(child) if is_list else (child,)


def _methods_that_use_children(module: nn.Module) -> Iterator[tuple[str, FunctionType]]:
    children = {name for name, _ in module.named_children()}
    members: dict[str, object] = {}
    for cls in reversed(stock_class(module).__mro__):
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
    """For a norm that no derived code is known to call."""
    forward = stock_class(layer).forward
    if isinstance(layer, (*OUR_LAYERS, LazyModuleMixin)) or type(forward) is not FunctionType:
        return False
    run = DryRun(planning=True)
    run.follow(layer, forward)
    return layer in run.outcomes
