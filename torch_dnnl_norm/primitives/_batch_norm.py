"""The BatchNorm primitives.

The kernels run in the layout of the forward `src` descriptor, because that fixes the order of the
workspace's bits. Tensors in any other layout are copied to it and back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.activations import Activation
from .._core.checks import real
from .._core.enums import RELU_FLAGS, Flags, PrimitiveKind, PropKind, checked_flags
from .._norm import ops
from .._norm.epilogue import Epilogue
from . import _memory
from ._base import BACKWARD_KINDS, FORWARD_KINDS, Primitive, Relu, checked_kind
from ._memory import Buffers, check_argument, check_buffers, check_full_size, given_buffers


class BatchNormForwardResult(NamedTuple):
    dst: Tensor
    mean: Tensor | None
    variance: Tensor | None
    workspace: Tensor | None


class BatchNormBackwardResult(NamedTuple):
    diff_src: Tensor
    diff_scale: Tensor | None
    diff_shift: Tensor | None
    diff_scale_shift: Tensor | None
    diff_src_1: Tensor | None


class _BatchNorm(Primitive):
    _kind = PrimitiveKind.BATCH_NORMALIZATION

    def _describe(self, src: Tensor, epsilon: float, flags: int, *, int8: bool = False) -> None:
        epsilon, flags = real("epsilon", epsilon), checked_flags(flags)
        if epsilon < 0:
            raise ValueError(f"expected epsilon to be non-negative, but got {epsilon}")
        self._src = _memory.describe("src", src, 2, int8=int8)
        self._device_type = src.device.type
        self._wide = torch.float64 if src.dtype == torch.float64 else torch.float32
        self._vector = torch.empty(src.shape[1], dtype=self._wide, device="meta")
        self._vector_dtypes = (self._wide, src.dtype if src.is_floating_point() else self._wide)
        self._epsilon = epsilon
        # Plain booleans, since arithmetic on enums would cost more than a small kernel.
        self._frozen = Flags.USE_GLOBAL_STATS in flags
        self._scaled, self._shifted = Flags.USE_SCALE in flags, Flags.USE_SHIFT in flags
        self._adds = Flags.FUSE_NORM_ADD_RELU in flags
        self._queries.update(src=self._src, epsilon=epsilon, flags=flags)
        if self._scaled or self._shifted:
            self._queries["weights"] = self._vector

    def _check_vector(self, name: str, vector: Tensor | None, wanted: bool, src: Tensor) -> None:
        check_argument(name, vector, wanted, self._vector.shape, self._vector_dtypes, src)

    def _unpack(self, packed: Tensor, src: Tensor, *separate: Tensor | None) -> Sequence[Tensor]:
        if any(tensor is not None for tensor in separate):
            raise ValueError("expected scale_shift or else scale and shift, but got both forms")
        shape, wanted = (2, *self._vector.shape), self._scaled and self._shifted
        check_argument("scale_shift", packed, wanted, shape, self._vector_dtypes, src)
        return packed.unbind()


class BatchNormForward(_BatchNorm):
    """oneDNN's ``batch_normalization_forward``."""

    def __init__(
        self,
        prop_kind: PropKind,
        src: Tensor,
        epsilon: float = 1e-5,
        flags: Flags | int = Flags.NONE,
        *,
        dst: Tensor | None = None,
        post_ops: Sequence[Relu] = (),
        allow_empty: bool = False,
    ) -> None:
        with self._creating(allow_empty) as queries:
            queries["prop_kind"] = checked_kind(prop_kind, FORWARD_KINDS)
            self._training = prop_kind == PropKind.FORWARD_TRAINING
            frozen = Flags.USE_GLOBAL_STATS in checked_flags(flags)
            self._describe(src, epsilon, flags, int8=frozen)
            queries["dst"] = _memory.describe_like("dst", dst, self._src)
            queries["post_ops"] = post_ops = tuple(post_ops)
            self._choose_activation(list(post_ops), bool(flags & RELU_FLAGS))
            if self._training or frozen:
                queries["mean"] = queries["variance"] = self._vector
            self._keeps_bits = self._training and self._activation is not None
            if self._keeps_bits:
                if not src.is_floating_point():
                    raise NotImplementedError("int8 has no backward, so it has no ReLU in training")
                queries["workspace"] = self._run(self._src, *[None] * 5)[2]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self and "post_ops" not in self._queries:  # From 0.1.0, which kept only their effect.
            has_relu = self._slope or (self._activation and not self._queries["flags"] & RELU_FLAGS)
            self._queries["post_ops"] = (Relu(self._slope),) if has_relu else ()

    def _choose_activation(self, post_ops: list[Relu], fused: bool) -> None:
        if len(post_ops) > 1 or not all(isinstance(op, Relu) for op in post_ops):
            raise NotImplementedError(f"expected post_ops to be at most one Relu, got {post_ops}")
        self._slope = float(post_ops[0].negative_slope) if post_ops else 0.0
        if self._slope and self._training:
            raise NotImplementedError(
                f"expected a negative_slope of 0 in training, but got {self._slope}"
            )
        # After a fused ReLU, a leaky one has nothing left to do.
        leaky = self._slope and not fused
        self._activation: Activation | None = (
            "leaky_relu" if leaky else "relu" if fused or post_ops else None
        )

    def _run(self, src: Tensor, *tensors: Tensor | None, into: Tensor | None = None) -> ops.Forward:
        """Takes mean, variance, scale, shift and src_1."""
        saves = self._keeps_bits or (self._training and not self._frozen)
        mean, variance, scale, shift, src_1 = tensors
        epilogue = Epilogue(src_1, self._activation, self._slope)
        transform = ops.Transform(scale, shift, self._epsilon, epilogue)
        return ops.forward(src, mean, variance, transform, for_backward=saves, into=into)

    @torch.no_grad()
    def execute(
        self,
        src: Tensor,
        *,
        mean: Tensor | None = None,
        variance: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        scale_shift: Tensor | None = None,
        src_1: Tensor | None = None,
        dst: Tensor | None = None,
        out: Buffers | None = None,
    ) -> BatchNormForwardResult:
        """Normalizes `src`, into `dst` if that is given. ``dst=src`` works in place.

        `out` has the caller's buffers for any results, by the names of their fields.
        """
        self._check_not_empty()
        check_full_size("src", src, self._src, src)
        check_full_size("src_1", src_1, self._src, src, self._adds)
        if scale_shift is not None:
            scale, shift = self._unpack(scale_shift, src, scale, shift)
        self._check_vector("mean", mean, self._frozen, src)
        self._check_vector("variance", variance, self._frozen, src)
        self._check_vector("scale", scale, self._scaled, src)
        self._check_vector("shift", shift, self._shifted, src)
        others = {
            "mean": mean,
            "variance": variance,
            "scale": scale,
            "shift": shift,
            "src_1": src_1,
        }
        returns_stats = self._training and not self._frozen
        if buffers := given_buffers(out, "dst", dst):
            vector = self._vector if returns_stats else None
            results = {"dst": self._src, "mean": vector, "variance": vector}
            results["workspace"] = self._queries.get("workspace")
            check_buffers(buffers, results, {"src": src, **others}, src)
            dst = buffers.get("dst")

        direct = dst is not None and _memory.same_layout(dst, self._src)
        result, stats, workspace = self._run(
            _memory.arranged(src, self._src), *others.values(), into=dst if direct else None
        )
        if not direct:
            result = _memory.deliver(result, dst, self._queries["dst"])
        mean, variance = stats.to(self._wide).unbind() if returns_stats else (None, None)
        return BatchNormForwardResult(
            result,
            _memory.fill(buffers, "mean", mean),
            _memory.fill(buffers, "variance", variance),
            _memory.fill(buffers, "workspace", workspace if self._keeps_bits else None),
        )


class BatchNormBackward(_BatchNorm):
    """oneDNN's ``batch_normalization_backward``.

    `hint` is the forward primitive. Only a fused ReLU needs one.
    """

    def __init__(
        self,
        prop_kind: PropKind,
        src: Tensor,
        epsilon: float = 1e-5,
        flags: Flags | int = Flags.NONE,
        *,
        hint: BatchNormForward | None = None,
        diff_src: Tensor | None = None,
        diff_dst: Tensor | None = None,
        allow_empty: bool = False,
    ) -> None:
        with self._creating(allow_empty) as queries:
            queries["prop_kind"] = checked_kind(prop_kind, BACKWARD_KINDS)
            self._describe(src, epsilon, flags)
            queries["diff_src"] = _memory.describe_like("diff_src", diff_src, self._src)
            queries["diff_dst"] = _memory.describe_like("diff_dst", diff_dst, self._src)
            queries["mean"] = queries["variance"] = self._vector
            self._check_hint(hint, BatchNormForward, "epsilon")
            self._check_hints_flags(hint)
            self._gated = hint is not None and hint._keeps_bits
            self._layout = hint._src if hint is not None and hint._training else self._src
            queries["workspace"] = None if hint is None else hint.workspace_desc
            self._sums = prop_kind == PropKind.BACKWARD
            if self._sums:
                queries["diff_weights"] = queries.get("weights")

    def _check_hints_flags(self, hint: BatchNormForward | None) -> None:
        flags = self._queries["flags"]
        if hint is None or not hint._training:
            if flags & RELU_FLAGS or (hint is not None and hint._activation is not None):
                raise ValueError(
                    "expected hint to be a BatchNormForward for FORWARD_TRAINING, since a fused "
                    f"ReLU needs its workspace, but got {hint!r}"
                )
            if hint is None:
                return
        theirs, may_differ = hint._queries["flags"], Flags.USE_SHIFT
        if not hint._training:
            may_differ |= Flags.USE_GLOBAL_STATS
        elif hint._keeps_bits and (flags & RELU_FLAGS or Flags.FUSE_NORM_RELU not in theirs):
            # A ReLU post-op in forward acts as the flag, whether or not backward repeats it.
            may_differ |= Flags.FUSE_NORM_RELU
        if flags | may_differ != theirs | may_differ:
            raise ValueError(
                f"hint is for another problem: expected its flags to be {flags!r}, "
                f"but got {theirs!r}"
            )

    def _results(self, packed: bool) -> dict[str, Tensor | None]:
        """The descriptor of each result, or None for one that the call does not have."""
        vector = None if packed or not self._sums else self._vector
        return {
            "diff_src": self._src,
            "diff_scale": vector if self._scaled else None,
            "diff_shift": vector if self._shifted else None,
            "diff_scale_shift": self.diff_scale_shift_desc if packed else None,
            "diff_src_1": self._src if self._adds else None,
        }

    def _check_workspace(self, workspace: Tensor | None, src: Tensor) -> None:
        needed = self._queries["workspace"].shape if self._gated else (0,)
        workspace = _memory.fitted(workspace, needed[0])
        check_argument("workspace", workspace, self._gated, needed, (torch.uint8,), src)

    @torch.no_grad()
    def execute(
        self,
        src: Tensor,
        mean: Tensor,
        variance: Tensor,
        diff_dst: Tensor,
        *,
        scale: Tensor | None = None,
        scale_shift: Tensor | None = None,
        workspace: Tensor | None = None,
        diff_src: Tensor | None = None,
        out: Buffers | None = None,
    ) -> BatchNormBackwardResult:
        """Finds the gradients, into `diff_src` if given. ``diff_src=diff_dst`` works in place.

        `out` has the caller's buffers for any results, by the names of their fields.
        """
        self._check_not_empty()
        check_full_size("src", src, self._src, src)
        check_full_size("diff_dst", diff_dst, self._src, src)
        if scale_shift is not None:
            scale, _ = self._unpack(scale_shift, src, scale)
        self._check_vector("mean", mean, True, src)
        self._check_vector("variance", variance, True, src)
        self._check_vector("scale", scale, self._scaled, src)
        self._check_workspace(workspace, src)
        if buffers := given_buffers(out, "diff_src", diff_src):
            inputs = {"src": src, "mean": mean, "variance": variance, "diff_dst": diff_dst}
            more = {"scale_shift": scale_shift, "scale": scale, "workspace": workspace}
            check_buffers(buffers, self._results(scale_shift is not None), inputs | more, src)
            diff_src = buffers.get("diff_src")

        weight = None if scale is None else scale.to(self._wide)
        epilogue = Epilogue(None, "relu" if self._gated else None, 0.0)
        transform = ops.Transform(weight, None, self._epsilon, epilogue)
        saved = ops.Saved(src, torch.stack((mean, variance)), workspace, transform)
        sums = self._sums
        wanted = ops.Wanted(True, sums and self._scaled, sums and self._shifted, self._adds)
        if diff_src is not None and _memory.same_layout(diff_src, self._layout):
            grads = ops.backward_into(diff_src, diff_dst, saved, wanted, frozen=self._frozen)
        else:
            strides = self._layout.stride()
            grads = ops.backward(diff_dst, saved, wanted, frozen=self._frozen, strides=strides)
            diff_src = _memory.deliver(grads.input, diff_src, self._queries["diff_src"])
        diff_scale: Tensor | None
        diff_shift: Tensor | None
        diff_scale, diff_shift, diff_src_1 = grads.weight, grads.bias, grads.residual
        if diff_src_1 is not None:
            layout = self._queries["diff_dst"]
            diff_src_1 = _memory.deliver(diff_src_1, buffers.get("diff_src_1"), layout)
        if scale_shift is not None and self._sums:
            both = torch.stack((grads.weight, grads.bias))
            packed = _memory.fill(buffers, "diff_scale_shift", both)
            return BatchNormBackwardResult(diff_src, None, None, packed, diff_src_1)
        diff_scale = _memory.fill(buffers, "diff_scale", diff_scale)
        diff_shift = _memory.fill(buffers, "diff_shift", diff_shift)
        return BatchNormBackwardResult(diff_src, diff_scale, diff_shift, None, diff_src_1)
