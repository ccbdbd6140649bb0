"""Runs seeded random programs that write to their tensors by every route, under recompute.

Within the block they write to any tensor, before, between and after the saves. After it, they
overwrite all that stock has not saved. Gradients must have stock's bits, and errors be stock's.
"""

import collections
import contextlib
import ctypes
import random
import threading
from functools import partial

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm._core.watcher import HAS_TRIPWIRES

from support import overwriting, program_fuzzer
from support.rebuilding import counting_rebuilds

SHAPE = 2, 4, 4, 4


def _widened(a, b, p):
    return F.conv2d(F.silu(F.conv2d(a, p["wide"])), p["wide"].transpose(0, 1))


def _through_a_pool(a, b, p):
    return F.interpolate(F.max_pool2d(a, 3, 2, 1), scale_factor=2.0)


# Each takes two tensors and the parameters, and keeps the shape.
OPERATORS = [
    *(lambda a, b, p: a + b, lambda a, b, p: a * b, lambda a, b, p: a * 0.5, _widened),
    *(lambda a, b, p: a.sin(), lambda a, b, p: a.tanh(), lambda a, b, p: a.cumsum(1)),
    *(lambda a, b, p: a.relu(), lambda a, b, p: F.leaky_relu(a), lambda a, b, p: a.softmax(1)),
    *(lambda a, b, p: a.clone().relu_(), lambda a, b, p: F.silu(a - b, inplace=True)),
    *(lambda a, b, p: a.add_(b), lambda a, b, p: a.mul_(2), lambda a, b, p: a.sigmoid_()),
    *(lambda a, b, p: a.transpose(1, 2), lambda a, b, p: a[:1].expand(SHAPE), _through_a_pool),
    *(lambda a, b, p: a.contiguous(), lambda a, b, p: F.dropout(a, 0.3)),
    *(lambda a, b, p: a + p["table"], lambda a, b, p: F.avg_pool2d(a, 3, 1, 1)),
    lambda a, b, p: torch.where(b > 0, a, -a),
    lambda a, b, p: torch.cat([a[:, :2], b[:, 2:]], 1),
    lambda a, b, p: F.conv2d(a, p["frozen"]),
    lambda a, b, p: F.layer_norm(a, [4], p["weight"], p["bias"]),
    lambda a, b, p: F.batch_norm(a, p["mean"], p["var"], p["weight"], p["bias"], True),
    lambda a, b, p: F.batch_norm(a, p["mean"], p["var"]),
    lambda a, b, p: dn.functional.batch_norm(
        a, None, None, p["weight"], p["bias"], True, activation="relu", residual=b
    ),
    lambda a, b, p: dn.functional.group_norm(a, 2, p["weight"], p["bias"], activation="silu"),
]


def _flat(tensor):
    return tensor.as_strided((tensor.untyped_storage().nbytes() // 4,), (1,), 0)


def _on_another_thread(tensor):
    thread = threading.Thread(target=lambda: _flat(tensor.data).add_(1))
    thread.start()
    thread.join()


def _assign_data(tensor, data):
    tensor.data, tensor.has_other_data = data, True


def _through_pointer(tensor):
    return partial(ctypes.memset, tensor.data_ptr(), 0, 4)


# Each prepares a write, and returns what makes it. The program may run on in between.
WRITES = [
    lambda t: partial(_flat(t.detach()).add_, 1),
    lambda t: partial(_flat(t.data).add_, 1),
    lambda t: partial(_assign_data, t, t.data + 1),
    lambda t: partial(torch._foreach_mul_, [_flat(t.data)], 0.5),
    lambda t: partial(_flat(t.data).numpy().fill, 0.25),
]
if HAS_TRIPWIRES:
    WRITES += [
        lambda t: partial(torch.from_dlpack(_flat(t.data)).add_, 1),
        lambda t: partial(_on_another_thread, t),
        _through_pointer,
    ]


def forward(seed, block):
    rng = random.Random(seed)
    shapes = {"wide": (8, 4, 1, 1), "weight": (4,), "bias": (4,), "table": (4, 4)}
    parameters = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    parameters |= {"frozen": torch.randn(4, 4, 1, 1), "mean": torch.zeros(4), "var": torch.ones(4)}
    x = torch.randn(SHAPE, requires_grad=True)
    older, writes, losses = x * 1, [], []
    with block():
        tensors = [older, x.cumsum(0), x.cumsum(2)]
        for _ in range(rng.randint(4, 24)):
            choice, a, b = rng.random(), rng.choice(tensors[-3:]), rng.choice(tensors)
            if choice < 0.6:
                tensors.append(rng.choice(OPERATORS)(a, b, parameters))
            elif choice < 0.7:
                losses.append(a.cos().sum())
            elif choice < 0.82 and len(tensors) > 2:
                del tensors[rng.randrange(len(tensors))]
            elif choice < 0.9:
                target = rng.choice([a, b, b, parameters[rng.choice([*shapes, "frozen"])]])
                writes.append((rng.choice(WRITES)(target), target.data))
            elif writes:
                writes.pop(rng.randrange(len(writes)))[0]()
        losses.append(tensors[-1].sin().sum())
        a = b = target = None
        writes.clear()
        tensors = [each for each in tensors if rng.random() < 0.3]
    others = {f"tensor {index}": each for index, each in enumerate(tensors)}
    reachable = {"x": x, "older": older} | parameters | others
    # Such a tensor looks unsaved, though it shares the version counter of what was saved.
    reachable = {name: t for name, t in reachable.items() if not hasattr(t, "has_other_data")}
    return overwriting.step_of(None, losses, **reachable)


def _error_of(step):
    try:
        overwriting.gradients(step)
    except RuntimeError as error:
        return str(error)[:40]
    return None


def fuzz(seeds):
    """Prints and returns how many programs raised as stock does, and how many were compared."""
    counts = collections.Counter()
    same_bits = partial(assert_close, rtol=0, atol=0, equal_nan=True)
    with counting_rebuilds() as rebuilds:
        for seed in seeds:
            stock, ours = (
                partial(forward, seed, b) for b in (contextlib.nullcontext, dn.recompute)
            )
            try:
                if (error := _error_of(stock)) is not None:
                    assert _error_of(ours) == error
                else:
                    routes = [random.Random(seed).choice([*overwriting.ROUTES])]
                    overwriting.check(stock, ours, routes=routes, compare=same_bits)
            except Exception as failure:
                raise AssertionError(f"seed {seed}") from failure
            counts.update(raised=error is not None, compared=error is None, rebuilds=len(rebuilds))
            rebuilds.clear()
    print(f"{len(seeds)} programs that write agree under recompute:", dict(counts))
    return counts


if __name__ == "__main__":
    program_fuzzer.main(fuzz, __doc__)
