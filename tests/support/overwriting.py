"""Overwrites, before backward, every tensor that stock's autograd has not saved.

A program is free to do that, so our gradients must still be stock's:

    def forward(wrap):
        model, x = build(), torch.randn(2, 4, 3, 3)
        return step_of(model, wrap(model)(x), x=x)

    check(lambda: forward(lambda model: model), lambda: forward(dn.convert))

Each forward runs several times, from one seed, and must make its tensors anew each time.
"""

import ctypes
from dataclasses import dataclass

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

_GARBAGE = 0xFF  # In every byte, it makes a NaN of each floating-point type.


def _bytes_of(tensor):
    """All of the tensor's storage, with the tensor's version counter."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((count,), (1,), 0).view(torch.uint8)


def _through_pointer(tensor):
    storage = tensor.untyped_storage()
    ctypes.memset(storage.data_ptr(), _GARBAGE, storage.nbytes())


# Autograd sees only the first. NumPy and the pointer need a tensor on the CPU.
ROUTES = {
    "in place": lambda tensor: _bytes_of(tensor).fill_(_GARBAGE),
    ".data": lambda tensor: _bytes_of(tensor.data).fill_(_GARBAGE),
    "NumPy": lambda tensor: _bytes_of(tensor).numpy().fill(_GARBAGE),
    "DLPack": lambda tensor: torch.from_dlpack(_bytes_of(tensor)).fill_(_GARBAGE),
    "pointer": _through_pointer,
}


@dataclass
class Step:
    """What a forward leaves behind. Stock's and ours must give their tensors the same names."""

    outputs: list  # Backward starts from those that require grad.
    reachable: dict  # Each tensor that the program could write to. Leaves get a gradient.


def step_of(model, outputs, **others):
    """Reaches the outputs, `others`, and the parameters and buffers of `model`, if there is one."""
    outputs = [each for each in tree_leaves(outputs) if isinstance(each, torch.Tensor)]
    reachable = {f"output {index}": each for index, each in enumerate(outputs)} | others
    if model is not None:
        reachable |= dict(model.named_parameters()) | dict(model.named_buffers())
    return Step(outputs, reachable)


def _run(forward):
    torch.manual_seed(0)
    return forward()


def unsaved(forward):
    """The names of the reachable tensors that share no storage with what autograd saves."""
    saved = set()

    def pack(tensor):
        saved.add(tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        step = _run(forward)
    return {name for name, each in step.reachable.items() if each.untyped_storage() not in saved}


def gradients(forward, names=(), route="in place", create_graph=False):
    """Those of the reachable leaves, with the tensors of these names overwritten before backward.

    With `create_graph`, they are the gradients of a penalty on the first gradients.
    """
    step = _run(forward)
    leaves = {n: each for n, each in step.reachable.items() if each.is_leaf and each.requires_grad}
    generator = torch.Generator().manual_seed(0)
    losses = [
        (output * torch.randn(output.shape, generator=generator).to(output)).sum()
        for output in step.outputs
        if output.requires_grad
    ]
    for name in sorted(names):
        ROUTES[route](step.reachable[name])

    def differentiate(roots, **options):
        if not (roots and leaves):
            return [torch.zeros_like(each) for each in leaves.values()]
        return torch.autograd.grad(roots, [*leaves.values()], materialize_grads=True, **options)

    found = differentiate(losses, create_graph=create_graph)
    if create_graph:
        found = differentiate([each.square().sum() for each in found if each.requires_grad])
    return dict(zip(leaves, found, strict=True))


def check(stock, ours, *, also=(), routes=ROUTES, compare=assert_close, create_graph=False):
    """Holds the gradients of the forward `ours` to those of `stock`. Returns the names overwritten.

    Args:
        also: Other forms of stock, such as a compiled one, whose saved tensors are spared too.
        compare: Takes our gradient and stock's, and raises AssertionError if they differ.
    """
    names = set.intersection(*map(unsaved, (stock, *also)))
    expected = gradients(stock, names, create_graph=create_graph)
    for route in routes:
        try:
            actual = gradients(ours, names, route, create_graph)
            assert actual.keys() == expected.keys()
            for name, gradient in expected.items():
                compare(actual[name], gradient)
        except (AssertionError, RuntimeError) as error:
            raise AssertionError(f"after overwriting {sorted(names)} ({route}): {error}") from error
    return names
