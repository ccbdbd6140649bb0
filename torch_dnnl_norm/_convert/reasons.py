"""Words for why a norm is not converted, or runs without an activation."""

from types import FunctionType, MethodType
from typing import Any

from torch import nn

from .._core import torch_private
from .._kinds import OUR_LAYERS
from .._overlay import has_foreign
from .analysis import LOST, STORING_METHODS, DryRun, direct_layers
from .conversions import Conversion
from .observing import Observation
from .running.callees import CONVOLUTIONS, describe, patch_within
from .running.derivation import has_entries
from .running.norms import is_norm
from .running.purity import has_stock_call, only_runs_forward
from .running.starting import watcher
from .running.values import ClassMethod, OtherMethod, TensorMethod
from .running.waiting import IS_READ_AGAIN, OTHER_CODE, OTHER_USE, UNFIT_RESIDUAL

UNKNOWN = "unknown without running the model: pass report some inputs"
_NO_ACTIVATION = "no activation follows it"
_OPERATIONS = {
    **{"Add": "an addition", "Sub": "a subtraction", "Mult": "a multiplication"},
    **{"Div": "a division", "MatMult": "a matrix product", "Pow": "a power"},
    **{"FloorDiv": "a division", "Mod": "a remainder"},
}
_CAUSES = {
    IS_READ_AGAIN: "its output, or what it is added to, is used again: apply the activation alone",
    UNFIT_RESIDUAL: "what is added to it has another shape or dtype: make them match",
    OTHER_CODE: "other code runs before its output is used: move that after the activation",
    OTHER_USE: "its output is stored, indexed or compared before any activation",
    LOST: UNKNOWN,
}


class Evidence:
    """What a dry run of `model` found, and a real run if there was one."""

    def __init__(self, model: nn.Module, analysis: DryRun, observation: Observation | None) -> None:
        self.analysis, self.observation = analysis, observation
        self.parents: dict[nn.Module, nn.Module] = {}  # The module that is expected to call each.
        for module in model.modules():
            for layer in direct_layers(module):
                self.parents.setdefault(layer, module)

    def why_unseen(self, norm: nn.Module) -> tuple[bool, str]:
        """Whether a norm that was not seen on our kernels is converted, and the reason."""
        parent, is_ours = self.parents.get(norm), isinstance(norm, OUR_LAYERS)
        if self._is_compiled_by_us(norm):
            return True, "the dnnl_norm backend fuses it as it compiles, so it needs no convert"
        if not is_ours and (refusal := self.analysis.refusals.get(norm)):
            return False, refusal
        if has_foreign(norm, "forward"):
            return False, "its forward has been replaced: remove the replacement"
        if obstacle := self._obstacle_around(norm):
            return is_ours, obstacle
        if not has_entries(norm) and (parent is None or Conversion.of(parent) is None):
            return is_ours, _NO_ACTIVATION if is_ours else "it has not been converted: call convert"
        if patch := patch_within(type(norm).forward):
            return is_ours, f"torch's {patch} has been replaced, so stock runs it: undo the patch"
        if self.observation is not None and norm in self.observation.declined:
            return is_ours, self.observation.declined[norm]
        if norm in self.analysis.entered and norm not in self.analysis.outcomes:
            return False, f"{type(norm).__name__}.forward does not call stock's norm: subclass ours"
        if self.observation is None:
            return True, UNKNOWN
        if name := watcher():
            return is_ours, f"{name} is active, and sees stock's calls"
        return is_ours, "it did not run with these inputs, or only in code that runs as written"

    def why_alone(self, norm: nn.Module, cause: object) -> str:
        """The reason for a norm that ran on our kernels without an activation."""
        may_be_alone = cause is None and (has_entries(norm) or isinstance(norm, OUR_LAYERS))
        return (self._obstacle_around(norm) if may_be_alone else None) or _explain(cause)

    def _around(self, module: nn.Module | None) -> list[nn.Module]:
        chain: list[nn.Module] = []
        while module is not None and module not in chain:
            chain.append(module)
            module = self.parents.get(module)
        return chain

    def _is_compiled_by_us(self, norm: nn.Module) -> bool:
        return "dnnl_norm" in map(torch_private.compile_backend_of, self._around(norm))

    def _obstacle_around(self, norm: nn.Module) -> str | None:
        """Why the code that calls `norm` cannot fuse it."""
        if (parent := self.parents.get(norm)) is None:
            return None
        name, conversion = type(parent).__name__, Conversion.of(parent)
        if conversion is not None and not only_runs_forward(norm):
            return f"it {_intercepted(norm)}"
        for module in self._around(parent):
            if torch_private.has_old_style_hooks(module):
                return (
                    f"the {type(module).__name__} around it has a hook from "
                    "register_backward_hook: use register_full_backward_hook"
                )
        if has_foreign(parent, "forward"):
            return f"the {name} around it has a replaced forward: remove the replacement"
        if refusal := self.analysis.refusals.get(parent):
            return refusal
        if conversion is not None and type(parent).__getattr__ is not nn.Module.__getattr__:
            return f"the {name} around it has a __getattr__ of its own, which cannot be followed"
        if has_entries(parent) or not has_entries(norm):
            return None
        plan = DryRun(planning=True)
        if describe(forward := type(parent).forward).may_derive:
            plan.follow(parent, forward)
        advice = f"the {name} around it is not fused: convert it with fuse=True"
        return plan.refusals.get(parent) or (advice if conversion is None else None)


def _intercepted(module: nn.Module) -> str:
    if has_stock_call(type(module)) and torch_private.is_hooked(module):
        return "has a hook, so it is called as written: remove the hook"
    return "has a __call__ of its own, so it is called as written"


def _explain(cause: Any) -> str:
    if isinstance(cause, str) and cause in _CAUSES:
        return _CAUSES[cause]
    if isinstance(cause, nn.Module) and not (is_norm(cause) or only_runs_forward(cause)):
        return f"the {type(cause).__name__} after it {_intercepted(cause)}"
    if cause is None or is_norm(cause) or type(cause) in CONVOLUTIONS:
        return _NO_ACTIVATION
    if type(cause) is OtherMethod and cause.name in STORING_METHODS:
        return "its output is put in a list before any activation"
    if type(cause) is TensorMethod or type(cause) is OtherMethod:
        cause = cause.name
    elif type(cause) is ClassMethod:
        cause = cause.function
    if isinstance(cause, nn.Module):
        cause = type(cause).forward if patch_within(type(cause).forward) else type(cause)
    elif not (isinstance(cause, str) or callable(cause)):
        return _CAUSES[OTHER_CODE]
    if isinstance(cause, str | FunctionType | MethodType) and (patch := patch_within(cause)):
        return f"torch's {patch} has been replaced, so it is called as written: undo the patch"
    name = cause if isinstance(cause, str) else getattr(cause, "__name__", type(cause).__name__)
    return f"{_OPERATIONS.get(name, name)} comes first, and cannot be fused"
