"""One synchronized training call of a layer: check, exchange, merge and normalize."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _recompute, functional
from .._enums import check_activation
from .._library import ops
from .._routing import uses_kernels
from . import exchange, reference
from .exchange import Peers
from .function import Normalize, Settings

_PEER_FAILED = "SyncBatchNorm: another rank of the process group rejected its input"


def train_layer(
    layer: Any, input: Tensor, residual: Any, activation: str | None, slope: float, peers: Peers
) -> Tensor:
    weight, bias = layer.weight, layer.bias
    running = (layer.running_mean, layer.running_var) if layer.track_running_stats else (None, None)
    on_kernels = uses_kernels(input, weight, bias, residual)
    try:
        _check_call(layer, input, residual, running, activation, slope)
        residual = None if residual is None else residual.to(input.dtype)
        find_stats = ops._batch_norm_stats.default if on_kernels else reference.local_stats
        local = find_stats(input.detach())
    except Exception:
        if not torch.compiler.is_compiling():
            _warn_peers(layer, input, peers)
        raise

    rows = exchange.gather_moments(local, input.numel() // input.size(1), peers)
    counter = layer.num_batches_tracked if layer.track_running_stats else None
    stats, count = _merge_and_update(rows, running, counter, layer.momentum)
    _check_count(count, input)
    if counter is not None:
        counter.add_(count >= 0)
    settings = Settings(float(layer.eps), activation, float(slope), peers, on_kernels)
    output = Normalize.apply(input, weight, bias, residual, stats, count.clamp(min=1), settings)
    if on_kernels and (block := _recompute.current()) is not None:
        block.offer(output, stats, input, residual, weight, bias, *settings[:3])
    return output


def _check_call(
    layer: Any, input: Any, residual: Any, running: Any, activation: str | None, slope: float
) -> None:
    _checks.check_tensor("input", input)
    _checks.check_tensor("residual", residual, optional=True)
    check_activation(activation)
    layer._check_input_dim(input)
    if torch._C._get_tracing_state():
        raise RuntimeError("torch.jit.trace cannot record SyncBatchNorm's collectives: call eval()")
    if input.size(1) != layer.num_features:
        raise RuntimeError(f"expected {layer.num_features} channels, but got shape {input.shape}")
    layer._check_has_residual(residual)
    if residual is not None and residual.shape != input.shape:
        raise RuntimeError(
            f"expected residual to have the input's shape {list(input.shape)}, "
            f"but got {list(residual.shape)}"
        )
    if torch.compiler.is_compiling():  # Tracing runs the operators' checks before any collective.
        return
    # An empty batch meets all the checks of the plain layer, and changes nothing.
    mean, var = running
    with torch.no_grad():
        functional.batch_norm(
            input[:0], mean, var, layer.weight, layer.bias, True, layer.momentum or 0.0, layer.eps,
            activation=activation, negative_slope=slope,
            residual=None if residual is None else residual[:0],
        )  # fmt: skip


def _warn_peers(layer: Any, input: Any, peers: Peers) -> None:
    """Else they would take this rank's next collective, of another layer or batch, for this one."""
    tensors = (t for t in (layer.weight, layer.running_mean, input) if isinstance(t, Tensor))
    device = next(tensors, torch.empty(0)).device
    with contextlib.suppress(RuntimeError):  # The caller's own error says more.
        exchange.report_failure(layer.num_features, device, peers)


def _check_count(count: Tensor, input: Tensor) -> None:
    if not count.is_cpu or torch.compiler.is_compiling():  # The host must not wait for the value.
        torch._assert_async(count >= 0, _PEER_FAILED)
    elif (value := count.item()) == 1:
        raise ValueError(
            "Expected more than 1 value per channel over all ranks when training, "
            f"got input size {input.shape} on this one"
        )
    elif not value >= 0:
        raise RuntimeError(_PEER_FAILED)


def _merge_and_update(
    rows: Tensor, running: Any, counter: Tensor | None, momentum: Any
) -> tuple[Tensor, Tensor]:
    """Leaves the running statistics alone if a rank has failed, or all hold under two values."""
    mean, var = running
    if momentum is not None and not torch.compiler.is_compiling() and uses_kernels(rows, mean, var):
        return ops._batch_norm_merge.default(rows, mean, var, momentum)
    stats, count = reference.merge(rows)
    if mean is not None:
        if momentum is None:
            momentum = 0.0 if counter is None else (counter + 1).double().reciprocal()
        reference.update_running(mean, var, stats, count, momentum)
    return stats, count
