"""Writes a BatchNorm layer into a torch.fx graph as standard operators."""

import operator
from typing import Any

from torch import nn
from torch.fx import Proxy

from .._core import torch_private
from .._core.torch_private import BatchNormBase
from .._norm.epilogue import NO_EPILOGUE, Epilogue
from .._norm.fx import attribute, or_else, path_of
from . import reference
from .state import is_frozen, state_of


def trace_masked(layer: nn.Module, input: Proxy, epilogue: Epilogue, mask: Any) -> Any:
    """The graph calls this very layer. None if it is the traced module, and so takes no mask."""
    create = input.tracer.create_proxy
    if path := path_of(layer, input):
        return create("call_module", path, (input, epilogue.residual), {"mask": mask})
    absent = create("call_function", operator.is_, (mask, None), {})
    problem = "torch.fx can trace a mask only for a layer that is part of another module"
    create("call_function", torch_private.traceable_assert, (absent, problem), {})
    return None


def trace_layer(
    layer: BatchNormBase, input: Any, epilogue: Epilogue = NO_EPILOGUE, frozen: bool = False
) -> Any:
    """The graph reads the layer's mode and buffers when it runs, not now."""
    create = input.tracer.create_proxy
    in_training, in_eval = state_of(layer, not (frozen or is_frozen(layer))), state_of(layer, False)
    mean, var, counter = (
        attribute(layer, name, input)
        for name in ("running_mean", "running_var", "num_batches_tracked")
    )
    training = (
        attribute(layer, "training", input)
        if in_training.training > in_eval.training
        else in_eval.training
    )
    momentum: Any = 0.0 if in_training.running_mean is None else in_training.momentum
    if in_training.counter is not None:
        count = create("call_method", "add_", (counter, training * 1), {})
        if momentum is None:
            momentum = 1.0 / count.clamp(min=1).item()
        else:  # Dead-code elimination would drop a count that nothing reads.
            momentum = create("call_function", operator.getitem, ((momentum, count), 0), {})
    residual, activation, slope = epilogue
    residual = or_else(residual, lambda: input.new_zeros(()))
    return reference.batch_norm(
        input, mean, var, in_eval.weight, in_eval.bias, training, momentum, layer.eps, residual,
        activation, slope,
    )  # fmt: skip
