"""Compares a masked call with stock BatchNorm in float64 on the packed positions."""

import torch
import torch.nn.functional as F

from torch_dnnl_norm.functional import batch_norm

from support.oracle import ACTIVATIONS, LAYOUTS, assert_near, away_from_kinks, exact


def pack(t, mask):
    return t.movedim(1, -1)[mask]


def scatter(rows, mask):
    return rows.new_zeros(*mask.shape, rows.shape[1]).index_put((mask,), rows).movedim(-1, 1)


def random_mask(shape, kind="scattered"):
    """For an input of `shape`. At least two positions count."""
    mask = torch.rand(shape[0], *shape[2:]) < 0.6
    if kind == "padded" and len(shape) > 2:
        lengths = torch.randint(shape[-1] + 1, (*mask.shape[:-1], 1))
        mask = torch.arange(shape[-1]) < lengths
    mask.view(-1)[[mask.numel() // 2 - 1, -1]] = True
    return mask


def poisoned(t, mask):
    """NaN and infinities wherever a position does not count."""
    junk = torch.tensor([torch.nan, torch.inf, -torch.inf])[torch.randint(3, t.shape)]
    return torch.where(mask.unsqueeze(1), t, junk.to(t.dtype))


def check_masked(
    device,
    shape,
    dtype=torch.float32,
    layout=LAYOUTS["planar"],
    *,
    kind="scattered",
    activation=None,
    residual=False,
    training=True,
    trained=("x", "weight", "bias", "residual"),
    mean=0.5,
    run=batch_norm,
):
    """Compares the output, the running statistics and every gradient."""
    mask, wide = random_mask(shape, kind), torch.promote_types(dtype, torch.float32)

    def full(values):
        return layout(poisoned(values, mask).to(device, dtype))

    vectors = (torch.randn(4, shape[1]) + 1).to(device, wide)
    running = [vectors[0] + mean, vectors[1].abs() + 0.5]
    ours = {"x": full(torch.randn(shape, dtype=torch.float64) + mean)}
    ours |= {"weight": 2 * vectors[2], "bias": vectors[3].clone()}
    ours["residual"] = full(torch.randn(shape)) if residual else None
    trained = [name for name in trained if ours[name] is not None]
    for name in trained:
        ours[name].requires_grad_()
    stock = {name: exact(t, name in trained) for name, t in ours.items()}
    stock_running = [exact(t) for t in running]

    y = run(
        *(ours["x"], *running, ours["weight"], ours["bias"], training),
        activation=activation,
        residual=ours["residual"],
        mask=mask.to(device),
    )
    rows = pack(stock["x"], mask)
    z = F.batch_norm(rows, *stock_running, stock["weight"], stock["bias"], training)
    z = z + pack(stock["residual"], mask) if residual else z
    expected = scatter(ACTIVATIONS[activation](z), mask)
    assert y.dtype == dtype and not pack(y.cpu(), ~mask).any()
    assert_near(y, expected, floor=z.abs().max().item(), what="output")
    for actual, wanted in zip(running, stock_running, strict=True):
        assert_near(actual, wanted, floor=1, what="running statistic")

    grad = full(away_from_kinks(torch.randn(shape), scatter(z, mask), activation))
    y.backward(grad)
    expected.backward(exact(grad))
    # Where a gradient cancels, rounding still goes with the size of the terms in it.
    spread = rows.var(0, correction=0) if training else stock_running[1]
    scale, terms = (spread + 1e-5).rsqrt() * stock["weight"].abs(), len(rows) ** 0.5
    floors = {"x": scale.max().item(), "weight": terms, "bias": terms, "residual": 1}
    for name in trained:
        assert_near(ours[name].grad, stock[name].grad, floor=floors[name], what=f"{name}.grad")
        assert ours[name].dim() == 1 or not pack(ours[name].grad.cpu(), ~mask).any()
