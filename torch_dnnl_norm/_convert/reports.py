"""Says what convert did with each norm layer, and what stands in the way of more."""

from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from .._batch_norm.modules import FusedBatchNorm
from .._core.checks import check_model
from .._core.tables import format_table
from .._kinds import OUR_FUSED_LAYERS, OUR_LAYERS, kind_of
from .._overlay import has_foreign
from .analysis import LOST, DryRun, Outcome
from .conversions import Conversion
from .observing import observe
from .reasons import UNKNOWN, Evidence
from .running.derivation import has_entries
from .running.norms import is_norm

_OTHER_NORMS = (nn.LayerNorm, nn.RMSNorm)
USE_RECOMPUTE = "To train it in less memory, use dn.recompute(), which serves any model."


class Layer(NamedTuple):
    """One norm layer. `reason` says why it is not converted, or why it has no activation."""

    name: str
    converted: bool
    activation: str | None
    residual: bool
    reason: str | None


class Report(tuple[Layer, ...]):
    """A model's norm layers. Prints as a table."""

    def __str__(self) -> str:
        rows = [[_cell(value) for value in layer] for layer in self]
        converted = sum(layer.converted for layer in self)
        fused = sum(layer.activation is not None for layer in self)
        added = sum(layer.residual for layer in self)
        unknown = sum(layer.reason == UNKNOWN for layer in self)
        summary = (
            f"{format_table(Layer._fields, rows)}\n"
            f"{converted} of {len(self)} norm layers converted, "
            f"{fused} fused with an activation, {added} with a residual"
        ) + (f", {unknown} unknown" if unknown else "")
        return summary if converted else f"{summary}\n{USE_RECOMPUTE}"

    __repr__ = __str__


def _cell(value: str | bool | None) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else value or "-"


def report(model: nn.Module, *inputs: Any, **keyword_inputs: Any) -> Report:
    """One row for each norm layer of `model`, as it would run now, with its present hooks.

    With inputs, it runs the model once without gradients, and says what really ran. That changes
    no buffer, gradient, mode or random state.
    """
    check_model(model)
    analysis, observation = _analyse(model), None
    if inputs or keyword_inputs:
        ours = (m for m in model.modules() if isinstance(m, OUR_FUSED_LAYERS))
        lone = [m for m in ours if m not in analysis.outcomes and not has_entries(m)]
        observation = observe(model, inputs, keyword_inputs, lone)
    evidence, outcomes = Evidence(model, analysis, observation), (observation or analysis).outcomes
    rows = []
    for name, module in model.named_modules():
        if is_norm(module):
            rows.append(_describe(name, module, outcomes.get(module, []), evidence))
        elif isinstance(module, _OTHER_NORMS):
            reason = f"{type(module).__name__} runs as stock, and recompute rebuilds its output"
            rows.append(Layer(name, False, None, False, reason))
    return Report(rows)


def _analyse(model: nn.Module) -> DryRun:
    run = DryRun(planning=False)
    for module in model.modules():
        conversion = Conversion.of(module)
        for name in conversion.entries if conversion else ():
            method = getattr(type(module), name, None)
            is_called = method in run.entered.get(module, ()) or module in run.outcomes
            if type(method) is FunctionType and not (is_called or has_foreign(module, name)):
                run.follow(module, method)
    return run


def _describe(name: str, norm: nn.Module, outcomes: list[Outcome], evidence: Evidence) -> Layer:
    kind = kind_of(norm)
    never_fuses = kind is not None and not kind.takes_epilogue
    if not outcomes:
        ran = evidence.observation is not None
        own = getattr(norm, "activation", None) if isinstance(norm, OUR_FUSED_LAYERS) else None
        if own is not None and not ran:
            adds = isinstance(norm, FusedBatchNorm) and norm._needs_residual
            return Layer(name, True, own, adds, None)
        if never_fuses and isinstance(norm, OUR_LAYERS):
            return Layer(name, True, None, False, None)
        converted, reason = evidence.why_unseen(norm)
        return Layer(name, converted, None, False, reason)
    disagree = len({(each.activation, each.residual) for each in outcomes}) > 1
    if any(o.cause is LOST or (o.conditional and disagree) for o in outcomes):
        return Layer(name, True, None, False, UNKNOWN)
    activation, residual, cause, _ = next((o for o in outcomes if o.activation), outcomes[0])
    if activation is not None or never_fuses:
        return Layer(name, True, activation, residual, None)
    return Layer(name, True, None, residual, evidence.why_alone(norm, cause))
