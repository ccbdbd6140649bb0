"""Starts a Run. In eager mode that is one with short cuts for torch.nn's own layers.

On a small input the helpers would otherwise cost more than fusing saves. Each short cut does just
what `Run` would, which is all that Dynamo and the analysis see.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._core import torch_private
from ..._core.activations import SPELLINGS, Recognized
from ..._core.routing import is_transformed
from ..._core.torch_private import CHILDREN, has_plain_members, is_hooked
from . import norms
from .callees import CONVOLUTIONS, KNOWN
from .purity import has_stock_call
from .run import Prepared, Run, recognize
from .values import Value


def start_run() -> Run | None:
    """None if a tracer, a transform or a mode expects to see the program's own calls."""
    if is_transformed() or not has_stock_call(nn.Module):
        return None
    if is_dynamo_compiling():
        return Run()
    if torch.overrides.has_torch_function_unary(None):
        harmless = torch_private.DefaultDeviceMode
        if any(type(mode) is not harmless for mode in torch_private.function_modes()):
            return None
    return QuickRun()


class QuickRun(Run):
    def method(self, x: Any, name: str) -> Any:
        if x is F:
            return getattr(x, name)
        if has_plain_members(type(x), name) and name not in (own := x.__dict__):  # noqa: SIM102
            if (child := own.get(CHILDREN, _NONE).get(name)) is not None:
                return child
        return super().method(x, name)

    def prepare(self, callee: Any, /, *args: Any, **kwargs: Any) -> Prepared:
        cls = type(callee)
        if len(args) == 1 and not kwargs:
            if (short_cut := _SHORT_CUTS.get(cls)) is not None:
                forward, name, function, take = short_cut
                is_stock = cls.forward is forward and _FUNCTIONS[name] is function
                if is_stock and "forward" not in callee.__dict__ and not is_hooked(callee):  # noqa: SIM102
                    if (prepared := take(self, callee, args[0], function)) is not None:
                        return prepared
            elif cls is FunctionType and args[0] is self.waiting is not None:  # noqa: SIM102
                if (value := self._activate(_recognized(callee))) is not None:
                    return value
        return super().prepare(callee, *args, **kwargs)

    def _convolve(self, layer: nn.Module, x: Any, function: Any) -> Prepared | None:
        if self.waiting is not None:
            return None
        if type(x) is Value:
            x.exposed, x = True, x.tensor
        if type(x) is not Tensor:
            return None
        return self._new(layer.forward(x), x)

    def _normalize(self, layer: Any, x: Any, function: Any) -> Value | None:
        if self.waiting is not None or type(x) is not Value:
            return self._start(norms.of_stock_layer, layer, x)
        owns, x.exposed = not (x.shared or x.exposed), True
        if (norm := norms.of_stock_layer(layer, x.tensor, owns)) is not None:
            self.waiting, self.norm = Value(), norm
        return self.waiting

    def _pass_through(self, layer: nn.Module, x: Any, function: Any) -> Value | None:
        return x if type(x) is Value else None

    def _activate_as(self, layer: nn.Module, x: Any, function: Any) -> Value | None:
        if x is not self.waiting or x is None:
            return None
        options = [getattr(layer, name) for name in _PARAMETERS[function]]
        if not _CONSTANTS.issuperset(map(type, options)):
            return None
        return self._activate(_recognized(function, *options))


@functools.lru_cache(maxsize=256, typed=True)
def _recognized_spelling(function: Any, *options: Any) -> Recognized | None:
    return recognize(KNOWN[function], options, {})


def _recognized(function: Any, *options: Any) -> Recognized | None:
    return _recognized_spelling(function, *options) if function in _PARAMETERS else None


class _ShortCut(NamedTuple):
    forward: Any
    name: str  # Of the function in torch.nn.functional that `forward` calls.
    function: Any
    take: Callable[[QuickRun, Any, Any, Any], Prepared | None]


def _short_cuts() -> dict[type, _ShortCut]:
    layers: list[tuple[Any, str, Any]] = [(nn.Identity, "linear", QuickRun._pass_through)]
    layers += [(cls, name, QuickRun._convolve) for cls, name in CONVOLUTIONS.items()]
    for cls in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
        layers.append((cls, "batch_norm", QuickRun._normalize))
    for cls in vars(nn.modules.activation).values():
        # Those whose forward only hands its attributes to an activation's function.
        is_layer = isinstance(cls, type) and issubclass(cls, nn.Module)
        names = cls.forward.__code__.co_names if is_layer else [""]
        if names[0] == "F" and _PARAMETERS.get(_FUNCTIONS.get(names[1])) == names[2:]:
            layers.append((cls, names[1], QuickRun._activate_as))
    return {
        cls: _ShortCut(cls.forward, name, _FUNCTIONS[name], take)
        for cls, name, take in layers
        if _FUNCTIONS[name] in KNOWN and cls.forward.__globals__["__name__"].startswith("torch.nn.")
    }


_NONE: dict[str, nn.Module] = {}
_CONSTANTS = {bool, int, float, str}
_FUNCTIONS = vars(F)
_PARAMETERS: dict[Any, tuple[str, ...]] = {
    s.callee: tuple(s.defaults) for _, s in SPELLINGS if s.callee in KNOWN
}
_SHORT_CUTS = _short_cuts()
