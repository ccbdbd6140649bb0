"""Compares one GroupNorm or InstanceNorm call, forward and backward, with its definition."""

import torch
import torch.nn.functional as F

from torch_dnnl_norm.functional import group_norm, instance_norm

from support.oracle import ACTIVATIONS, LAYOUTS, assert_near, away_from_kinks, exact

OPTIONAL = ("weight", "bias", "sample_scale", "sample_shift", "residual")


def definition(x, groups, activation=None, eps=1e-5, **given):
    """The activation's argument and the result. Stock's own loses digits at a large mean."""

    def spread(values):
        return values.reshape(-1, x.shape[1], *[1] * (x.dim() - 2))

    grouped = x.reshape(len(x), groups, -1)
    variance, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
    z = ((grouped - mean) / (variance + eps).sqrt()).view(x.shape)
    for name in OPTIONAL[:4]:
        if given.get(name) is not None:
            is_factor = name in ("weight", "sample_scale")
            z = z * spread(given[name]) if is_factor else z + spread(given[name])
    z = z if given.get("residual") is None else z + given["residual"]
    if activation == "prelu":
        return z, F.prelu(z, given["negative_slope"])
    return z, ACTIVATIONS[activation](z)


def check_group_norm(
    device,
    shape,
    groups,
    dtype=torch.float32,
    layout=LAYOUTS["planar"],
    *,
    activation=None,
    present=("weight", "bias"),
    frozen=(),
    other_layout=None,
    mean=0.5,
    deviation=1.0,
):
    """`groups` is None for InstanceNorm. Compares the output and every gradient."""
    other_layout, wide = other_layout or layout, torch.promote_types(dtype, torch.float32)

    def full(arrange, offset=0.0, scale=1.0):
        return arrange((torch.randn(shape, dtype=torch.float64) * scale + offset).to(device, dtype))

    makers = {
        "weight": lambda: (2 * torch.randn(shape[1])).to(device, wide),
        "bias": lambda: (torch.randn(shape[1]) + 1).to(device, wide),
        "sample_scale": lambda: torch.randn(shape[:2]).to(device, wide),
        "sample_shift": lambda: torch.randn(*shape[:2], 1, 1).to(device, wide),
        "residual": lambda: full(other_layout),
    }
    ours = {"x": full(layout, mean, deviation)} | {name: makers[name]() for name in present}
    if activation == "prelu":
        ours["negative_slope"] = torch.rand(shape[1]).to(device, wide)
    trained = [name for name in ours if name not in frozen]
    for name in trained:
        ours[name].requires_grad_()
    stock = {name: exact(t, name in trained) for name, t in ours.items()}

    x, keywords = ours["x"], {name: t for name, t in ours.items() if name != "x"}
    if groups is None:
        y = instance_norm(x, activation=activation, **keywords)
    else:
        y = group_norm(x, groups, activation=activation, **keywords)
    groups = groups or shape[1]
    z, expected = definition(groups=groups, activation=activation, **stock)
    assert y.dtype == dtype
    if torch.ops.aten.is_non_overlapping_and_dense(x):
        assert y.stride() == x.stride()
    assert_near(y, expected, floor=z.abs().max().item(), what="output")
    if not trained:
        return

    kinked = "relu" if activation == "prelu" else activation
    grad = other_layout(away_from_kinks(full(torch.clone), z, kinked))
    y.backward(grad)
    expected.backward(exact(grad))
    # Where a gradient cancels, rounding still goes with the size of the terms in it.
    spread = stock["x"].reshape(shape[0], groups, -1).var(2, correction=0).min()
    gain = [stock[name].abs().max().item() for name in ("weight", "sample_scale") if name in stock]
    gain = torch.tensor([1.0, *gain]).clamp(min=1).prod().item()
    floors = {"x": gain * (spread + 1e-5).rsqrt().item(), "residual": 1}
    for name in trained:
        floor = floors.get(name, gain * (z.numel() / ours[name].numel()) ** 0.5)
        assert ours[name].grad.dtype == ours[name].dtype
        assert_near(ours[name].grad, stock[name].grad, floor=floor, what=f"{name}.grad")
