"""Watches the calls within a block, to learn how tensors are made and when they are written."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core import torch_private
from .._core.torch_private import never_compiled_alone
from .._norm.observer import current_observer
from .compiling import Marking
from .operators import CHEAP, CONVOLUTIONS, POINTER, Cheap, tensors_in, written
from .packing import Packer
from .policy import is_cheap_convolution
from .recipes import Call, Conditions
from .saved import is_plain


class Watching(Marking):
    def __init__(self, convolutions: bool, packer: Packer) -> None:
        super().__init__(convolutions)
        self.packer = packer

    @never_compiled_alone
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return super().__torch_function__(function, types, args, kwargs)
        kwargs, packer = kwargs or {}, self.packer
        if packer.is_busy:
            return function(*args, **kwargs)
        targets, cheap = written(function, args, kwargs), CHEAP.get(function)
        if cheap is not None and "out" not in kwargs and self._may_offer():
            return self._call_cheap(cheap, function, args, kwargs, targets)
        for target in targets:
            packer.before_write(target)
        if function is POINTER:
            packer.before_exposure(args[0])
        return function(*args, **kwargs)

    def _may_offer(self) -> bool:
        """Another mode may change a result, and would not be there for its rebuild."""
        if not torch.is_grad_enabled() or current_observer() is not self.packer:
            return False
        harmless = torch_private.DefaultDeviceMode, Marking
        is_alone = all(isinstance(mode, harmless) for mode in torch_private.function_modes())
        return is_alone and torch_private.dispatch_modes() == 0

    def _call_cheap(
        self, cheap: Cheap, function: Any, args: Any, kwargs: dict[str, Any], targets: list[Tensor]
    ) -> Any:
        packer, overwritten = self.packer, None
        if targets:
            # An operand on the same memory would be saved before the write, and settled after it.
            if args and args[0] is targets[0] and not _is_read_too(args, kwargs):
                overwritten = packer.operand(args[0])
            packer.before_write(targets[0])
            if overwritten is None:
                return function(*args, **kwargs)
        if cheap in CONVOLUTIONS and args:
            args = (self._cast_as_autocast_would(args[0]), *args[1:])
        unsettled = packer.unsettled = []
        try:
            output = function(*args, **kwargs)
            is_activation = is_plain(output) and output.requires_grad and output.dim() > 1
            if is_activation and self._is_worth(cheap, args, output):
                tensors: list[Tensor] = []
                call = Call(function, args, kwargs, tensors)
                call.is_in_place = overwritten is not None
                call.conditions = Conditions.now(output.device.type, cheap in CONVOLUTIONS)
                joins = cheap is Cheap.CONCATENATION
                packer.note(output, call, tensors, joins=joins, overwritten=overwritten)
            return output
        finally:
            packer.unsettled = None
            for slot, tensor in unsettled:
                packer.settle(slot, tensor)

    def _is_worth(self, cheap: Cheap, args: Sequence[Any], output: Tensor) -> bool:
        if cheap not in CONVOLUTIONS:
            return True
        if not (self.convolutions and len(args) > 1 and args[1].dim() > 1 and args[1].numel()):
            return False
        x, weight = args[:2]
        # The weight's first axis is the output's channels, or the input's if it is transposed.
        count = (output if cheap is Cheap.CONVOLUTION else x).numel()
        return is_cheap_convolution(x.numel(), output.numel(), count * math.prod(weight.shape[1:]))

    def _cast_as_autocast_would(self, x: Any) -> Any:
        """The convolution saves the cast, which this way has a recipe."""
        if not is_plain(x) or not torch.is_autocast_enabled(device_type := x.device.type):
            return x
        if x.is_leaf or x.dtype != torch.float32:
            return x
        arguments = x, torch.get_autocast_dtype(device_type)
        return self._call_cheap(Cheap.PLAIN, Tensor.to, arguments, {}, [])


def _is_read_too(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    others = tensors_in([*args[1:], *kwargs.values()])
    return any(torch_private.shares_memory(other, args[0]) for other in others)
