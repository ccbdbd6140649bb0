"""A norm layer with the residual add and the activation that follow it, run as one where possible.

A site holds no state. It is built from a block's current children on each call, so it cannot go
stale when they are replaced, shared, copied or given hooks.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as _module

from .._batch_norm import modules as _modules
from .._core.routing import uses_kernels
from .._sync import SyncBatchNorm

# (layer, input, residual, activation, negative_slope) -> the output, or NotImplemented for an
# input that is left to the layer's own forward.
Runner = Callable[[Any, Tensor, Tensor | None, str | None, float], Tensor]

# The classes of norm layer that a site can fuse. A subclass may compute anything, and is not one.
RUNNERS: dict[type, Runner] = {}

_ACTIVATIONS: dict[type, str] = {
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.ReLU6: "relu6",
    nn.Hardtanh: "relu6",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
}


def activation_of(act: Any) -> str | None:
    """Our name for what the module `act` computes."""
    name = _ACTIVATIONS.get(type(act))
    return None if name == "relu6" and (act.min_val != 0 or act.max_val != 6) else name


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` does more than its class's forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


class Site:
    """``act(between(norm(x)) + shortcut(residual))``, where the add is in place.

    Args:
        act: A module, or None for a block that calls ``F.relu(x, inplace=True)`` itself.
        between: Modules or Nones. Fusion needs them to do nothing.
        inside: Containers that stock calls to reach `norm`, and that fusion bypasses.
        adds: Whether there is a residual.
    """

    def __init__(
        self,
        norm: Any,
        act: Any,
        between: Sequence[Any] = (),
        inside: Sequence[nn.Module] = (),
        adds: bool = False,
        shortcut: Any = None,
    ) -> None:
        self.norm = norm
        self.act = act
        self.between = between
        self.inside = inside
        self.adds = adds
        self.shortcut = shortcut

    def activation(self) -> str | None:
        return "relu" if self.act is None else activation_of(self.act)

    def obstacle(self) -> str | None:
        """Why this site cannot run fused at the moment."""
        norm = self.norm
        if type(norm) not in RUNNERS:
            return "it is not a plain, converted BatchNorm layer"
        if isinstance(norm, _modules.FusedBatchNorm) and norm.activation is not None:
            return "it has an activation of its own"
        if is_observed(norm):
            return "it has a hook or a replaced forward"
        if self._shortcut_uses_norm():
            return "the shortcut uses it too, and fusion would run that first"
        return self._obstacle_after_norm()

    def _shortcut_uses_norm(self) -> bool:
        if isinstance(self.shortcut, nn.Module):
            for module in self.shortcut.modules():
                if module is self.norm:
                    return True
        return False

    def shortcut_always_first(self) -> bool:
        """Ranks must communicate in one order, even if a hook stops just one of them fusing."""
        return isinstance(self.norm, SyncBatchNorm) and not self._shortcut_uses_norm()

    def _obstacle_after_norm(self) -> str | None:
        for module in self.between:
            if module is None:
                continue
            if type(module) is not nn.Identity:
                return f"{type(module).__name__} comes before the activation"
            if is_observed(module):
                return "the Identity after it has a hook or a replaced forward"
        if self.activation() is None:
            return f"{type(self.act).__name__} follows, which is not an activation that can fuse"
        if self.act is not None and is_observed(self.act):
            return "its activation has a hook or a replaced forward"
        for module in self.inside:
            if is_observed(module):
                return f"the {type(module).__name__} around it has a hook or a replaced forward"
        return None

    def run(self, x: Tensor, residual: Any = None) -> Tensor:
        fuses = self.obstacle() is None and uses_kernels(x)
        shortcut = self.shortcut
        if shortcut is not None and (fuses or self.shortcut_always_first()):
            residual, shortcut = shortcut(residual), None
        if fuses and self.adds:
            fuses = _is_alike(residual, x)
        if fuses:
            output = self._run_fused(RUNNERS[type(self.norm)], x, residual)
            if output is not NotImplemented:
                return output
        return self._finish(self.norm(x), shortcut, residual)

    def _run_fused(self, runner: Runner, x: Tensor, residual: Tensor | None) -> Tensor:
        activation = self.activation()
        slope = self.act.negative_slope if activation == "leaky_relu" else 0.01
        return runner(self.norm, x, residual, activation, slope)

    def _finish(self, x: Tensor, shortcut: Any, residual: Any) -> Tensor:
        for module in self.between:
            if module is not None:
                x = module(x)
        if self.adds:
            x += residual if shortcut is None else shortcut(residual)
        return nn.functional.relu(x, inplace=True) if self.act is None else self.act(x)


class OwnSite(Site):
    """The site in the forward of a norm layer that holds its activation as a child."""

    def obstacle(self) -> str | None:
        return self._obstacle_after_norm()

    def run_with(self, runner: Runner, x: Tensor) -> Tensor:
        if self.obstacle() is None:
            return self._run_fused(runner, x, None)
        return self._finish(runner(self.norm, x, None, None, 0.01), None, None)


def _is_alike(residual: Any, x: Tensor) -> bool:
    """Whether adding `residual` neither broadcasts nor promotes."""
    return (
        uses_kernels(residual)
        and residual.dtype == x.dtype
        and residual.shape == x.shape
        and residual.device == x.device
    )
