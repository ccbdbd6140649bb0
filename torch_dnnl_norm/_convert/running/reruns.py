"""Has a checkpoint's rerun fuse just what its first run did, so that both save the same tensors.

Between the two, a program may add or remove a hook, a patch or a mode.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..._core import torch_private
from .executors import Executor

_Answers = dict[int, list[Any]]  # By the id of what each question was about.
_OF_CHECKPOINT: weakref.WeakKeyDictionary[Any, _Answers] = weakref.WeakKeyDictionary()
_OF_HOOK: weakref.WeakKeyDictionary[Any, "CheckpointExecutor"] = weakref.WeakKeyDictionary()


class CheckpointExecutor(Executor):
    """Notes the answers to the rules' questions in the first run, and repeats them in a rerun."""

    untouched_forward = None

    def __init__(self, answers: _Answers, is_rerun: bool) -> None:
        self.answers, self.is_rerun = answers, is_rerun
        self.unread: dict[int, Iterator[Any]] = {}

    def settle(self, subject: object, answer: Any) -> Any:
        """`answer` in the first run. In a rerun, what the same question got then."""
        key = id(subject)
        if not self.is_rerun:
            self.answers[key].append(answer)
            return answer
        return next(self.unread.setdefault(key, iter(self.answers.get(key, ()))), answer)

    def may_start(self, answer: bool) -> bool:
        """False in the rerun of a model that was converted after its first run."""
        return self.settle(None, answer and not (self.is_rerun and not self.answers))

    def only_runs_forward(self, module: nn.Module) -> bool:  # type: ignore[override]
        return self.settle(module, Executor.only_runs_forward(module))

    def patch_within(self, function: object) -> str | None:  # type: ignore[override]
        return self.settle(function, Executor.patch_within(function))


def checkpoint_executor(hooks: Any) -> CheckpointExecutor | None:
    """The one for the checkpoint that saves tensors through `hooks`, if one does."""
    if hooks is None or (found := torch_private.checkpoint_of(hooks[0])) is None:
        return None
    if (executor := _OF_HOOK.get(hooks[0])) is None:
        checkpoint, is_rerun = found
        answers = _OF_CHECKPOINT.setdefault(checkpoint, defaultdict(list))
        executor = _OF_HOOK[hooks[0]] = CheckpointExecutor(answers, is_rerun)
    return executor
