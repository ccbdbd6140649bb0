"""Says what convert did with each norm layer, and what stands in the way of more."""

from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from .._batch_norm.modules import FusedBatchNorm
from .._core.checks import check_model
from .._core.tables import format_table
from .._overlay import has_foreign
from .analysis import LOST, DryRun, Outcome
from .conversions import Conversion
from .observing import observe
from .planning import OUR_FUSED_LAYERS, OUR_LAYERS
from .reasons import UNKNOWN, Evidence
from .running.norms import is_norm

_OTHER_NORMS = (nn.LayerNorm, nn.RMSNorm)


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
        return (
            f"{format_table(Layer._fields, rows)}\n"
            f"{converted} of {len(self)} norm layers converted, "
            f"{fused} fused with an activation, {added} with a residual"
        ) + (f", {unknown} unknown" if unknown else "")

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
        lone = [m for m in ours if m not in analysis.outcomes and Conversion.of(m) is None]
        observation = observe(model, inputs, keyword_inputs, lone)
    evidence, outcomes = Evidence(model, analysis, observation), (observation or analysis).outcomes
    rows = []
    for name, module in model.named_modules():
        if isinstance(module, _OTHER_NORMS):
            reason = f"{type(module).__name__} has no kernel here: it runs as stock"
            rows.append(Layer(name, False, None, False, reason))
        elif is_norm(module):
            rows.append(Layer(name, *_describe(module, outcomes.get(module, []), evidence)))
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


def _describe(
    norm: nn.Module, outcomes: list[Outcome], evidence: Evidence
) -> tuple[bool, str | None, bool, str | None]:
    is_lrn = isinstance(norm, nn.LocalResponseNorm)
    if not outcomes:
        ran = evidence.observation is not None
        if isinstance(norm, OUR_FUSED_LAYERS) and norm.activation is not None and not ran:
            adds = isinstance(norm, FusedBatchNorm) and norm._needs_residual
            return True, norm.activation, adds, None
        if is_lrn and isinstance(norm, OUR_LAYERS):
            return True, None, False, None
        converted, reason = evidence.why_unseen(norm)
        return converted, None, False, reason
    disagree = len({outcome[:2] for outcome in outcomes}) > 1
    if any(o.cause is LOST or (o.conditional and disagree) for o in outcomes):
        return True, None, False, UNKNOWN
    activation, residual, cause, _ = next((o for o in outcomes if o.activation), outcomes[0])
    if activation is not None or is_lrn:
        return True, activation, residual, None
    return True, None, residual, evidence.why_alone(norm, cause)
