"""A call that has been recorded, so that backward can make it again with the same bits."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda, cudnn, mkldnn

from .._norm import ops
from .._norm.epilogue import Epilogue

_PRECISIONS = (mkldnn, "conv"), (mkldnn, "matmul"), (cudnn, "conv"), (cuda, "matmul")
# What chooses a convolution's algorithm and precision, for the whole process.
_FLAGS = (
    *((mkldnn, "enabled"), (cudnn, "enabled"), (cudnn, "benchmark"), (cudnn, "deterministic")),
    *((getattr(backend, name), "fp32_precision") for backend, name in _PRECISIONS),
)


class Conditions(NamedTuple):
    """What a stock operator's bits depend on, beside its arguments."""

    device_type: str
    autocast: torch.dtype | None
    threads: int
    flags: tuple[Any, ...]

    @classmethod
    def now(cls, device_type: str, convolves: bool) -> "Conditions":
        is_cast = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if is_cast else None
        flags = tuple(getattr(*each) for each in _FLAGS) if convolves else ()
        return cls(device_type, dtype, torch.get_num_threads(), flags)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Sets only what differs, which is seldom anything but autocast."""
        now = self.now(self.device_type, bool(self.flags))
        with contextlib.ExitStack() as stack:
            if self.autocast or now.autocast:
                enabled = self.autocast is not None
                stack.enter_context(torch.autocast(self.device_type, self.autocast, enabled, False))
            if self.threads != now.threads:
                stack.callback(torch.set_num_threads, now.threads)
                torch.set_num_threads(self.threads)
            for flag, then, current in zip(_FLAGS, self.flags, now.flags, strict=False):
                if then != current:
                    stack.callback(setattr, *flag, current)
                    setattr(*flag, then)
            yield


class Call:
    """A call whose tensors have been taken out. They are listed in `tensors` for its recorder."""

    conditions: Conditions | None = None
    is_in_place = False

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]):
        self.function, self.names = function, tuple(kwargs)
        self.arguments = [list(v) if type(v) is list else v for v in (*args, *kwargs.values())]
        self.places: list[tuple[int, int | None]] = []
        for index, value in enumerate(self.arguments):
            if isinstance(value, Tensor):
                tensors.append(value)
                self.arguments[index] = None
                self.places.append((index, None))
            elif type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
                tensors += value
                self.arguments[index] = [None] * len(value)
                self.places += [(index, place) for place in range(len(value))]
        self.recorded = [getattr(tensor, "requires_grad", False) for tensor in tensors]

    def __call__(self, tensors: list[Tensor]) -> Tensor:
        if self.is_in_place:
            tensors[0] = tensors[0].clone()
        if self.conditions is None:
            return self._run(tensors)
        with self.conditions.restored():
            if not self.conditions.flags:
                return self._run(tensors)
            # A convolution picks its algorithm by whether it is recorded.
            tensors = [
                t.detach().requires_grad_(r) for t, r in zip(tensors, self.recorded, strict=True)
            ]
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_drop, _drop):
                return self._run(tensors).detach()

    def _run(self, tensors: list[Tensor]) -> Tensor:
        values = [list(value) if type(value) is list else value for value in self.arguments]
        for (index, place), tensor in zip(self.places, tensors, strict=True):
            if place is None:
                values[index] = tensor
            else:
                values[index][place] = tensor
        count = len(values) - len(self.names)
        return self.function(*values[:count], **dict(zip(self.names, values[count:], strict=True)))


def _drop(_: Any) -> Any:
    return None


def call_of_norm(
    input: Tensor, stats: Tensor, transform: ops.Transform, tensors: list[Tensor]
) -> Call:
    weight, bias, eps, epilogue, mask, group_size = transform
    arguments = input, *epilogue, weight, bias, eps, mask, group_size
    return Call(partial(_apply_norm, stats), arguments, {}, tensors)


def _apply_norm(stats: Tensor, input: Tensor, residual: Tensor | None, *rest: Any) -> Tensor:
    activation, slope, weight, bias, eps, mask, group_size = rest
    residual = None if residual is None else residual.to(input.dtype)
    slope = slope.flatten() if isinstance(slope, Tensor) else slope
    if not group_size:  # BatchNorm takes any shape that has a value for each channel.
        weight, bias = (None if each is None else each.flatten() for each in (weight, bias))
    epilogue = Epilogue(residual, activation, slope)
    transform = ops.Transform(weight, bias, eps, epilogue, mask, group_size)
    return ops.forward(input, stats[0], stats[1], transform, for_backward=False).output
