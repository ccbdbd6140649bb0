"""Finds the replay that fits a call, and decides when to record one."""

from functools import partial
from types import FunctionType

from torch import nn

from ..._core.torch_private import never_compiled_alone
from ..running.derivation import Derivation, Replays
from ..running.executors import Args, Executor, Kwargs, Prepared
from ..running.run import Run
from .recorder import record

# Recording takes as long as ten or twenty calls, so a module that fails at it waits before each
# further try: for so many calls after its first failure, its second, and any later one.
_PAUSES_AFTER_FAILURE = (16, 256, 4096)
# A module may be called in a few ways, in training and in evaluation. One that needs more replays
# than this keeps changing, as under a schedule for its momentum. It then keeps only its last two,
# since each check that fails costs time, and records only once in so many calls.
_MOST_KEPT, _KEPT_WHILE_CHANGING, _PAUSE_WHILE_CHANGING = 6, 2, 256


class ReplayingExecutor(Executor):
    """The one for an ordinary call in eager mode."""

    def enter(
        self, run: Run, function: FunctionType, args: Args, kwargs: Kwargs
    ) -> Prepared | None:
        if args and not kwargs and isinstance(args[0], nn.Module):
            derivation = args[0].__dict__.get(Derivation.key)
            if derivation is not None and derivation.entries:
                replay = self.replay(run, derivation.replays, function, args, False)
                if replay is not None:
                    return replay
        return super().enter(run, function, args, kwargs)

    @never_compiled_alone
    def replay(
        self, run: Run, replays: Replays, function: FunctionType, args: Args, is_outermost: bool
    ) -> Prepared | None:
        replays.pause -= 1
        for recorded, was_outermost, check, script in replays.kept:
            if recorded is function and was_outermost is is_outermost:  # noqa: SIM102
                if (found := check(run, args)) is not None:
                    return partial(script, run, *found)
        if replays.pause > 0:
            return None
        return _record_and_prepare(run, replays, function, args, is_outermost)


def _record_and_prepare(
    run: Run, replays: Replays, function: FunctionType, args: Args, is_outermost: bool
) -> Prepared | None:
    try:
        replay = record(run, function, args, is_outermost)
        found = replay.check(run, args)
    except Exception:  # Recording runs nothing. If the program is at fault, it raises by itself.
        found = None
    if found is None:
        replays.pause = _PAUSES_AFTER_FAILURE[min(replays.failures, len(_PAUSES_AFTER_FAILURE) - 1)]
        replays.failures += 1
        return None
    replays.kept = (replay, *replays.kept)
    if replays.keeps_changing or len(replays.kept) > _MOST_KEPT:
        replays.keeps_changing, replays.pause = True, _PAUSE_WHILE_CHANGING
        replays.kept = replays.kept[:_KEPT_WHILE_CHANGING]
    return partial(replay.script, run, *found)
