"""The parts of the primitive interface that oneDNN on a CPU cannot vouch for."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from torch_dnnl_norm import Algorithm, Flags, PrimitiveKind, PropKind, info
from torch_dnnl_norm.primitives import (
    BatchNormBackward,
    BatchNormForward,
    LRNBackward,
    LRNForward,
    Relu,
)

from support.oracle import (
    DTYPES,
    LAYOUTS,
    assert_near,
    away_from_kinks,
    channels_last,
    exact,
    scrambled,
)

TRAINING, INFERENCE, BACKWARD, BACKWARD_DATA = PropKind
ACROSS, WITHIN = Algorithm
SHAPE = (3, 6, 4, 5)
DESC = torch.empty(SHAPE, device="meta")
FUSED = Flags.USE_SCALESHIFT | Flags.FUSE_NORM_RELU


def pair(src=DESC, flags=FUSED):
    forward = BatchNormForward(TRAINING, src, flags=flags)
    return forward, BatchNormBackward(BACKWARD, src, flags=flags, hint=forward)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_add_relu_with_any_strides(backend, dtype, seed):
    rng, wide = random.Random(seed), torch.promote_types(dtype, torch.float32)
    x, addend = torch.randn(2, *SHAPE, dtype=dtype, device=backend)
    packed = torch.randn(2, 6, dtype=wide, device=backend)
    stock = [exact(t, True) for t in (x, packed, addend)]
    z = F.batch_norm(stock[0], None, None, *stock[1], True) + stock[2]
    dy = away_from_kinks(torch.randn_like(x), z, "relu")
    z.relu().backward(exact(dy))

    def shuffled(t):
        return scrambled(t, rng)

    forward, backward = pair(shuffled(x), Flags.USE_SCALESHIFT | Flags.FUSE_NORM_ADD_RELU)
    dst, diff_src = shuffled(x), shuffled(x)
    out = forward.execute(shuffled(x), scale_shift=packed, src_1=shuffled(addend), dst=dst)
    grads = backward.execute(
        *(shuffled(x), out.mean, out.variance, shuffled(dy)),
        scale_shift=packed,
        workspace=out.workspace,
        diff_src=diff_src,
    )
    assert out.dst is dst and grads.diff_src is diff_src
    assert grads.diff_scale is grads.diff_shift is None
    assert_near(dst, z.relu())
    for actual, expected in zip(grads[:1] + grads[3:], stock, strict=True):
        assert_near(actual, expected.grad)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_batch_norm_in_place(backend, layout):
    x, dy = (layout(torch.randn(5, 19, 9, 7, device=backend)) for _ in range(2))
    forward, backward = pair(x, Flags.FUSE_NORM_RELU)
    y, *stats, workspace = forward.execute(x)
    dx = backward.execute(x, *stats, dy, workspace=workspace).diff_src
    assert backward.execute(x, *stats, dy, workspace=workspace, diff_src=dy).diff_src is dy
    assert forward.execute(x, dst=x).dst is x
    assert torch.equal(x, y) and torch.equal(dy, dx)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("algorithm", Algorithm)
@pytest.mark.parametrize(
    "shape", [(2, 9, 6, 7), pytest.param((1, 99, 90, 91), marks=pytest.mark.large)]
)
def test_lrn_in_place(backend, shape, algorithm, layout):
    x, dy = (layout(torch.randn(shape, device=backend)) for _ in range(2))
    forward = LRNForward(TRAINING, algorithm, x, 5, 0.5, 0.75)
    backward = LRNBackward(algorithm, x, 5, 0.5, 0.75, hint=forward)
    y, dx = forward.execute(x).dst, backward.execute(x, dy)
    assert backward.execute(x, dy, diff_src=dy) is dy
    assert forward.execute(x, dst=x).dst is x
    assert_near(x, y)
    assert_near(dy, dx)


def test_int8_rounds_half_to_even_and_saturates(backend):
    x = torch.tensor([1, 3, 5, -1, 100, -100], dtype=torch.int8, device=backend).repeat(1, 2, 7)
    scale, zero = torch.tensor([0.5, 2.0], device=backend), torch.zeros(2, device=backend)
    forward = BatchNormForward(INFERENCE, x, 0.0, Flags.USE_GLOBAL_STATS | Flags.USE_SCALE)
    y = forward.execute(x, mean=zero, variance=zero + 1, scale=scale).dst
    assert y[0].tolist() == [[0, 2, 2, 0, 50, -50] * 7, [2, 6, 10, -2, 127, -128] * 7]


def test_one_value_per_channel(backend):
    x = torch.randn(1, 4, device=backend, requires_grad=True)
    result = BatchNormForward(TRAINING, x).execute(x)
    assert torch.equal(result.mean, x[0])
    assert not result.dst.any() and not result.variance.any()
    assert not result.dst.requires_grad


@pytest.mark.parametrize("backward_flags", [Flags.NONE, Flags.FUSE_NORM_RELU])
def test_relu_post_op_in_training_acts_as_the_flag(backward_flags):
    x, dy = torch.randn(2, *SHAPE)
    with_post_op = BatchNormForward(TRAINING, x, post_ops=[Relu()])
    results = []
    for forward, backward in [
        pair(x, Flags.FUSE_NORM_RELU),
        (with_post_op, BatchNormBackward(BACKWARD, x, flags=backward_flags, hint=with_post_op)),
    ]:
        y, *stats, workspace = forward.execute(x)
        results.append((y, workspace, backward.execute(x, *stats, dy, workspace=workspace)[0]))
    assert all(map(torch.equal, *results))


def test_descriptors_set_the_layout_of_new_outputs():
    x, last = torch.randn(SHAPE), channels_last(DESC)
    forward = BatchNormForward(TRAINING, DESC, dst=last)
    y, mean, variance, _ = forward.execute(x)
    backward = BatchNormBackward(BACKWARD_DATA, DESC, hint=forward, diff_src=last)
    lrn = LRNForward(TRAINING, ACROSS, DESC, 3, 1.0, 0.75, dst=last)
    outputs = y, backward.execute(x, mean, variance, x).diff_src, lrn.execute(x).dst
    assert {output.stride() for output in outputs} == {last.stride()}
    assert_near(y, F.batch_norm(exact(x), None, None, training=True))


def test_queries():
    forward, backward = pair()
    assert (forward.prop_kind, forward.epsilon, forward.flags) == (TRAINING, 1e-5, FUSED)
    assert forward.src_desc.is_meta and forward.dst_desc.shape == SHAPE
    assert (
        forward.weights_desc.shape == forward.mean_desc.shape == forward.variance_desc.shape == (6,)
    )
    assert forward.workspace_desc.dtype == torch.uint8
    assert forward.workspace_desc.shape == backward.workspace_desc.shape == (360 // 8 + 8,)
    assert forward.diff_src_desc is forward.algorithm is backward.dst_desc is None
    assert backward.diff_src_desc.shape == backward.diff_dst_desc.shape == SHAPE
    assert backward.diff_weights_desc.shape == (6,)
    data_only = BatchNormBackward(BACKWARD_DATA, DESC, flags=FUSED, hint=forward)
    inference = BatchNormForward(INFERENCE, DESC, flags=Flags.FUSE_NORM_RELU)
    assert data_only.diff_weights_desc is inference.workspace_desc is inference.mean_desc is None

    hint = LRNForward(TRAINING, WITHIN, DESC, 3, 0.5, 0.6, 2.0)
    lrn = LRNBackward(WITHIN, DESC, 3, 0.5, 0.6, 2.0, hint=hint)
    assert (lrn.prop_kind, lrn.algorithm, lrn.local_size) == (BACKWARD_DATA, WITHIN, 3)
    assert (lrn.alpha, lrn.beta, lrn.k, lrn.workspace_desc) == (0.5, 0.6, 2.0, None)
    with pytest.raises(AttributeError):
        lrn.alpha = 1.0


def test_kind_post_ops_and_packed_descriptors():
    forward, backward = pair()
    assert forward.kind is backward.kind is PrimitiveKind.BATCH_NORMALIZATION
    assert LRN.kind is PrimitiveKind.LRN
    assert forward.post_ops == backward.post_ops == LRN.post_ops == ()
    assert BatchNormForward(INFERENCE, DESC, post_ops=iter([Relu(0.5)])).post_ops == (Relu(0.5),)
    assert BatchNormForward(TRAINING, DESC, flags=FUSED, post_ops=[Relu()]).post_ops == (Relu(),)
    for packed in (forward.scale_shift_desc, backward.diff_scale_shift_desc):
        assert (packed.shape, packed.dtype, packed.is_meta) == ((2, 6), torch.float32, True)
    data_only = BatchNormBackward(BACKWARD_DATA, DESC, flags=Flags.USE_SCALESHIFT)
    assert data_only.scale_shift_desc.shape == (2, 6)
    assert forward.diff_scale_shift_desc is data_only.diff_scale_shift_desc is None
    assert pair(flags=Flags.USE_SCALE)[0].scale_shift_desc is LRN.scale_shift_desc is None


def test_impl_info_follows_the_descriptors_device(device):
    src = torch.empty(SHAPE, device=device)
    for primitive in (*pair(src), LRNBackward(ACROSS, src, 3, 1.0, 0.75)):
        assert (info().cpu_isa if device == "cpu" else "cuda") in primitive.impl_info
    assert info().cpu_isa in PLAIN.impl_info


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_result_goes_into_the_callers_buffer(backend, dtype, packed):
    rng = random.Random(0)
    x, addend, dy = torch.randn(3, *SHAPE, dtype=dtype, device=backend)
    both = torch.randn(2, 6, device=backend)
    forward, backward = pair(x, Flags.USE_SCALESHIFT | Flags.FUSE_NORM_ADD_RELU)

    def execute(primitive, *arguments, **keywords):
        expected = primitive.execute(*arguments, **keywords)
        out = {
            name: None if t is None else scrambled(torch.ones_like(t), rng)
            if t.dim() == 4 else torch.stack([torch.ones_like(t)] * 2, -1)[..., 0]
            for name, t in expected._asdict().items()
        }  # fmt: skip
        result = primitive.execute(*arguments, **keywords, out=out)
        for actual, buffer, wanted in zip(result, out.values(), expected, strict=True):
            assert actual is buffer and (wanted is None or torch.equal(actual, wanted))
        return result

    scale = {"scale_shift": both} if packed else {"scale": both[0]}
    shift = {} if packed else {"shift": both[1]}
    _, mean, variance, workspace = execute(forward, x, src_1=addend, **scale, **shift)
    execute(backward, x, mean, variance, dy, workspace=workspace, **scale)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::5], ids=str)
def test_a_workspace_without_a_tag_is_in_the_order_of_its_hint(backend, order):
    """That is how release 0.1.0 wrote them."""
    x, dy = torch.randn(2, 2, 3, 4, 5, device=backend)
    x, dy = x.permute(order), dy.permute(order).contiguous()
    forward, backward = pair(x, Flags.FUSE_NORM_RELU)
    _, *stats, workspace = forward.execute(x)
    workspace[-8:] = 0
    wide = x.cpu().double().requires_grad_()
    F.batch_norm(wide, None, None, training=True).relu().backward(dy.cpu().double())
    for src, diff_src in itertools.product((x, x.contiguous()), (None, torch.empty_like(dy))):
        dx = backward.execute(src, *stats, dy, workspace=workspace, diff_src=diff_src).diff_src
        assert_near(dx, wide.grad)


def test_out_takes_a_longer_workspace_and_works_in_place():
    x, dy = torch.randn(2, *SHAPE)
    forward, backward = pair(x, Flags.FUSE_NORM_RELU)
    y, *stats, workspace = forward.execute(x)
    dx = backward.execute(x, *stats, dy, workspace=workspace).diff_src
    longer = torch.full((99,), 7, dtype=torch.uint8)
    assert forward.execute(x, out={"workspace": longer}).workspace is longer
    assert longer[len(workspace) :].eq(7).all()
    backward.execute(x, *stats, dy, workspace=longer, out={"diff_src": dy})
    forward.execute(x, out={"dst": x})
    assert torch.equal(x, y) and torch.equal(dy, dx)

    lrn_backward = LRNBackward(ACROSS, x, 3, 1.0, 0.75)
    y, dx = LRN.execute(x).dst, lrn_backward.execute(x, dy)
    assert lrn_backward.execute(x, dy, out={"diff_src": dy}) is dy
    assert LRN.execute(x, out={"dst": x}).dst is x
    assert torch.equal(x, y) and torch.equal(dy, dx)
    with pytest.raises(TypeError, match="out to map names"):
        LRN.execute(x, out=x)


@pytest.mark.parametrize("other", ["diff_src", "diff_dst"])
def test_diff_src_1_takes_the_layout_of_diff_dst(other):
    x, flags = torch.randn(SHAPE), Flags.FUSE_NORM_ADD_RELU
    forward = BatchNormForward(TRAINING, x, flags=flags)
    y, *stats, workspace = forward.execute(x, src_1=x.flip(0))
    layout = {other: channels_last(DESC)}
    backward = BatchNormBackward(BACKWARD, x, flags=flags, hint=forward, **layout)
    result = backward.execute(x, *stats, x.cos(), workspace=workspace)
    assert result.diff_src_1.stride() == backward.diff_dst_desc.stride() != result.diff_src.stride()
    assert torch.equal(result.diff_src_1, x.cos() * (y > 0))


def test_lrn_backward_kinds_compute_the_same():
    x, dy = torch.randn(2, *SHAPE)
    both = [LRNBackward(ACROSS, x, 3, 1.0, 0.75, prop_kind=k) for k in (BACKWARD, BACKWARD_DATA)]
    assert [primitive.prop_kind for primitive in both] == [BACKWARD, BACKWARD_DATA]
    assert torch.equal(*(primitive.execute(x, dy) for primitive in both))


def forward_with(kind=TRAINING, src=DESC, **options):
    return lambda **more: BatchNormForward(kind, src, **options, **more)


def backward_with(hint, kind=BACKWARD, **options):
    return lambda **more: BatchNormBackward(kind, DESC, hint=hint, **options, **more)


def lrn_with(*settings, algorithm=ACROSS):
    return lambda **more: LRNForward(TRAINING, algorithm, DESC, *settings, **more)


PLAIN = BatchNormForward(TRAINING, DESC)
LRN = LRNForward(TRAINING, ACROSS, DESC, 3, 1.0, 0.75)


@pytest.mark.parametrize(
    "create,error,cause",
    [
        (forward_with(BACKWARD), ValueError, "prop_kind"),
        (forward_with(flags=32), ValueError, "unknown bits"),
        (forward_with(epsilon=-1.0), ValueError, "epsilon"),
        (forward_with(epsilon=torch.nan), ValueError, "epsilon"),
        (forward_with(src=DESC[0, 0, 0]), ValueError, "dimensions"),
        (forward_with(dst=DESC[0]), ValueError, "dst"),
        (forward_with(dst=DESC.half()), NotImplementedError, "dst"),
        (forward_with(src=DESC.to(torch.int8)), NotImplementedError, "USE_GLOBAL_STATS"),
        (forward_with(post_ops=[Relu(0.1)]), NotImplementedError, "negative_slope"),
        (forward_with(INFERENCE, post_ops=[Relu(), Relu()]), NotImplementedError, "post_ops"),
        (backward_with(PLAIN, TRAINING), ValueError, "prop_kind"),
        (backward_with(None, flags=Flags.FUSE_NORM_RELU), ValueError, "hint.*workspace"),
        (backward_with(None, flags=Flags.FUSE_NORM_ADD_RELU), ValueError, "hint.*workspace"),
        (backward_with(forward_with(INFERENCE, post_ops=[Relu()])()), ValueError, "hint.*ReLU"),
        (backward_with(BatchNormForward(INFERENCE, DESC[1:])), ValueError, "hint.*shape"),
        (backward_with(LRN), ValueError, "hint"),
        (backward_with(PLAIN, flags=Flags.FUSE_NORM_RELU), ValueError, "hint.*flags"),
        (backward_with(pair(flags=Flags.FUSE_NORM_RELU)[0]), ValueError, "hint.*flags"),
        (backward_with(PLAIN, flags=Flags.USE_GLOBAL_STATS), ValueError, "hint.*flags"),
        (backward_with(PLAIN, epsilon=1.0), ValueError, "hint.*epsilon"),
        (backward_with(BatchNormForward(TRAINING, DESC[1:])), ValueError, "hint.*shape"),
        (lrn_with(0, 1.0, 0.75), ValueError, "size"),
        (lrn_with(3, torch.inf, 0.75), ValueError, "alpha"),
        (lrn_with(3, 1.0, 0.75, algorithm=1), ValueError, "algorithm"),
        (lambda **k: LRNBackward(ACROSS, DESC, 5, 1.0, 0.75, hint=LRN, **k), ValueError, "hint"),
        (lambda **k: LRNBackward(ACROSS, DESC, 3, 1, 1, prop_kind=64, **k), ValueError, "prop_k"),
    ],
)
def test_bad_descriptors(create, error, cause):
    with pytest.raises(error, match=cause):
        create()
    empty = create(allow_empty=True)
    assert not empty
    for query in ("src_desc", "kind", "post_ops", "impl_info", "scale_shift_desc"):
        with pytest.raises(ValueError, match="empty"):
            getattr(empty, query)
    with pytest.raises(ValueError, match="empty"):
        empty.execute(*[DESC] * {BatchNormBackward: 4, LRNBackward: 2}.get(type(empty), 1))


def test_bad_arguments_change_nothing():
    forward, backward = pair()
    memory, vector = torch.randn(1000), torch.ones(6)
    x, shifted, dst = (memory[start : start + 360].view(SHAPE) for start in (0, 4, 500))
    good = {"src": x, "scale": vector, "shift": vector, "dst": dst}
    workspace = forward.execute(**good).workspace
    saved = {"src": x, "mean": vector, "variance": vector, "diff_dst": x.clone(), "scale": vector}
    saved |= {"workspace": workspace, "diff_src": dst}
    before, spare = memory.clone(), memory[900:906]
    with torch.inference_mode():
        read_only = torch.ones(6)
    for primitive, arguments, change, cause in [
        (forward, good, {"src": x[1:]}, "src to match"),
        (forward, good, {"src": x.double()}, "src to match"),
        (forward, good, {"scale": None}, "expected scale"),
        (forward, good, {"shift": vector[1:]}, "shift to match"),
        (forward, good, {"shift": vector.to("meta")}, "device"),
        (forward, good, {"mean": vector}, "got mean"),
        (forward, good, {"src_1": x}, "got src_1"),
        (forward, good, {"scale_shift": torch.ones(2, 6)}, "both"),
        (forward, good, {"dst": shifted}, "overlaps src"),
        (forward, good, {"dst": x.as_strided(SHAPE, channels_last(x).stride())}, "overlaps src"),
        (forward, good, {"dst": dst[:1].expand(SHAPE)}, "overlaps itself"),
        (forward, good, {"dst": dst.as_strided(SHAPE, (1, 2, 3, 4))}, "overlaps itself"),
        (forward, good, {"scale": memory[510:516]}, "overlaps scale"),
        (backward, saved, {"workspace": None}, "expected workspace"),
        (backward, saved, {"workspace": workspace[:-1]}, "workspace to match"),
        (backward, saved, {"diff_src": x}, "overlaps src"),
        (LRN, {"src": x}, {"dst": shifted}, "overlaps src"),
        (LRN, {"src": x}, {"dst": dst[1:]}, "dst to match"),
        (LRN, {"src": x}, {"out": {"workspace": workspace}}, "results.*'workspace'"),
        (forward, good, {"out": {"dst": x}}, "one buffer for dst"),
        (forward, good, {"out": {"man": spare}}, "results.*'mean'.*'man'"),
        (forward, good, {"out": {"mean": spare.double()}}, "mean to match"),
        (forward, good, {"out": {"mean": spare[:1].expand(6)}}, "overlaps itself"),
        (forward, good, {"out": {"mean": spare, "variance": spare}}, "overlaps mean"),
        (forward, good, {"out": {"mean": vector}}, "overlaps scale"),
        (forward, good, {"out": {"variance": memory[510:516]}}, "overlaps dst"),
        (forward, good, {"out": {"variance": read_only}}, "inference tensor"),
        (forward, good, {"out": {"workspace": workspace[:-1]}}, "workspace to match"),
        (backward, saved, {"out": {"diff_scale": vector}}, "overlaps mean"),
        (backward, saved, {"out": {"diff_src_1": x.clone()}}, "results.*'diff_src_1'"),
        (backward, saved, {"out": {"diff_scale_shift": torch.ones(2, 6)}}, "results"),
    ]:
        with pytest.raises(ValueError, match=cause):
            primitive.execute(**arguments | change)
        assert torch.equal(memory, before)


def test_interleaved_tensors_do_not_overlap():
    both = torch.randn(*SHAPE, 2)
    x, dst = both.unbind(-1)
    for primitive, target in itertools.product([PLAIN, LRN], [dst, x]):
        expected = primitive.execute(x.clone()).dst
        primitive.execute(x, dst=target)
        assert torch.equal(target, expected)
