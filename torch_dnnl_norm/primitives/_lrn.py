"""The LRN primitives."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import check_tensor, lrn_arguments
from .._enums import Algorithm, PropKind
from .._library import ops
from . import _memory
from ._base import FORWARD_KINDS, Primitive, checked_kind
from ._memory import check_full_size, check_output

_SETTINGS = ("local_size", "alpha", "beta", "k", "algorithm")


class LRNForwardResult(NamedTuple):
    dst: Tensor
    workspace: Tensor | None


class _LRN(Primitive):
    def _describe(
        self, algorithm: Algorithm, src: Tensor, size: int, alpha: float, beta: float, k: float
    ) -> None:
        self._window = lrn_arguments(size, alpha, beta, k, algorithm, "onednn")
        self._queries.update(zip(_SETTINGS, self._window, strict=False))
        self._src = _memory.describe("src", src, 2)
        self._queries.update(src=self._src, algorithm=Algorithm(algorithm))
        if src.dim() == 2 and algorithm == Algorithm.LRN_WITHIN_CHANNEL:  # No axis to lie on.
            self._window = (1, *self._window[1:])

    def _run(
        self, src: Tensor, diff_dst: Tensor | None, given: Tensor | None, output: str
    ) -> Tensor:
        descriptor = self._queries[output]
        # oneDNN takes (N, C) too. The operators need a spatial axis.
        tensors = [
            t if t is None or t.dim() > 2 else t.unsqueeze(2) for t in (given, diff_dst, src)
        ]
        if given is not None and _memory.same_layout(given, descriptor):
            ops._lrn_into(*tensors, *self._window)
            return given
        if diff_dst is None:
            result = ops._lrn_forward(tensors[2], *self._window)
        else:
            result = ops._lrn_backward(*tensors[1:], *self._window)
        return _memory.deliver(result if src.dim() > 2 else result.squeeze(2), given, descriptor)


class LRNForward(_LRN):
    """oneDNN's ``lrn_forward``."""

    def __init__(
        self,
        prop_kind: PropKind,
        algorithm: Algorithm,
        src: Tensor,
        local_size: int,
        alpha: float,
        beta: float,
        k: float = 1.0,
        *,
        dst: Tensor | None = None,
        allow_empty: bool = False,
    ) -> None:
        with self._creating(allow_empty) as queries:
            queries["prop_kind"] = checked_kind(prop_kind, FORWARD_KINDS)
            self._describe(algorithm, src, local_size, alpha, beta, k)
            queries["dst"] = _memory.describe_like("dst", dst, self._src)

    @torch.no_grad()
    def execute(self, src: Tensor, *, dst: Tensor | None = None) -> LRNForwardResult:
        """Normalizes `src`, into `dst` if that is given. Backward needs no workspace."""
        self._check_not_empty()
        check_full_size("src", src, self._src, src)
        check_output("dst", dst, self._src, {"src": src}, in_place_of="src")
        return LRNForwardResult(self._run(src, None, dst, "dst"), None)


class LRNBackward(_LRN):
    """oneDNN's ``lrn_backward``. `hint` is the forward primitive."""

    def __init__(
        self,
        algorithm: Algorithm,
        src: Tensor,
        local_size: int,
        alpha: float,
        beta: float,
        k: float = 1.0,
        *,
        hint: LRNForward,
        diff_src: Tensor | None = None,
        diff_dst: Tensor | None = None,
        allow_empty: bool = False,
    ) -> None:
        with self._creating(allow_empty) as queries:
            queries["prop_kind"] = PropKind.BACKWARD_DATA
            self._describe(algorithm, src, local_size, alpha, beta, k)
            queries["diff_src"] = _memory.describe_like("diff_src", diff_src, self._src)
            queries["diff_dst"] = _memory.describe_like("diff_dst", diff_dst, self._src)
            self._check_hint(hint, LRNForward, *_SETTINGS)

    @torch.no_grad()
    def execute(
        self,
        src: Tensor,
        diff_dst: Tensor,
        *,
        workspace: Tensor | None = None,
        diff_src: Tensor | None = None,
    ) -> Tensor:
        """Returns the gradient, in `diff_src` if that is given. `workspace` is not read."""
        self._check_not_empty()
        check_full_size("src", src, self._src, src)
        check_full_size("diff_dst", diff_dst, self._src, src)
        check_tensor("workspace", workspace, optional=True)
        inputs = {"src": src, "diff_dst": diff_dst}
        check_output("diff_src", diff_src, self._src, inputs, in_place_of="diff_dst")
        return self._run(src, diff_dst, diff_src, "diff_src")
