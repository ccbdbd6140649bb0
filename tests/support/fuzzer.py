"""Calls every operator with damaged arguments. Each must be right, or raise and change nothing.

All tensors are views of a few arenas, so a write to anywhere else in them shows.
"""

import argparse
import collections
import math
import random
import sys

import torch

import torch_dnnl_norm  # noqa: F401 (registers the operators)

from support import oracle

_NAMES = [n.split("::")[1] for n in torch._C._dispatch_get_all_op_names() if "dnnl_norm::" in n]
# One takes no tensor, and tests/recompute/test_compact.py has the bad calls of those that pack.
OPERATORS = sorted(name for name in _NAMES if name != "_norm_keeping" and "pack_" not in name)
FULL_SIZE = {"input", "residual", "output", "grad_output", "grad_input", "result"}
SLOT, SLOTS = 1024, 13
NONSENSE = {
    "eps": [-1.0, math.nan],
    "momentum": [math.nan, None],
    "slope": [math.inf, -2.0],
    "negative_slope": [math.nan, -2.0],
    "activation": ["tanh", "", "none"],
    "size": [0, -3, 2**62],
    "alpha": [math.inf, 0.0],
    "beta": [math.nan, 0.0],
    "k": [-math.inf],
    "algorithm": [0, -1],
    "convention": ["caffe"],
    "strides": [[1], [0, 0, 0], [-1, 1], [2**62] * 4],
    "wanted": [[], [True] * 5],
    "group_size": [-1, 7, 2**62],
    "num_groups": [0, -1, 7, 2**62],
}


class Arguments:
    """Draws a valid call, and damages it."""

    def __init__(self, seed):
        self.rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        values = torch.rand(SLOT * (SLOTS + 2), generator=generator) + 0.5
        self.clean = {dtype: values.to(dtype) for dtype in oracle.DTYPES}
        for dtype in (torch.uint8, torch.int8, torch.int64):
            self.clean[dtype] = ((values - 0.5) * 255).long().to(dtype)
        self.clean[torch.bool] = values < 1.2
        self.arenas = {dtype: values.clone() for dtype, values in self.clean.items()}

    def view(self, shape, dtype, offset, gap=1):
        strides, step = [0] * len(shape), gap
        for axis in self.rng.sample(range(len(shape)), len(shape)):
            strides[axis], step = step, step * max(shape[axis], 1)
        return self.arenas[dtype].as_strided(shape, strides, offset)

    def valid(self, name):
        rng, call = self.rng, {}
        spatial = [rng.choice([1, 2, 3, 6]) for _ in range(rng.randint("lrn" in name, 2))]
        shape = [rng.choice([0, 1, 2, 2, 3, 3]), rng.choice([1, 2, 3, 9]), *spatial]
        dtype, with_stats = rng.choice(oracle.DTYPES), rng.random() < 0.7
        wide = torch.promote_types(dtype, torch.float32)
        kinds = dict.fromkeys(FULL_SIZE, (shape, dtype))
        kinds["stats"] = [2, shape[1]], torch.float64
        kinds["rank_sums"] = [rng.randint(1, 3), 2, shape[1]], torch.float64
        kinds["count"], kinds["counter"] = ([], torch.float64), ([], torch.int64)
        kinds["mask"] = [shape[0], *spatial], torch.bool
        kinds["rows"] = [rng.randint(1, 3), 1 + 2 * shape[1]], torch.float64
        kinds["workspace"] = [(math.prod(shape) + 7) // 8 + 8], torch.uint8
        kinds["slopes"] = [rng.choice([1, shape[1]])], wide
        kinds["sample_scale"] = kinds["sample_shift"] = shape[:2], wide
        choices = {
            "group_size": [0],  # The operators with `num_groups` pass others on.
            "num_groups": [1, shape[1], math.gcd(shape[1], 3), *[None] * 3 * name.startswith("_")],
            "activation": [*oracle.ACTIVATIONS, "prelu"],
            "size": [1, 2, 3, 4],
            "algorithm": [0xAFF, 0xBFF],
            "convention": ["torch", "onnx", "onednn"],
            "beta": [0.75, 0.5, 1.0, 0.3],
            "strides": [[], list(self.view(shape, dtype, 0).stride())],
            **dict.fromkeys(["slope", "negative_slope"], (0.01,)),
        }
        offsets = iter(range(SLOT, SLOT * SLOTS, SLOT))
        for argument in getattr(torch.ops.dnnl_norm, name).default._schema.arguments:
            key, kind = "input" if name == "_copy" else argument.name, str(argument.type)
            if "Tensor" in kind:
                keep = (
                    with_stats if key.endswith(("mean", "var", "variance")) else rng.random() < 0.7
                )
                keep = call["rank_sums"] is not None if key == "count" else keep
                keep = rng.random() < 0.4 if key == "mask" else keep
                keep = call["activation"] == "prelu" if key == "slopes" else keep
                keep = keep or kind == "Tensor" or key in ("input", "workspace")
                size, element = kinds.get(key, ([shape[1]], wide))
                call[key] = self.view(size, element, next(offsets)) if keep else None
            elif key == "wanted":
                call[key] = [rng.random() < 0.6 for _ in range(argument.N)]
            else:
                call[key] = rng.choice(
                    choices.get(key, [True, False] if kind == "bool" else [0.1, 0.6])
                )
        if call.get("num_groups") and "use_input_stats" in call:
            call.update(running_mean=None, running_var=None, use_input_stats=True)
        if name == "_group_norm_eager":
            call["mask"] = None
        if "wanted" in call and call["slopes"] is None:
            call["wanted"][4] = False
        if call.get("workspace") is not None:
            self.write_tag(call["workspace"], self.view(shape, dtype, 0))
        return call

    def write_tag(self, workspace, like):
        """Says that the bits are in the order of `like`."""
        strides = [
            stride for stride, size in zip(like.stride(), like.shape, strict=True) if size > 1
        ]
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        tag = sum(axis << 4 * place for place, axis in enumerate(order))
        workspace[-8:] = torch.tensor(list(tag.to_bytes(8, sys.byteorder)))
        self.clean[torch.uint8].copy_(self.arenas[torch.uint8])

    def damage(self, call):
        rng = self.rng
        tensors = [key for key, value in call.items() if isinstance(value, torch.Tensor)]
        key = rng.choice(tensors * 4 + [key for key in call if key in NONSENSE] or [None])
        if key not in tensors:
            call.update({key: rng.choice(NONSENSE[key])} if key else {})
            return
        t, other = call[key], call[rng.choice(tensors)]
        shape, dtype, offset = list(t.shape), t.dtype, t.storage_offset()
        resized = [max(0, n + rng.choice([-1, 0, 0, 1])) for n in shape]
        call[key] = rng.choice(
            [
                lambda: None,
                lambda: other,
                lambda: self.view(resized, dtype, offset),
                lambda: self.view(rng.choice([shape[1:], [*shape, 1]]), dtype, offset),
                lambda: self.view(shape, rng.choice(list(self.arenas)), offset),
                lambda: self.view(shape, dtype, offset + 1, gap=rng.choice([1, 2])),
                lambda: self.view(shape, dtype, other.storage_offset() + rng.randrange(4)),
                lambda: self.arenas[dtype].as_strided(
                    shape, [rng.randrange(3) for _ in shape], offset
                ),
            ]
        )()


def layer_terms(a, like, mean, variance):
    """Returns xhat, the scale, and the activation's argument, in float64."""

    def per_channel(values, default):
        return default if values is None else values.reshape(-1, *[1] * (like.dim() - 2))

    invstd = (per_channel(variance, None) + a["eps"]).rsqrt()
    xhat, weight = (like - per_channel(mean, None)) * invstd, per_channel(a["weight"], 1)
    z = xhat * weight + per_channel(a["bias"], 0)
    return xhat, weight * invstd, z if a["residual"] is None else z + a["residual"]


def activate(a, z):
    if a["activation"] == "prelu":
        return torch.where(z > 0, z, z * a["slopes"].reshape(-1, *[1] * (z.dim() - 2)))
    if a["activation"] == "leaky_relu":
        return torch.where(z > 0, z, z * a.get("slope", a.get("negative_slope")))
    return oracle.ACTIVATIONS[a["activation"]](z)


def channel_sums(t):
    return t.sum([0, *range(2, t.dim())])


def counting(a, like):
    """Whether each element's position counts, and how many positions do."""
    positions = like.shape[:1] + like.shape[2:]
    mask = torch.ones(positions) if a.get("mask") is None else a["mask"]
    return mask.bool().unsqueeze(1), int(mask.sum()) if like.numel() else 0


def momentum_of(a):
    return 1 / (a["counter"].item() + 1) if a.get("cumulative") else a["momentum"]


def updated(a, written, key, batch):
    """One tensor that is both running statistics moves twice, as it does for stock."""
    first = key.replace("variance", "mean").replace("var", "mean")
    if key == first or not a["one_dummy"]:
        return a[key].lerp(batch, momentum_of(a))
    written[first] = written[first].lerp(batch, momentum_of(a))
    return written[first]


def counted(a, count):
    return {} if a.get("counter") is None or count == 1 else {"counter": a["counter"] + 1}


def expected_forward(name, a, returned):
    """Returns the right return values, with None for any unchecked, and the arguments written."""
    x = a["input"]
    counts, count = counting(a, x)
    written = counted(a, count)
    mean = channel_sums(x * counts) / max(count, 1)
    centered = (x - mean.view(-1, *[1] * (x.dim() - 2))) * counts
    variance = channel_sums(centered**2) / max(count, 1)
    row = torch.cat([x.new_tensor([count]), mean, variance])
    if name == "_norm_stats":
        return [row], {}
    if name == "_norm_apply":
        return [activate(a, layer_terms(a, x, *a["stats"])[2]).where(counts, 0)], {}
    keys = ("mean", "variance") if "mean" in a else ("running_mean", "running_var")
    if a[keys[0]] is not None and not a.get("training", a.get("momentum") is not None):
        mean, variance = a[keys[0]], a[keys[1]]
    elif a[keys[0]] is not None and count > 1:
        for key, batch in zip(keys, [mean, variance * count / (count - 1)], strict=True):
            written[key] = updated(a, written, key, batch)
    y = activate(a, layer_terms(a, x, mean, variance)[2]).where(counts, 0)
    stats = torch.stack([mean, variance]) if a.get("for_backward") and count else None
    if a.get("output") is not None:
        return [None, stats], written | {"output": y}
    if returned[0] is None:
        return [None, stats], written | {"input": y}
    return [y, stats], written


def expected_groups(name, a, returned):
    x, written = a["input"], {}
    if not x.numel():
        return [], {}
    count = a.get("num_groups") or x.shape[1]
    variance, mean = torch.var_mean(x.reshape(len(x), count, -1), 2, correction=0, keepdim=True)
    if not a.get("use_input_stats", True):
        mean, variance = (a[key].view(1, -1, 1) for key in ("running_mean", "running_var"))
    elif a.get("running_mean") is not None:
        size = x[0, 0].numel()
        for key, batch in ("running_mean", mean), ("running_var", variance * size / (size - 1)):
            written[key] = a[key].lerp(batch.mean(0).flatten(), momentum_of(a))
        if a["one_dummy"]:  # Stock's InstanceNorm writes the variance last.
            written["running_mean"] = written["running_var"]
    z = ((x.reshape(len(x), count, -1) - mean) / (variance + a["eps"]).sqrt()).view(x.shape)
    for key in "weight", "bias", "sample_scale", "sample_shift":
        if a[key] is not None:
            values = a[key].reshape(-1, x.shape[1], *[1] * (x.dim() - 2))
            z = z * values if key in ("weight", "sample_scale") else z + values
    y = activate(a, z if a["residual"] is None else z + a["residual"])
    return ([], written | {"input": y}) if returned[0] is None else ([y], written)


def read_tag(workspace, shape):
    size = (math.prod(shape) + 7) // 8
    return int.from_bytes(workspace[size : size + 8].byte().tolist(), sys.byteorder)


def lost_its_tag(call):
    """Then the bits are in whichever order the kernels choose, which no reference can know."""
    workspace, like = call.get("workspace"), call.get("grad_output")
    if workspace is None or like is None or (workspace.dim(), workspace.dtype) != (1, torch.uint8):
        return False
    is_whole = len(workspace) * 8 >= like.numel() + 64
    has_orders = sum(extent > 1 for extent in like.shape) > 1
    return is_whole and has_orders and read_tag(workspace, like.shape) == 0


def open_gates(workspace, shape):
    """Decodes a workspace, as csrc/common/workspace.h describes it."""
    tag = read_tag(workspace, shape)
    axes, strides, step = [a for a, extent in enumerate(shape) if extent > 1], [0] * len(shape), 1
    for place in reversed(range(len(axes))):
        axis = axes[tag >> 4 * place & 15]
        strides[axis], step = step, step * shape[axis]
    bits = workspace.long().unsqueeze(1) >> torch.arange(8) & 1
    return bits.flatten().bool().as_strided(shape, strides)


def expected_backward(name, a, returned):
    g = a["grad_output"]
    xhat, scale, z = layer_terms(a, g if a["input"] is None else a["input"], *a["stats"])
    counts, count = counting(a, g)
    dslopes = None
    if a["activation"] == "prelu":
        dslopes = channel_sums((g * z).where(counts & (z <= 0), 0)).sum_to_size(a["slopes"].shape)
    if a["activation"] not in (None, *oracle.GATED):
        (g,) = torch.autograd.grad(activate(a, z.requires_grad_()), z, g)
    elif a["activation"] and g.numel():
        closed = g * a["slope"] if a["activation"] == "leaky_relu" else 0
        g = torch.where(open_gates(a["workspace"], g.shape), g, closed)
    g, xhat = g.where(counts, 0), xhat.where(counts, 0)
    sums = torch.stack([channel_sums(g), channel_sums(g * xhat)])
    means = sums / max(count, 1)
    if a.get("rank_sums") is not None:
        means = a["rank_sums"].sum(0) / a["count"].clamp(min=1)
    mean_g, mean_g_xhat = means.reshape(2, -1, *[1] * (g.dim() - 2))
    dx = scale * (g if a["frozen"] else g - mean_g - xhat * mean_g_xhat).where(counts, 0)
    grads = [None if "grad_input" in a else dx, sums[1], sums[0], g, dslopes, sums]
    grads = [grad if wanted else None for grad, wanted in zip(grads, a["wanted"], strict=True)]
    return grads, {"grad_input": dx} if "grad_input" in a else {}


def expected_merge(name, a, returned):
    counts, means, variances = a["rows"].tensor_split([1, 1 + a["rows"].shape[1] // 2], 1)
    count = counts.sum()
    written = counted(a, count)
    if count < 1:  # Counts are whole numbers, so this stands for no data at all.
        return [None, count], written
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean) ** 2)).sum(0) / count
    if a["running_mean"] is not None and count > 1:
        for key, batch in ("running_mean", mean), ("running_var", variance * count / (count - 1)):
            written[key] = updated(a, written, key, batch)
    return [torch.stack([mean, variance]), count], written


def expected_answer(name, a, returned):
    """A yes is a promise that the call succeeds."""
    if returned[0].numel():
        arguments = [t.clone() if isinstance(t, torch.Tensor) else t for t in a.values()]
        if name == "_batch_norm_accepts":
            torch.ops.dnnl_norm.batch_norm(*arguments)
        elif a["num_groups"] is None:
            torch.ops.dnnl_norm.instance_norm(arguments[0], *arguments[2:])
        else:
            torch.ops.dnnl_norm.group_norm(*arguments[:2], *arguments[4:6], arguments[-1])
    return [], {}


def expected_copy(name, a, returned):
    return [a["input"]], {}


def expected_lrn(name, a, returned):
    x, within = a["input"].requires_grad_(), a["algorithm"] == 0xBFF
    size, alpha = (1, 0.0) if a["size"] > 100 else (a["size"], a["alpha"])
    result = oracle.lrn(x, size, alpha, a["beta"], a["k"], within, a["convention"])
    if a.get("grad_output") is not None:
        (result,) = torch.autograd.grad(result, x, a["grad_output"])
    return ([], {"result": result}) if "result" in a else ([result], {})


def check_value(actual, expected, what):
    if actual.dtype == torch.int8:
        expected = expected.nan_to_num().clamp(-128, 127)
    oracle.assert_near(actual, expected, 1e-4 if actual.itemsize > 2 else 1e-2, floor=1, what=what)


def run_call(name, call, source):
    """Returns whether the operator accepted the call."""
    before = {k: oracle.exact(v) if isinstance(v, torch.Tensor) else v for k, v in call.items()}
    pair = [t for k, t in call.items() if k.endswith(("mean", "var", "variance")) and t is not None]
    before["one_dummy"] = len(pair) == 2 and pair[0].data_ptr() == pair[1].data_ptr()
    if name.removesuffix("_eager").endswith("_norm") and call["input"] is not None:
        residual = call["residual"]  # The public operator rounds it to the input's dtype.
        before["residual"] = (
            None if residual is None else oracle.exact(residual.to(call["input"].dtype))
        )
    try:
        returned = getattr(torch.ops.dnnl_norm, name).default(*call.values())
    except (RuntimeError, ValueError, TypeError) as error:
        assert "INTERNAL ASSERT" not in str(error), error
        accepted = False
    else:
        accepted, returned = True, returned if isinstance(returned, tuple) else (returned,)
        by_argument = {"size": expected_lrn, "rows": expected_merge, "workspace": expected_backward}
        by_argument["sample_scale"] = expected_groups
        reference = next((by_argument[key] for key in call if key in by_argument), expected_forward)
        if name == "_copy":
            reference = expected_copy
        elif name.endswith("_accepts"):
            reference, before, accepted = expected_answer, call, returned[0].numel() == 1
        values, written = reference(name, before, returned)
        for index, (actual, expected) in enumerate(zip(returned, values, strict=False)):
            if expected is not None:
                check_value(actual, expected, f"result {index}")
        for key, expected in written.items():
            check_value(call[key], expected, key)
        for t in (call[key] for key in written):
            t.copy_(source.clean[t.dtype].as_strided(t.shape, t.stride(), t.storage_offset()))
    for dtype in {t.dtype for t in call.values() if isinstance(t, torch.Tensor)}:
        assert torch.equal(source.arenas[dtype], source.clean[dtype]), "a stray write"
    return accepted


def fuzz(calls, seed):
    """Returns how many calls each operator accepted and refused."""
    source, counts = Arguments(seed), collections.Counter()
    for index in range(calls):
        name = OPERATORS[index % len(OPERATORS)]
        call = source.valid(name)
        for _ in range(source.rng.choice([0, 1, 1, 1, 2, 3])):
            source.damage(call)
        if lost_its_tag(call):
            continue
        try:
            counts[name, run_call(name, call, source)] += 1
        except Exception as error:
            shown = {
                k: (v.dtype, v.shape, v.stride(), v.storage_offset()) if torch.is_tensor(v) else v
                for k, v in call.items()
            }
            raise AssertionError(f"seed {seed}, call {index}: {name} with {shown}") from error
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    counts = fuzz(**vars(parser.parse_args()))
    for name in OPERATORS:
        print(f"{name}: {counts[name, True]} right, {counts[name, False]} refused")
