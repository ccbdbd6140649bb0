"""Compares a device's kernels with stock PyTorch, on a few small inputs.

It looks for a kernel that is broken on some GPU or by some compiler, not for a lost last bit.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ._core.devices import CannotCheckNow
from ._core.enums import Algorithm
from ._kinds import BATCH_NORM, LRN, NORM_KINDS, NormKind

SWITCH = "DNNL_NORM_SELF_CHECK"
# As a fraction of the largest expected value.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_PLANAR, _LAST = torch.contiguous_format, torch.channels_last
# Both ways of walking a tensor, with cut packs, and with several blocks for a channel.
_SHAPES = {_PLANAR: (7, 3, 37, 37), _LAST: (23, 20, 7, 7)}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "silu": F.silu}


class Mismatch(Exception):
    """A kernel gave a wrong result."""


def find_problem(device: torch.device) -> str | None:
    """The warning that `device` deserves, if any."""
    check = try_launch if os.getenv(SWITCH) == "0" else compare_with_stock
    try:
        with _waiting_allowed():
            _in_a_new_thread(lambda: check(device))
    except torch.OutOfMemoryError:
        raise  # That says nothing about the kernels.
    except Mismatch as error:
        cause = f"{error}. Please report this. {SWITCH}=0 uses the kernels regardless"
    except RuntimeError as error:
        cause = str(error).removeprefix("torch_dnnl_norm: ")
    else:
        return None
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"torch_dnnl_norm's kernels fail on the {name}, so it runs stock PyTorch: {cause}"


def _in_a_new_thread(work: Callable[[], None]) -> None:
    """It is free of the caller's autocast, hooks, dispatch modes and tracers.

    An executor would refuse the work once the main thread has ended.
    """
    errors: list[Exception] = []

    def run() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run)
    try:
        thread.start()
    except RuntimeError as error:
        raise CannotCheckNow from error
    thread.join()
    if errors:
        raise errors[0]


@contextlib.contextmanager
def _waiting_allowed() -> Iterator[None]:
    """The check waits for the GPU, once, which a user may have told torch to treat as an error."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def try_launch(device: torch.device) -> None:
    """Raises if the kernels cannot run on `device` at all."""
    LRN.operator(torch.zeros(1, 1, 1, dtype=torch.float32, device=device), 1)


def compare_with_stock(device: torch.device) -> None:
    """Raises Mismatch at the first wrong result. It needs a thread in which no mode is active."""
    generator = torch.Generator().manual_seed(0)

    def random(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # The default tensor type reaches every thread, and may be on a GPU.
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    # Autograd's thread for this device may be the one that is waiting for us.
    with torch.autograd.set_multithreading_enabled(False):
        for dtype in _TOLERANCE:
            for layout, shape in _SHAPES.items():
                x, residual, grad = (
                    random(shape, dtype).contiguous(memory_format=layout) for _ in range(3)
                )
                vectors = random((4, shape[1]), torch.promote_types(dtype, torch.float32))
                _check_batch_norm(device, x + 1, residual, grad, vectors, "relu", True)
                if dtype == torch.float32:
                    _check_batch_norm(device, x, residual, grad, vectors, "silu", False)
                    _check_masked(device, x + 1, residual[:, 0] > 0, grad, vectors[2:])
                    for kind in NORM_KINDS:
                        _check_kind(kind, device, x[:2] + 1, grad[:2], vectors[2:])
                    _check_lrn_within_channels(device, x[:2], grad[:2])


def _copies(tensors: Sequence[Tensor], device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """For our kernels, and for stock on the CPU."""
    ours = [tensor.to(device, copy=True) for tensor in tensors]
    return ours, [tensor.to(torch.float64, copy=True) for tensor in tensors]


def _leaves(tensors: Sequence[Tensor], device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """The same, as tensors that require grad."""
    ours, stock = _copies(tensors, device)
    return [each.requires_grad_() for each in ours], [each.requires_grad_() for each in stock]


def _check_batch_norm(
    device: torch.device,
    x: Tensor,
    residual: Tensor,
    grad: Tensor,
    vectors: Tensor,
    activation: str,
    training: bool,
) -> None:
    mean, var, weight, bias = vectors
    our_statistics, stock_statistics = _copies([mean, var.abs() + 0.5], device)
    ours, stock = _leaves([x, weight, bias, residual], device)

    x, weight, bias, residual = stock
    mean, var = stock_statistics
    z = F.batch_norm(x, mean, var, weight, bias, training) + residual
    expected = _ACTIVATIONS[activation](z)
    x, weight, bias, residual = ours
    settings = {"training": training, "activation": activation, "residual": residual}
    actual = BATCH_NORM.operator(x, *our_statistics, weight, bias, **settings)
    grad = grad * (z.abs() > 1e-3)  # Rounding may put the others on either side of the kink.
    _compare(
        f"BatchNorm in {x.dtype}",
        [actual, *our_statistics, *_gradients(actual, ours, grad)],
        [expected, *stock_statistics, *_gradients(expected, stock, grad)],
    )


def _check_masked(
    device: torch.device, x: Tensor, mask: Tensor, grad: Tensor, parameters: Tensor
) -> None:
    def packed(tensor: Tensor) -> Tensor:
        return tensor.movedim(1, -1)[mask]

    ours, stock = _leaves([x, *parameters], device)
    expected = F.silu(F.batch_norm(packed(stock[0]), None, None, stock[1], stock[2], True))
    settings = {"training": True, "activation": "silu", "mask": mask.to(device)}
    actual = BATCH_NORM.operator(ours[0], None, None, *ours[1:], **settings)
    _compare(
        f"masked BatchNorm in {x.dtype}",
        [packed(actual.cpu()), *_gradients(actual, ours, grad)],
        [expected, *_gradients(expected, stock, packed(grad))],
    )


def _check_kind(
    kind: NormKind, device: torch.device, x: Tensor, grad: Tensor, parameters: Tensor
) -> None:
    """With all that the kind takes of a weight, a bias, a scale and SiLU."""
    tensors = {"input": x, "weight": parameters[0], "bias": parameters[1]}
    tensors = {name: each for name, each in tensors.items() if name in kind.defaults}
    if kind.takes_modulation:
        tensors["sample_scale"] = x[:, :, :1, :1]
    ours, stock = (
        dict(zip(tensors, leaves, strict=True)) for leaves in _leaves([*tensors.values()], device)
    )
    settings = kind.example(x.shape[1])
    expected = kind.function(**{n: t for n, t in stock.items() if n in kind.defaults}, **settings)
    if kind.takes_modulation:
        expected = expected * stock["sample_scale"]
    if kind.takes_epilogue:
        expected, settings = F.silu(expected), {**settings, "activation": "silu"}
    actual = kind.operator(**ours, **settings)
    _compare(
        f"{kind.name} in {x.dtype}",
        [actual, *_gradients(actual, [*ours.values()], grad)],
        [expected, *_gradients(expected, [*stock.values()], grad)],
    )


def _check_lrn_within_channels(device: torch.device, x: Tensor, grad: Tensor) -> None:
    """Stock has no function for it."""
    (ours,), (stock,) = _leaves([x], device)
    window = 3, 0.5, 0.75, 1.0, int(Algorithm.LRN_WITHIN_CHANNEL)
    actual = LRN.operator(ours, *window)
    expected = stock / (1 + 0.5 * F.avg_pool2d(stock * stock, 3, 1, 1)) ** 0.75
    _compare(
        f"LRN in {x.dtype}",
        [actual, *_gradients(actual, [ours], grad)],
        [expected, *_gradients(expected, [stock], grad)],
    )


def _gradients(output: Tensor, inputs: Sequence[Tensor], grad: Tensor) -> Sequence[Tensor]:
    # Given `grad` itself, autograd would import sympy, which takes longer than the whole check.
    return torch.autograd.grad((output * grad.to(output)).sum(), inputs)


def _compare(what: str, ours: Sequence[Tensor], stock: Sequence[Tensor]) -> None:
    for actual, expected in zip(ours, stock, strict=True):
        error = (actual.detach().cpu() - expected).abs().max()
        if not error <= _TOLERANCE[actual.dtype] * expected.abs().max():  # NaN fails too.
            raise Mismatch(f"{what} differs from stock PyTorch's")
