"""What running code needs to know of a converted module."""

import dataclasses
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from ..._overlay import Setting

# Takes the Run and a call's arguments. Returns the script's, or None if anything has changed.
ReplayCheck = Callable[[Any, Sequence[Any]], tuple[Any, ...] | None]


class Replay(NamedTuple):
    """One way in which a method has run. See NOTE [Replay]."""

    function: FunctionType
    is_outermost: bool  # It is for a call from outside derived code, and so returns no Value.
    check: ReplayCheck
    script: Callable[..., Any]  # Takes the Run first.


@dataclasses.dataclass
class Replays:
    kept: tuple[Replay, ...] = ()  # The newest comes first.
    failures: int = 0  # How many recordings have given up.
    keeps_changing: bool = False
    pause: int = 0  # No recording is tried until this has counted down to zero, call by call.


@dataclasses.dataclass(frozen=True)
class Derivation(Setting):
    key = "_dnnl_norm_conversion"

    entries: tuple[str, ...]  # The methods that run in their derived form.
    recompute: bool = False
    # It has no norm to fuse, and is converted only so that `recompute` covers a direct call of it.
    is_part: bool = dataclasses.field(default=False, kw_only=True)
    # The copies of a module share these, so DataParallel's replicas do not record on every call.
    replays: Replays = dataclasses.field(default_factory=Replays, compare=False, kw_only=True)


def has_entries(module: nn.Module) -> bool:
    """Whether any of its methods runs in its derived form."""
    derivation = Derivation.of(module)
    return derivation is not None and len(derivation.entries) > 0
