"""The LRN primitives."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_tensor
from .._core.enums import Algorithm, PrimitiveKind, PropKind
from .._lrn import ops
from . import _memory
from ._base import BACKWARD_KINDS, FORWARD_KINDS, Primitive, checked_kind
from ._memory import Buffers, check_buffers, check_full_size, given_buffers

_SETTINGS = ("local_size", "alpha", "beta", "k", "algorithm")


class LRNForwardResult(NamedTuple):
    dst: Tensor
    workspace: Tensor | None


class _LRN(Primitive):
    _kind = PrimitiveKind.LRN

    def _describe(
        self, algorithm: Algorithm, src: Tensor, size: int, alpha: float, beta: float, k: float
    ) -> None:
        window = ops.checked_window(size, alpha, beta, k, algorithm, "onednn")
        self._queries.update(zip(_SETTINGS, window, strict=False))
        self._src = _memory.describe("src", src, 2)
        self._device_type = src.device.type
        self._queries.update(src=self._src, algorithm=Algorithm(algorithm))
        if src.dim() == 2 and algorithm == Algorithm.LRN_WITHIN_CHANNEL:  # No axis to lie on.
            window = window._replace(size=1)
        self._window = (*window,)  # A plain tuple, so that pickles name no private class.

    def _run(
        self, src: Tensor, diff_dst: Tensor | None, given: Tensor | None, output: str
    ) -> Tensor:
        descriptor = self._queries[output]
        # oneDNN takes (N, C) too. The operators need a spatial axis.
        into, grad = (t if t is None or t.dim() > 2 else t.unsqueeze(2) for t in (given, diff_dst))
        input = src if src.dim() > 2 else src.unsqueeze(2)
        window = ops.Window(*self._window)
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
    def execute(
        self, src: Tensor, *, dst: Tensor | None = None, out: Buffers | None = None
    ) -> LRNForwardResult:
        """Normalizes `src`, into `dst` or ``out["dst"]`` if given. Backward needs no workspace."""
        self._check_not_empty()
        check_full_size("src", src, self._src, src)
        buffers = given_buffers(out, "dst", dst)
        check_buffers(buffers, {"dst": self._src}, {"src": src}, src)
        return LRNForwardResult(self._run(src, None, buffers.get("dst"), "dst"), None)


class LRNBackward(_LRN):
    """oneDNN's ``lrn_backward``. A `hint`, the forward primitive, is only checked."""

    def __init__(
        self,
        algorithm: Algorithm,
        src: Tensor,
        local_size: int,
        alpha: float,
        beta: float,
        k: float = 1.0,
        *,
        hint: LRNForward | None = None,
        prop_kind: PropKind = PropKind.BACKWARD_DATA,
        diff_src: Tensor | None = None,
        diff_dst: Tensor | None = None,
        allow_empty: bool = False,
    ) -> None:
        with self._creating(allow_empty) as queries:
            queries["prop_kind"] = checked_kind(prop_kind, BACKWARD_KINDS)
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
        out: Buffers | None = None,
    ) -> Tensor:
        """Returns the gradient, in the caller's buffer if one is given. `workspace` is not read."""
        self._check_not_empty()
        check_full_size("src", src, self._src, src)
        check_full_size("diff_dst", diff_dst, self._src, src)
        check_tensor("workspace", workspace, optional=True)
        buffers = given_buffers(out, "diff_src", diff_src)
        check_buffers(buffers, {"diff_src": self._src}, {"src": src, "diff_dst": diff_dst}, src)
        return self._run(src, diff_dst, buffers.get("diff_src"), "diff_src")
