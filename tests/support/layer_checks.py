"""Compares one call of a layer, forward and backward, with the oracle."""

import functools

import torch
import torch.nn.functional as F

from torch_dnnl_norm import Algorithm
from torch_dnnl_norm.functional import batch_norm, local_response_norm

from support import oracle
from support.oracle import ACTIVATIONS, LAYOUTS, assert_near, away_from_kinks, exact


def check_batch_norm(
    device,
    shape,
    dtype=torch.float32,
    layout=LAYOUTS["planar"],
    *,
    activation=None,
    residual=False,
    training=True,
    other_layout=None,
    parameter_dtype=None,
    present=("weight", "bias"),
    trained=("x", "weight", "bias", "residual"),
    mean=0.5,
):
    """Compares the output, the running statistics and every gradient."""
    other_layout = other_layout or layout
    wide = torch.float64 if dtype == torch.float64 else torch.float32

    def per_channel(values):
        return values.to(device, parameter_dtype or wide)

    def full(arrange, offset=0.0):
        return arrange((torch.randn(shape, dtype=torch.float64) + offset).to(device, dtype))

    ours = {
        "x": full(layout, mean),
        "weight": per_channel(2 * torch.randn(shape[1])) if "weight" in present else None,
        "bias": per_channel(torch.randn(shape[1]) + 1) if "bias" in present else None,
        "residual": full(other_layout) if residual else None,
    }
    trained = [name for name in trained if ours[name] is not None]
    for name in trained:
        ours[name].requires_grad_()
    running = [per_channel(torch.randn(shape[1]) + mean), per_channel(torch.rand(shape[1]) + 0.5)]
    axes = [0, *range(2, len(shape))]
    if training:  # Errors are judged against the result, so its two terms must not cancel.
        running[0].copysign_(exact(ours["x"]).sum(axes).sign().to(running[0]))
    stock = {name: exact(t, name in trained) for name, t in ours.items()}
    stock_running = [exact(t) for t in running]

    y = batch_norm(
        *(ours["x"], *running, ours["weight"], ours["bias"], training),
        activation=activation,
        residual=ours["residual"],
    )
    z = F.batch_norm(stock["x"], *stock_running, stock["weight"], stock["bias"], training)
    z = z + stock["residual"] if residual else z
    expected = ACTIVATIONS[activation](z)
    assert y.dtype == dtype
    assert_near(y, expected, floor=z.abs().max().item(), what="output")
    for actual, wanted in zip(running, stock_running, strict=True):
        assert_near(actual, wanted, what="running statistic")
    if not trained:
        return

    grad = other_layout(away_from_kinks(full(torch.clone), z, activation))
    y.backward(grad)
    expected.backward(exact(grad))
    # Where a gradient cancels, rounding still goes with the size of the terms in it.
    spread = stock["x"].var(axes, correction=0) if training else stock_running[1]
    scale = (spread + 1e-5).rsqrt() * (stock["weight"].abs() if "weight" in present else 1)
    terms = (z.numel() / shape[1]) ** 0.5
    floors = {"x": scale.max().item(), "weight": terms, "bias": terms, "residual": 1}
    for name in trained:
        assert ours[name].grad.dtype == ours[name].dtype
        assert_near(ours[name].grad, stock[name].grad, floor=floors[name], what=f"{name}.grad")


def batch_variance(x):
    wide = {"dtype": torch.promote_types(x.dtype, torch.float32), "device": x.device}
    mean, variance = torch.zeros(2, x.shape[1], **wide)
    return batch_norm(x, mean, variance, training=True, momentum=1.0), variance


def lrn(x, size, alpha=1e-4, beta=0.75, k=1.0, within=False, convention="torch"):
    algorithm = Algorithm.LRN_WITHIN_CHANNEL if within else Algorithm.LRN_ACROSS_CHANNELS
    return local_response_norm(x, size, alpha, beta, k, algorithm=algorithm, convention=convention)


def check_lrn(device, shape, dtype, layout, *settings):
    x = layout((2 * torch.randn(shape)).to(device, dtype)).requires_grad_()
    grad, stock_x = layout(torch.randn(shape).to(device, dtype)), exact(x, True)
    y, expected = lrn(x, *settings), oracle.lrn(stock_x, *settings)
    assert y.dtype == dtype
    assert_near(y, expected, what="output")
    y.backward(grad)
    expected.backward(exact(grad))
    # The gradient is a difference, and rounding goes with the size of its first term.
    floor = (exact(grad) * expected / stock_x).nan_to_num().abs().max().item()
    assert_near(x.grad, stock_x.grad, floor=floor, what="gradient")


def saved_bytes(function):
    """What save_on_cpu would get. A hook of the test's own would not be trusted with everything."""
    sizes, hooks = [], torch.autograd.graph.save_on_cpu()
    hooks.pack_hook = functools.wraps(hooks.pack_hook)(lambda t: sizes.append(t.nbytes))
    with hooks:
        function()
    return sum(sizes)
