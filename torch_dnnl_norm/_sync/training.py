"""One synchronized training call of a layer: check, exchange, merge and normalize."""

import contextlib

import torch
from torch import Tensor

from .._batch_norm import ops as batch_norm_ops
from .._batch_norm.arguments import State
from .._batch_norm.function import check_tensors, normalize
from .._batch_norm.masked import check_mask
from .._batch_norm.modules import FusedBatchNorm
from .._batch_norm.reference import only_where
from .._batch_norm.state import count_batch
from .._core import checks, torch_private
from .._core.activations import activate
from .._core.routing import uses_kernels
from .._norm.epilogue import Epilogue, checked_epilogue
from .._norm.ops import Transform
from . import exchange, function, reference
from .exchange import Peers

_PEER_FAILED = "SyncBatchNorm: another rank of the process group rejected its input"


def train_layer(
    layer: FusedBatchNorm,
    input: Tensor,
    state: State,
    epilogue: Epilogue,
    peers: Peers,
    mask: Tensor | None,
) -> Tensor:
    breaks_graph = (
        torch.compiler.is_dynamo_compiling()
        and isinstance(input, Tensor)
        and not exchange.fits_in_a_graph(peers.name, input.device.type)
    )
    return (_train_eagerly if breaks_graph else _train)(layer, input, state, epilogue, peers, mask)


def _train(
    layer: FusedBatchNorm,
    input: Tensor,
    state: State,
    epilogue: Epilogue,
    peers: Peers,
    mask: Tensor | None,
) -> Tensor:
    weight, bias = state.weight, state.bias
    try:
        epilogue = checked_epilogue(epilogue)
        residual, slopes = epilogue.tensors()
        on_kernels = uses_kernels(input, weight, bias, residual, slopes, mask)
        _check_call(layer, input, state, epilogue)
        if mask is not None:
            check_mask(mask, input)
        residual = None if residual is None else residual.to(input.dtype)
        local = (batch_norm_ops.moments if on_kernels else reference.moments)(input.detach(), mask)
    except Exception:
        if not torch.compiler.is_compiling():
            _warn_peers(layer, input, peers)
        raise

    stats, count, accepted = _merge_and_update(exchange.gather(local, peers), state)
    _check_count(count, accepted, input, mask is not None)
    _, activation, slope = epilogue
    fused = Epilogue(residual)
    if on_kernels:
        fused = Epilogue(residual, activation, slope if slopes is None else slopes.flatten())
    transform = Transform(weight, bias, float(state.eps), fused, mask)
    output = function.apply(input, transform, stats, count, peers, on_kernels)
    if not on_kernels:
        return only_where(activate(output, activation, slope), mask).to(input.dtype)
    return output


_train_eagerly = torch_private.never_traced(_train)


def _check_call(layer: FusedBatchNorm, input: Tensor, state: State, epilogue: Epilogue) -> None:
    residual, activation, slope = epilogue
    checks.check_tensor("input", input)
    if type(input).__name__ == "DTensor":
        raise TypeError(
            "SyncBatchNorm takes each rank's own part of the batch, but got a DTensor: "
            "pass input.to_local()"
        )
    layer._check_input_dim(input)
    if torch_private.tracing_state():
        raise RuntimeError("torch.jit.trace cannot record SyncBatchNorm's collectives: call eval()")
    if input.size(1) != layer.num_features:
        raise RuntimeError(f"expected {layer.num_features} channels, but got shape {input.shape}")
    layer._check_has_residual(residual)
    check_tensors(input, state, epilogue)
    if torch.compiler.is_compiling():  # Tracing runs the operators' checks before any collective.
        return
    # An empty batch meets all the checks of the plain layer, and changes nothing.
    uncounted = state._replace(momentum=state.momentum or 0.0, counter=None)
    with torch.no_grad():
        addend = None if residual is None else residual[:0]
        normalize(input[:0], uncounted, Epilogue(addend, activation, slope))


def _warn_peers(layer: FusedBatchNorm, input: object, peers: Peers) -> None:
    """Else they would take this rank's next collective, of another layer or batch, for this one."""
    tensors = (t for t in (layer.weight, layer.running_mean, input) if isinstance(t, Tensor))
    device = next(tensors, torch.empty(0)).device
    with contextlib.suppress(RuntimeError):  # The caller's own error says more.
        exchange.report_failure(layer.num_features, device, peers)


def _is_at_hand(value: Tensor) -> bool:
    """Whether reading `value` neither waits for a device nor breaks a graph."""
    return value.is_cpu and not torch.compiler.is_compiling()


def _check_count(count: Tensor, accepted: Tensor, input: Tensor, masked: bool) -> None:
    if not _is_at_hand(count):
        torch_private.assert_async(accepted, _PEER_FAILED)
    elif (value := count.item()) == 1 and not masked:
        raise ValueError(
            "Expected more than 1 value per channel over all ranks when training, "
            f"got input size {input.shape} on this one"
        )
    elif not value >= 0:
        raise RuntimeError(_PEER_FAILED)


def _merge_and_update(rows: Tensor, state: State) -> batch_norm_ops.Merged:
    """Leaves the running statistics alone if a rank has failed, or all hold under two values."""
    if batch_norm_ops.can_merge(rows, state):
        return batch_norm_ops.merge(rows, state)
    stats, count = reference.merge(rows)
    count_batch(state, stats, count)
    return batch_norm_ops.Merged(stats, count, count >= 0)
