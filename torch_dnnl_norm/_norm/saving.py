"""Which full-size tensors a fused call keeps for backward, beyond those that stock would.

Stock's activation saves its argument, and its product with a scale saves the norm's output. A fused
call makes neither of those tensors, so its backward rebuilds them from the norm's input and the
residual. But a program may overwrite any tensor that stock does not save. So whoever fuses a
program's calls must either know that no other code can reach such a tensor, or copy it, or fuse
less. The converter and the compile backend both ask here.

The small tensors are the operators' own concern: see csrc/ops/norm/keeping.h.
"""

from typing import NamedTuple

from torch import Tensor

from .._core.activations import FROM_RESULT, GATED, Activation


class Extras(NamedTuple):
    """What a fused call would keep, and stock would not."""

    input: bool
    residual: bool
    outweigh_stock: bool  # They are more tensors than fusing spares, so it would cost memory.


def needs_grad(*tensors: Tensor | None) -> bool:
    for tensor in tensors:  # noqa: SIM110 (A generator takes twice as long.)
        if tensor is not None and tensor.requires_grad:
            return True
    return False


def stock_saves_input(input: Tensor, weight: Tensor | None) -> bool:
    """For a stock norm. With only a bias to train it saves its input too, but never reads it."""
    return needs_grad(input, weight)


def rebuilds_argument(activation: Activation | None) -> bool:
    return activation is not None and activation not in GATED


def extras(
    activation: Activation | None,
    *,
    in_place: bool,
    has_residual: bool,
    scale_needs_grad: bool,
    stock_has_input: bool,
) -> Extras:
    """For a call that autograd records. `in_place` is how the program spelled its activation."""
    rebuilds = rebuilds_argument(activation)
    input = (rebuilds or scale_needs_grad) and not stock_has_input
    residual = rebuilds and has_residual
    stock_has_argument = rebuilds and not (in_place and activation in FROM_RESULT)
    spared = int(stock_has_argument) + int(scale_needs_grad)
    return Extras(input, residual, int(input) + int(residual) > spared)
