"""Stock PyTorch in float64, and the inputs and comparisons that the numerical tests share."""

import itertools
import math

import torch
import torch.nn.functional as F

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "leaky_relu": lambda z: F.leaky_relu(z, 0.01),
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "mish": F.mish,
    "elu": F.elu,
}
GATED = ["relu", "leaky_relu", "relu6"]
KINKS = {"relu": [0], "leaky_relu": [0], "relu6": [0, 6], "hardswish": [-3, 3]}
# As a fraction of the largest value. For the half types that is one rounding of the result.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.float32: 2e-6,
    torch.bfloat16: 2**-8 + 2e-6,
    torch.float16: 2**-11 + 2e-6,
}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = {"planar": torch.Tensor.contiguous, "channels_last": channels_last}


def scrambled(x, rng):
    """The same values in a random order of axes, perhaps with gaps and a storage offset."""
    order = rng.sample(range(x.dim()), x.dim())
    shape = [x.shape[axis] for axis in order]
    step, offset = rng.choice([1, 1, 1, 2]), rng.choice([0, 0, 1, 3])
    storage = x.new_zeros(offset + step * x.numel())
    view = storage[offset::step].view(shape).permute([order.index(a) for a in range(x.dim())])
    return view.copy_(x)


def exact(t, requires_grad=False):
    if t is None:
        return None
    return t.detach().to("cpu", torch.float64, copy=True).contiguous().requires_grad_(requires_grad)


def assert_near(actual, expected, tolerance=None, *, floor=0.0, what="value"):
    """Within `tolerance` of the largest expected value, or of `floor` if that is larger."""
    assert actual.shape == expected.shape, what
    tolerance = tolerance or TOLERANCE[actual.dtype]
    if actual.numel():
        error = (exact(actual) - exact(expected)).abs().max().item()
        limit = tolerance * max(expected.abs().max().item(), floor)
        assert error <= limit, f"{what} is off by {error:.3g}, more than {limit:.3g}"


def away_from_kinks(grad, z, activation):
    """Zeroes the gradient where rounding could put `z` on the other side of a kink."""
    for kink in KINKS.get(activation, []):
        grad = grad.masked_fill(((z - kink).abs() < 1e-4).to(grad.device), 0)
    return grad


def lrn(x, size, alpha=1e-4, beta=0.75, k=1.0, within=False, convention="torch"):
    """The definition, term by term."""
    before = size // 2 if convention == "torch" else (size - 1) // 2
    after = size // 2 if convention == "onnx" else (size - 1) // 2
    axes = range(2, x.dim()) if within else [1]
    padding, windows = [0, 0] * x.dim(), []
    for axis in axes:
        # Any term from further away would be all padding.
        reach = min(before, x.shape[axis]), min(after, x.shape[axis])
        padding[2 * (x.dim() - 1 - axis) : 2 * (x.dim() - axis)] = reach
        windows.append(range(sum(reach) + 1))
    padded, total = F.pad(x * x, padding), 0
    for starts in itertools.product(*windows):
        term = padded
        for axis, start in zip(axes, starts, strict=True):
            term = term.narrow(axis, start, x.shape[axis])
        total = total + term
    return x * (k + alpha / math.pow(size, len(axes)) * total) ** -beta
