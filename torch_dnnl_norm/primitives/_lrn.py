"""The LRN primitives."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_tensor
from .._core.enums import Algorithm, PropKind
from .._lrn import ops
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
        self._window = ops.checked_window(size, alpha, beta, k, algorithm, "onednn")
        self._queries.update(zip(_SETTINGS, self._window, strict=False))
        self._src = _memory.describe("src", src, 2)
        self._queries.update(src=self._src, algorithm=Algorithm(algorithm))
        if src.dim() == 2 and algorithm == Algorithm.LRN_WITHIN_CHANNEL:  # No axis to lie on.
            self._window = self._window._replace(size=1)

    def _run(
        self, src: Tensor, diff_dst: Tensor | None, given: Tensor | None, output: str
    ) -> Tensor:
        descriptor = self._queries[output]
        # oneDNN takes (N, C) too. The operators need a spatial axis.
        into, grad = (t if t is None or t.dim() > 2 else t.unsqueeze(2) for t in (given, diff_dst))
        input = src if src.dim() > 2 else src.unsqueeze(2)
        window = ops.Window(*self._window)  # A plain tuple in older pickles.
        if given is not None and _memory.same_layout(given, descriptor):
            ops.run(input, window, grad_output=grad, into=into)
            return given
        result = ops.run(input, window, grad_output=grad)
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
