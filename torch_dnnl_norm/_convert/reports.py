"""Says what convert did with each norm layer, and what stands in the way of more."""

from typing import Any, NamedTuple

from torch import nn

from .._batch_norm.modules import FusedBatchNorm
from .._core.tables import format_table
from .analysis import LOST, DryRun, Outcome
from .classes import check_model, conversion_of, stock_class
from .observing import observe
from .planning import OUR_LAYERS
from .running.callees import CONVOLUTIONS, describe
from .running.norms import is_norm
from .running.purity import only_runs_forward
from .running.values import InheritedMethod, TensorMethod
from .running.waiting import IS_READ_AGAIN, OTHER_CODE, UNFIT_RESIDUAL

_OTHER_NORMS = (
    *(nn.GroupNorm, nn.LayerNorm, nn.RMSNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)
_NO_ACTIVATION = "no activation follows it"
_UNKNOWN = "unknown without running the model: pass report some inputs"
_CAUSES = {
    IS_READ_AGAIN: "its output, or what it is added to, is used again: apply the activation alone",
    UNFIT_RESIDUAL: "what is added to it has another shape or dtype: make them match",
    OTHER_CODE: "other code runs before its output is used: move that after the activation",
    LOST: _UNKNOWN,
}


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
        unknown = sum(layer.reason == _UNKNOWN for layer in self)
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
    analysis = _analyse(model)
    outcomes, ran = analysis.outcomes, bool(inputs or keyword_inputs)
    if ran:
        ours = (m for m in model.modules() if isinstance(m, FusedBatchNorm))
        lone = [m for m in ours if m not in outcomes and conversion_of(m) is None]
        outcomes = observe(model, inputs, keyword_inputs, lone)
    parents = _parents(model)
    rows = []
    for name, module in model.named_modules():
        if isinstance(module, _OTHER_NORMS):
            kind = type(module).__name__
            rows.append(
                Layer(name, False, None, False, f"{kind} has no kernel here: it runs as stock")
            )
        elif is_norm(module):
            context = _Context(parents.get(module), analysis, ran)
            rows.append(Layer(name, *_describe(module, outcomes.get(module, []), context)))
    return Report(rows)


def _analyse(model: nn.Module) -> DryRun:
    run = DryRun(planning=False)
    for module in model.modules():
        conversion = conversion_of(module)
        for name in conversion.entries if conversion else ():
            is_called = (module, name) in run.entered or module in run.outcomes
            if not is_called and name not in vars(module):
                run.follow(module, getattr(type(module), name))
    return run


def _parents(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """The module whose code is expected to call each one."""
    parents: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        is_list = type(module) in (nn.ModuleList, nn.ModuleDict)
        for child in module.children():
            parents.setdefault(child, parents.get(module, module) if is_list else module)
    return parents


class _Context(NamedTuple):
    parent: nn.Module | None
    analysis: DryRun
    ran: bool


def _describe(
    norm: nn.Module, outcomes: list[Outcome], context: _Context
) -> tuple[bool, str | None, bool, str | None]:
    is_lrn = isinstance(norm, nn.LocalResponseNorm)
    if not outcomes:
        if isinstance(norm, FusedBatchNorm) and norm.activation is not None and not context.ran:
            return True, norm.activation, norm._needs_residual, None
        if is_lrn and isinstance(norm, OUR_LAYERS):
            return True, None, False, None
        converted, reason = _why_unseen(norm, context)
        return converted, None, False, reason
    disagree = len({outcome[:2] for outcome in outcomes}) > 1
    if any(o.cause is LOST or (o.conditional and disagree) for o in outcomes):
        return True, None, False, _UNKNOWN
    activation, residual, cause, _ = next((o for o in outcomes if o.activation), outcomes[0])
    if activation is not None or is_lrn:
        return True, activation, residual, None
    runs_alone = cause is None and (conversion_of(norm) or isinstance(norm, OUR_LAYERS))
    obstacle = _parents_obstacle(norm, context) if runs_alone else None
    return True, None, residual, obstacle or _explain(cause)


def _why_unseen(norm: nn.Module, context: _Context) -> tuple[bool, str]:
    """Whether a norm that was not seen on our kernels is converted, and the reason."""
    parent, analysis, ran = context
    is_ours = isinstance(norm, OUR_LAYERS)
    if not is_ours and (refusal := analysis.refusals.get(norm)):
        return False, refusal
    if "forward" in vars(norm):
        return False, "its forward has been replaced: remove the replacement"
    if obstacle := _parents_obstacle(norm, context):
        return is_ours, obstacle
    if parent is None or conversion_of(parent) is None:
        return is_ours, _NO_ACTIVATION if is_ours else "it has not been converted: call convert"
    if (norm, "forward") in analysis.entered and norm not in analysis.outcomes:
        return False, f"{type(norm).__name__}.forward does not call stock's norm: subclass ours"
    if ran:
        return is_ours, "it did not run with these inputs, or stock had to run it: check their type"
    return True, _UNKNOWN


def _parents_obstacle(norm: nn.Module, context: _Context) -> str | None:
    """Why the code that calls `norm` cannot fuse it."""
    parent = context.parent
    if parent is None:
        return None
    name, conversion = type(parent).__name__, conversion_of(parent)
    if conversion is not None and not only_runs_forward(norm):
        return "it has a hook, so it is called as written: remove the hook"
    if "forward" in vars(parent):
        return f"the {name} around it has a replaced forward: remove the replacement"
    if refusal := context.analysis.refusals.get(parent):
        return refusal
    if conversion is not None or conversion_of(norm) is None:
        return None
    plan = DryRun(planning=True)
    if describe(forward := stock_class(parent).forward).may_derive:
        plan.follow(parent, forward)
    return (
        plan.refusals.get(parent) or f"the {name} around it is not fused: convert it with fuse=True"
    )


def _explain(cause: Any) -> str:
    if isinstance(cause, str) and cause in _CAUSES:
        return _CAUSES[cause]
    if cause is None or is_norm(cause) or type(cause) in CONVOLUTIONS:
        return _NO_ACTIVATION
    if isinstance(cause, nn.Module) and not only_runs_forward(cause):
        return f"the {type(cause).__name__} after it has a hook: remove the hook"
    if type(cause) in (TensorMethod, InheritedMethod):
        cause = cause[1]
    name = cause if isinstance(cause, str) else getattr(cause, "__name__", type(cause).__name__)
    return f"{_NO_ACTIVATION} that can fuse: {name} comes first"
