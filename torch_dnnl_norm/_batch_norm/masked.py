"""One differentiable BatchNorm call in which only some positions count."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.activations import Activation, check_activation
from .._core.routing import uses_kernels
from . import function, node, ops, reference
from .arguments import Epilogue, State
from .observer import current_observer
from .state import count_batch


def normalize(input: Tensor, mask: Tensor, state: State, epilogue: Epilogue) -> Tensor:
    """As `function.normalize` on the positions where `mask` is True. The others become 0."""
    residual, activation, slope = epilogue
    is_cumulative = state.momentum is None and state.counter is not None
    momentum = None if is_cumulative else checks.real("momentum", state.momentum)
    eps, slope = checks.real("eps", state.eps), checks.real("negative_slope", slope)
    check_activation(activation)
    function.check_tensors(input, state, residual)
    check_mask(mask, input)
    _check_call(input, state, residual, eps)
    on_kernels = uses_kernels(input, mask, residual, *state[:4])
    mean, var, weight, bias = (t if t is None or t.dim() == 1 else t.flatten() for t in state[:4])
    state = State(mean, var, weight, bias, state.training, momentum, eps, state.counter)
    residual = None if residual is None else residual.to(input.dtype)
    transform = ops.Transform(weight, bias, eps, Epilogue(residual, activation, slope), mask)

    given = None
    if not state.training:
        assert mean is not None and var is not None
        given = torch.stack([mean, var])
    output, row = (_on_kernels if on_kernels else _on_reference)(input, given, transform)
    if state.training and (mean is not None or state.counter is not None):
        if ops.can_merge(row, state):
            ops.merge(row.unsqueeze(0), state)
        else:
            count_batch(state, _stats_in(row), row[0])
    return output


def check_mask(mask: Any, input: Tensor) -> None:
    checks.check_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"expected mask to have dtype torch.bool, but got {mask.dtype}")
    if mask.device != input.device:
        raise RuntimeError(
            f"expected mask to be on the input's device {input.device}, but got {mask.device}"
        )
    if torch.jit.is_tracing():
        return
    if input.dim() < 2:
        raise RuntimeError(f"expected input to have a channel axis, but got shape {input.shape}")
    if mask.shape != (shape := input.shape[:1] + input.shape[2:]):
        raise RuntimeError(
            f"expected mask to have shape {list(shape)}, the input's less the channel axis, "
            f"but got {list(mask.shape)}"
        )


def _check_call(input: Tensor, state: State, residual: Tensor | None, eps: float) -> None:
    """What the public operator refuses, and the phases or standard operators would let pass."""
    if state.training and eps <= 0:
        raise ValueError(f"expected eps to be positive during training, but got {eps}")
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in state[:2]):
        raise RuntimeError("expected running_mean and running_var not to require grad")
    if (state.running_mean is None) != (state.running_var is None):
        raise ValueError("expected running_mean and running_var together, but one is None")
    if state.running_mean is None and not state.training:
        raise RuntimeError("expected running_mean in evaluation mode, but got None")
    for name, full in ("input", input), ("residual", residual):
        if full is not None and not full.is_floating_point():
            raise TypeError(f"expected {name} to have a floating-point dtype, but got {full.dtype}")
    for name, vector in zip(State._fields[:4], state[:4], strict=True):
        if vector is not None and not torch.jit.is_tracing() and vector.numel() != input.size(1):
            raise RuntimeError(
                f"expected {name} to have a value for each of {input.size(1)} channels, "
                f"but got shape {list(vector.shape)}"
            )


def _stats_in(row: Tensor) -> Tensor:
    return row[1:].view(2, row.size(0) // 2)


def _on_reference(
    input: Tensor, given: Tensor | None, transform: ops.Transform
) -> tuple[Tensor, Tensor]:
    """The output and, without `given` statistics, a row as `ops.moments` makes it."""
    weight, bias, eps, epilogue, mask = transform
    assert mask is not None
    mean, var = reference.masked_moments(input, mask) if given is None else given.unbind()
    output = reference.masked_apply(input, mask, mean, var, weight, bias, eps, *epilogue)
    return output, torch.cat([mask.sum().to(mean.dtype).view(1), mean, var]).detach()


def _on_kernels(
    input: Tensor, given: Tensor | None, transform: ops.Transform
) -> tuple[Tensor, Tensor]:
    weight, bias, eps, (residual, activation, slope), mask = transform
    given = None if given is None else given.detach()
    output, row = _Masked.apply(input, weight, bias, residual, mask, given, eps, activation, slope)
    if (observer := current_observer()) is not None:
        observer.offer(output, input, _stats_in(row) if given is None else given, transform)
    return output, row


class _Masked(torch.autograd.Function):
    """It keeps no workspace: backward rebuilds any activation's argument."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        mask: Tensor,
        given: Tensor | None,
        eps: float,
        activation: Activation | None,
        slope: float,
    ) -> tuple[Tensor, Tensor]:
        transform = ops.Transform(weight, bias, eps, Epilogue(residual, activation, slope), mask)
        if given is None:
            output, row = ops.forward_masked(input, transform)
        else:
            output, row = ops.apply(input, given, transform).output, given.new_empty(0)
        ctx.mark_non_differentiable(row)
        ctx.frozen, ctx.dtype = given is not None, input.dtype
        reads_input = given is None or activation or (weight is not None and weight.requires_grad)
        stats = _stats_in(row) if given is None else given
        node.save(ctx, ops.Saved(input if reads_input else None, stats, None, transform))
        return output, row

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = node.load(ctx, ctx.dtype)[0], ops.Wanted(*ctx.needs_input_grad[:4])
        run = _differentiable_backward if torch.is_grad_enabled() else ops.backward

        def gradients(grad: Tensor | None) -> list[Tensor | None]:
            if grad is None:
                return [None] * 4
            grads = run(grad, saved, wanted, frozen=ctx.frozen)
            return [grads[i] if wanted[i] else None for i in range(4)]

        return *node.with_tangents(gradients, grad), None, None, None, None, None


def _differentiable_backward(
    grad: Tensor, saved: ops.Saved, wanted: ops.Wanted, *, frozen: bool
) -> ops.Gradients:
    """For create_graph=True: autograd's own gradients of the reference."""
    weight, bias, eps, (residual, activation, slope), mask = saved.transform

    def alias(t: Tensor | None, like: Tensor) -> Tensor:
        # A node of its own gets no gradient by way of another argument. What was not kept only
        # adds to the output, or is only scaled, so any value will do for it.
        t = like if t is None else t.view_as(t)
        return t if t.requires_grad else t.detach().requires_grad_()

    zeros, vector = grad.new_zeros(()).expand_as(grad), torch.zeros_like(saved.stats[0])
    x, residual = alias(saved.input, zeros), alias(residual, zeros)
    weight, bias = alias(weight, vector + 1), alias(bias, vector)
    transform = ops.Transform(weight, bias, eps, Epilogue(residual, activation, slope), mask)
    output, _ = _on_reference(x, saved.stats if frozen else None, transform)
    sources = x, weight, bias, residual
    return ops.Gradients(*torch.autograd.grad(output, sources, grad, create_graph=True))
