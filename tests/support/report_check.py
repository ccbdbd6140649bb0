"""Holds what `report` says without inputs to how a model's norms really ran."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

import torch_dnnl_norm as dn

NORMS = F.batch_norm, F.group_norm, F.instance_norm


class Call(NamedTuple):
    """A norm that ran on our kernels."""

    key: int | None
    activation: str | None
    residual: bool
    overwrote: bool


def key_of(norm):
    """The same for a layer and for the state of its calls. None if no tensor tells it apart."""
    tensor = getattr(norm, "running_mean", None) if norm.weight is None else norm.weight
    return None if tensor is None else id(tensor)


@contextlib.contextmanager
def recording():
    """Lists how the norms ran, without a dispatch mode, which would stop overwriting."""
    calls, pending = [], dn._convert.running.pending

    def recorded(module):
        normalize = module.normalize

        def run(x, state, epilogue, *rest):
            output = normalize(x, state, epilogue, *rest)
            adds = epilogue.residual is not None
            calls.append(Call(key_of(state), epilogue.activation, adds, output is x))
            return output

        return mock.patch.object(module, "normalize", run)

    run = pending.Norm.run

    def run_with_activation(norm, activation, slope):
        """A report tells of a call without gradients. With them, stock may have to activate."""
        count, output = len(calls), run(norm, activation, slope)
        calls[count:] = [call._replace(activation=activation) for call in calls[count:]]
        return output

    taken_in = mock.patch.object(pending.Norm, "run", run_with_activation)
    with recorded(pending), recorded(pending.group_norm), taken_in:
        yield calls


def decided_rows(report, model, calls):
    """Each row that is not unknown, and whether `calls` bear it out."""
    for row in report:
        key = key_of(model.get_submodule(row.name))
        ran = {(call.activation, call.residual) for call in calls if call.key == key}
        if key is None or "unknown" in (row.reason or ""):
            continue
        if ran:  # Of a layer's several calls, a row tells of one with an activation, if any.
            best = {call for call in ran if call[0]} or ran
            yield row, row.converted and (row.activation, row.residual) in best
        else:
            yield row, not row.converted


class StockNorms(torch.overrides.TorchFunctionMode):
    """Finds which stock norms run, and which have a broadcast or expanded tensor added.

    Without inputs, `report` is documented to take a residual to fit the norm's output.
    """

    def __init__(self):
        super().__init__()
        self.outputs, self.broadcast = [], set()

    def has_run(self, key):
        return any(key == other for _, other in self.outputs)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in NORMS:
            weight = kwargs["weight"]
            self.outputs.append(
                (result, id(args[-2] if weight is None and len(args) > 2 else weight))
            )
        elif function.__name__.strip("_") in ("add", "iadd", "radd", "mul"):
            first, second = (*args, *(kwargs or {}).values())[:2]
            keys = {key for output, key in self.outputs if output is first or output is second}
            self.outputs += [(result, key) for key in keys]
            if getattr(first, "shape", None) != getattr(second, "shape", ()) or 0 in first.stride():
                self.broadcast |= keys
        return result
