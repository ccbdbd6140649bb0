"""The primitives against the real oneDNN."""

import itertools

import pytest
import torch

from benchmarks import onednn
from torch_dnnl_norm import Algorithm, Flags, PropKind
from torch_dnnl_norm import primitives as ours

from support.oracle import LAYOUTS, assert_near

pytestmark = [
    pytest.mark.skipif(onednn.MISSING is not None, reason=str(onednn.MISSING)),
    pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS),
    pytest.mark.parametrize(
        "shape", [(9, 20), (4, 16, 9), (3, 19, 5, 4), (2, 8, 3, 4, 5)], ids=str
    ),
]
TRAINING, INFERENCE = PropKind.FORWARD_TRAINING, PropKind.FORWARD_INFERENCE
EPS = 1e-3


def on(device, tensors):
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def agree(actual, expected, what):
    assert_near(actual, expected, 1e-5, what=what)  # oneDNN itself computes in float32.


def channel_inputs(flags, channels):
    wanted = {"scale": Flags.USE_SCALE, "shift": Flags.USE_SHIFT}
    wanted |= dict.fromkeys(["mean", "variance"], Flags.USE_GLOBAL_STATS)
    return {name: torch.rand(channels) + 0.5 for name, flag in wanted.items() if flag in flags}


def run_forward(device, kind, flags, x, slope=None):
    """Returns our primitive and result, and oneDNN's primitive and buffers."""
    given = channel_inputs(flags, x.shape[1])
    post_ops = [] if slope is None else [ours.Relu(slope)]
    primitive = ours.BatchNormForward(kind, x, EPS, flags, post_ops=post_ops)
    result = primitive.execute(x.to(device), **on(device, given))

    theirs = onednn.batch_norm_forward(kind, x, EPS, flags, slope)
    buffers = {"src": x, "dst": torch.empty_like(x), "workspace": theirs.new_workspace(), **given}
    if kind == TRAINING and "mean" not in given:
        buffers |= {"mean": torch.empty(x.shape[1]), "variance": torch.empty(x.shape[1])}
    theirs.bind(**buffers)()
    return primitive, result, theirs, buffers


@pytest.mark.parametrize("kind", [TRAINING, INFERENCE], ids=lambda kind: kind.name)
def test_batch_norm_forward(backend, kind, shape, layout):
    for flags in map(Flags, range(16)):
        _, result, _, buffers = run_forward(backend, kind, flags, layout(torch.randn(shape) + 1))
        agree(result.dst, buffers["dst"], f"dst with {flags!r}")
        assert (result.workspace is None) == (buffers["workspace"] is None)
        if kind == TRAINING and Flags.USE_GLOBAL_STATS not in flags:
            agree(result.mean, buffers["mean"], "mean")
            agree(result.variance, buffers["variance"], "variance")
        else:
            assert result.mean is result.variance is None


@pytest.mark.parametrize("kind", [PropKind.BACKWARD, PropKind.BACKWARD_DATA], ids=lambda k: k.name)
def test_batch_norm_backward(backend, kind, shape, layout):
    for flags in map(Flags, range(16)):
        x, dy = layout(torch.randn(shape) + 1), layout(torch.randn(shape))
        hint, forward, their_hint, buffers = run_forward(backend, TRAINING, flags, x)
        saved = {k: t for k, t in buffers.items() if k in ("src", "mean", "variance", "scale")}
        result = ours.BatchNormBackward(kind, x, EPS, flags, hint=hint).execute(
            **on(backend, saved), diff_dst=dy.to(backend), workspace=forward.workspace
        )

        expected = {"diff_src": torch.empty_like(x)}
        for name, flag in ("diff_scale", Flags.USE_SCALE), ("diff_shift", Flags.USE_SHIFT):
            expected[name] = torch.empty(shape[1]) if flag in flags else None
        theirs = onednn.batch_norm_backward(kind, x, EPS, flags, their_hint)
        theirs.bind(**saved, **expected, diff_dst=dy, workspace=buffers["workspace"])()
        for name, value in expected.items():
            if value is None or (kind == PropKind.BACKWARD_DATA and name != "diff_src"):
                assert getattr(result, name) is None
            else:
                agree(getattr(result, name), value, f"{name} with {flags!r}")


@pytest.mark.parametrize("slope", [0.0, 0.25])
def test_relu_post_op(backend, slope, shape, layout):
    x = layout(torch.randn(shape))
    _, result, _, buffers = run_forward(backend, INFERENCE, Flags(7), x, slope)
    agree(result.dst, buffers["dst"], "dst")


@pytest.mark.parametrize("flags", [Flags(1), Flags(7), Flags(15)], ids=repr)
def test_int8(backend, flags, shape, layout):
    x = layout(torch.randint(-128, 128, shape, dtype=torch.int8))
    _, result, _, buffers = run_forward(backend, INFERENCE, flags, x)
    assert torch.equal(result.dst.cpu(), buffers["dst"])


@pytest.mark.parametrize("algorithm", Algorithm, ids=lambda algorithm: algorithm.name)
def test_lrn(backend, algorithm, shape, layout):
    for size, beta in itertools.product([1, 2, 3, 4, 5], [0.75, 0.6]):
        x, dy = layout(torch.randn(shape)), layout(torch.randn(shape))
        our_x, our_dy = x.to(backend), dy.to(backend)
        if size < 3:  # oneDNN 3.2 crashes on these when it builds its channels-last backward.
            x, dy = x.contiguous(), dy.contiguous()
        window, y, dx = (size, 0.8, beta, 1.5), torch.empty_like(x), torch.empty_like(x)
        for kind in (INFERENCE, TRAINING):
            theirs = onednn.lrn_forward(kind, algorithm, x, *window)
            workspace = theirs.new_workspace()
            theirs.bind(src=x, dst=y, workspace=workspace)()
            forward = ours.LRNForward(kind, algorithm, our_x, *window)
            agree(forward.execute(our_x).dst, y, f"dst with {window}")

        theirs = onednn.lrn_backward(algorithm, x, *window, hint=theirs)
        theirs.bind(src=x, diff_dst=dy, diff_src=dx, workspace=workspace)()
        backward = ours.LRNBackward(algorithm, our_x, *window, hint=forward)
        agree(backward.execute(our_x, our_dy), dx, f"diff_src with {window}")


def test_kinds_and_weights(shape, layout):
    x = layout(torch.randn(shape))
    for flags in map(Flags, range(8)):
        primitive = ours.BatchNormForward(TRAINING, x, EPS, flags)
        theirs = onednn.batch_norm_forward(TRAINING, x, EPS, flags)
        weights = primitive.weights_desc
        assert primitive.kind == theirs.kind
        assert (0 if weights is None else weights.nbytes) == theirs.weights_bytes
    arguments = TRAINING, Algorithm.LRN_ACROSS_CHANNELS, x, 3, 0.8, 0.75, 1.5
    assert ours.LRNForward(*arguments).kind == onednn.lrn_forward(*arguments).kind


@pytest.mark.parametrize("has_hint", [False, True], ids=["no hint", "inference hint"])
def test_backward_without_a_training_hint(has_hint, shape, layout):
    x, dy = layout(torch.randn(shape)), layout(torch.randn(shape))
    kind, dx = PropKind.BACKWARD, torch.empty_like(x)
    eps = 2 * EPS  # Or oneDNN's cache would answer with what another test made from a real hint.
    stats = channel_inputs(Flags.USE_GLOBAL_STATS, shape[1])
    for flags, more in itertools.product(map(Flags, (0, 1, 8, 9)), map(Flags, (0, 1))):
        hint, their_hint = (
            create(INFERENCE, x, eps, flags | more) if has_hint else None
            for create in (ours.BatchNormForward, onednn.batch_norm_forward)
        )
        backward = ours.BatchNormBackward(kind, x, eps, flags, hint=hint, allow_empty=True)
        try:
            theirs = onednn.batch_norm_backward(kind, x, eps, flags, their_hint)
        except onednn.Unsupported:
            assert not backward
        else:
            theirs.bind(src=x, **stats, diff_dst=dy, diff_src=dx)()
            agree(backward.execute(x, **stats, diff_dst=dy).diff_src, dx, repr(flags))

    for algorithm in Algorithm:
        arguments = algorithm, x, 5, 0.8, 0.75, 1.5
        hint, their_hint = (
            create(INFERENCE, *arguments) if has_hint else None
            for create in (ours.LRNForward, onednn.lrn_forward)
        )
        theirs = onednn.lrn_backward(*arguments, hint=their_hint)
        workspace = theirs.new_workspace()
        if workspace is not None:  # Their AVX-512 kernels want one, whatever the hint.
            onednn.lrn_forward(TRAINING, *arguments).bind(src=x, dst=dx, workspace=workspace)()
        theirs.bind(src=x, diff_dst=dy, diff_src=dx, workspace=workspace)()
        agree(ours.LRNBackward(*arguments, hint=hint).execute(x, dy), dx, algorithm.name)


def test_only_our_relu_post_op_gates_backward(shape, layout):
    """A documented difference: ours is oneDNN's backward of the gated gradient."""
    x, dy = layout(torch.randn(shape)), layout(torch.randn(shape))
    hint, forward, their_hint, buffers = run_forward("cpu", TRAINING, Flags.NONE, x, 0.0)
    agree(forward.dst, buffers["dst"], "dst")
    assert buffers["workspace"] is None
    saved, dx = {name: buffers[name] for name in ("src", "mean", "variance")}, torch.empty_like(x)
    theirs = onednn.batch_norm_backward(PropKind.BACKWARD, x, EPS, 0, their_hint)
    backward = ours.BatchNormBackward(PropKind.BACKWARD, x, EPS, hint=hint)
    gated = backward.execute(**saved, diff_dst=dy, workspace=forward.workspace).diff_src
    theirs.bind(**saved, diff_dst=dy, diff_src=dx)()
    assert not torch.allclose(gated, dx, atol=0.01)
    theirs.bind(**saved, diff_dst=dy.mul_(forward.dst > 0), diff_src=dx)()
    agree(gated, dx, "diff_src")
