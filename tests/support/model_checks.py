"""Compares whole models with their stock twins."""

import copy

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_dnnl_norm as dn

from support.compiling import GROUP_OPERATORS


def randomize(model):
    """Gives every norm values under which a skipped or misplaced layer shows."""
    with torch.no_grad():
        for module in model.modules():
            if hasattr(module, "running_var") or isinstance(module, torch.nn.GroupNorm):
                for name in ("weight", "bias", "running_mean", "running_var"):
                    if (tensor := getattr(module, name, None)) is not None:
                        tensor.uniform_(
                            *((0.5, 1.5) if name in ("weight", "running_var") else (-1, 1))
                        )
    return model


def pair(model):
    """`model` in float64, and a converted copy."""
    return randomize(model.double()), dn.convert(copy.deepcopy(model))


def step(model, x):
    """The outputs, gradients and state after one forward and backward."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().clone().requires_grad_()
    outputs = tree_leaves(model(x))
    sum(y.sin().mean() for y in outputs if y.requires_grad).backward()
    return outputs, x.grad, [p.grad for p in model.parameters()], [*model.buffers()]


def assert_same_step(stock, ours, x):
    assert_close(step(ours, x), step(stock, x))


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "dnnl_norm" and "backward" not in func.name():
            named = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
            is_lrn = "lrn" in func.name()
            self.calls.append(
                "lrn" if is_lrn else (named["activation"], named["residual"] is not None)
            )
        return func(*args, **(kwargs or {}))


def fused_calls(model, *inputs):
    """The activation of each of our kernels that a forward runs, and whether it has a residual."""
    with _Recorder() as recorder:
        model(*inputs)
    return recorder.calls


def compiled_calls(model, *inputs, fullgraph=True):
    """The output under Dynamo, and what `fused_calls` gives for its graphs."""
    calls = []

    def backend(module, _):
        for node in (node for part in module.modules() for node in part.graph.nodes):
            if node.target is torch.ops.dnnl_norm.batch_norm.default:
                calls.append((node.args[8], node.args[10] is not None))
            elif node.target in GROUP_OPERATORS:
                calls.append((node.args[-6], node.args[-4] is not None))
        return module

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=fullgraph)(*inputs), calls
