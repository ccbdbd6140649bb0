"""Says what convert did with each norm layer, and why."""

from typing import NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._batch_norm import modules as _modules
from .._lrn.modules import LocalResponseNorm
from .adapter import Adapter
from .classes import adapter_in_use, check_model, stock_class
from .registry import adapter_for, listed_adapter
from .site import Site


class Layer(NamedTuple):
    """One norm layer. `reason` says why it is not converted, or why nothing is fused into it."""

    name: str
    converted: bool
    activation: str | None
    residual: bool
    reason: str | None


class Report(tuple[Layer, ...]):
    """A model's norm layers. Prints as a table."""

    def __str__(self) -> str:
        rows = [Layer._fields, *([_cell(value) for value in layer] for layer in self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        converted = sum(layer.converted for layer in self)
        fused = sum(layer.activation is not None for layer in self)
        added = sum(layer.residual for layer in self)
        total = (
            f"{converted} of {len(self)} norm layers converted, "
            f"{fused} fused with an activation, {added} with a residual"
        )
        return "\n".join([*lines, total])

    __repr__ = __str__


def _cell(value: str | bool | None) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else value or "-"


def report(model: nn.Module) -> Report:
    """One row for each norm layer of `model`, as it would run now, with its present hooks."""
    check_model(model)
    sites: dict[int, list[Site]] = {}
    parents: dict[int, nn.Module] = {}
    for module in model.modules():
        for child in module.children():
            parents.setdefault(id(child), module)
        if (adapter := _active_adapter(module)) is not None and "forward" not in vars(module):
            for site in adapter.sites_of(module):
                sites.setdefault(id(site.norm), []).append(site)
    return Report(
        _describe(name, module, sites.get(id(module), []), parents.get(id(module)))
        for name, module in model.named_modules()
        if _is_norm(module)
    )


def _active_adapter(module: nn.Module) -> Adapter | None:
    # The stock class may have been patched since the module was converted.
    return adapter_in_use(module) and adapter_for(type(module))


def _is_norm(module: nn.Module) -> bool:
    # Each library has a frozen BatchNorm of its own, and they share only the name.
    return isinstance(module, _BatchNorm | nn.LocalResponseNorm) or any(
        "FrozenBatchNorm" in cls.__name__ for cls in type(module).__mro__
    )


def _describe(name: str, norm: nn.Module, sites: list[Site], parent: nn.Module | None) -> Layer:
    is_ours = isinstance(norm, _modules.FusedBatchNorm | LocalResponseNorm)
    if not is_ours and _active_adapter(norm) is None:
        return Layer(name, False, None, False, _why_not_converted(norm))
    if isinstance(norm, nn.LocalResponseNorm):
        return Layer(name, True, None, False, None)
    if isinstance(norm, _modules.FusedBatchNorm) and norm.activation is not None:
        return Layer(name, True, norm.activation, norm._needs_residual, None)
    for site in sites:
        if site.obstacle() is None:
            return Layer(name, True, site.activation(), site.adds, None)
    if sites:
        reason = sites[0].obstacle()
    elif parent is None:
        reason = "no activation follows it"
    elif _active_adapter(parent) is None:
        reason = _why_not_converted(parent)
    elif "forward" in vars(parent):
        reason = f"the {type(parent).__name__} around it has a replaced forward"
    else:
        reason = "no activation follows it"
    return Layer(name, True, None, False, reason)


def _why_not_converted(module: nn.Module) -> str:
    cls = type(module)
    if (adapter := listed_adapter(cls)) is not None:
        if (mismatch := adapter.mismatch(stock_class(cls))) is not None:
            return mismatch
        if not adapter.applies_to(module):
            return "no activation follows it"
        return f"{cls.__name__} has not been through convert"
    for base in cls.__mro__:
        if listed_adapter(base) is not None:
            return f"{cls.__name__} is an unknown subclass of {base.__name__}"
    return f"there is no adapter for {cls.__name__}"
