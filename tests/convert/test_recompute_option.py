"""``convert(recompute=True)`` covers every call into a model, and shows in no other way."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torch_dnnl_norm as dn
from torch_dnnl_norm._convert import rebuild
from torch_dnnl_norm._recompute import is_active

from support.blocks import RELU
from support.model_checks import fused_calls

SEEN = []


class Probe(nn.Module):
    def forward(self, x):
        SEEN.append(is_active())
        return x


class Coder(nn.Module):
    def encode(self, x, gain: float = 2.0):
        return Probe()(x) * gain


class Model(Coder):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"plain": nn.Sequential(nn.Linear(4, 4), Probe())})
        self.normed = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), Probe())
        self.wide = nn.Linear(4, 4)

    def forward(self, x):
        return self.normed(self.parts["plain"](self.wide(x)))

    def _private(self, x):
        return Probe()(x)

    def steps(self, x):
        yield x

    @staticmethod
    def twice(x):
        return 2 * x


def is_covered(call):
    SEEN.clear()
    call(torch.randn(3, 4))
    assert SEEN and not is_active()
    return all(SEEN)


class Noting(torch.Tensor):
    """Tells whether a stock layer, which can hold no Probe, runs in a block."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            SEEN.append(is_active())
        return super().__torch_function__(function, types, args, kwargs)


def weights_only(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([*map(type, model.modules()), rebuild, set]):
        return torch.load(file, weights_only=True)


COPIES = {
    "itself": lambda model: model,
    "deep copy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "weights only": weights_only,
    "replica": lambda model: model._replicate_for_data_parallel(),
}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("make", COPIES.values(), ids=COPIES)
def test_it_covers_each_module_and_public_method_until_reverted(make, fuse):
    model = make(dn.convert(Model(), recompute=True, fuse=fuse))
    calls = [model, model.encode, model.normed, model.parts["plain"], model.parts["plain"][1]]
    calls += [model.normed[2].forward, lambda x: model.wide(x.as_subclass(Noting))]
    assert all(map(is_covered, calls))
    assert not is_covered(model._private) and not is_covered(torch.no_grad()(model))
    assert model.twice(1) == 2 and inspect.isgeneratorfunction(model.steps)
    assert not is_covered(dn.revert(model).encode) and not is_covered(model.parts["plain"])
    assert all(type(vars(module)) is dict for module in model.modules())


@pytest.mark.parametrize("child", ["normed", "parts"])
def test_a_child_that_was_converted_by_itself_opens_its_own_block(child):
    model = dn.convert(Model())
    dn.convert(model.get_submodule(child), recompute=True)
    for _ in range(2):
        is_covered(model)
        assert [child == "parts", child == "normed"] == SEEN


def test_it_fuses_and_reports_as_without():
    model, x = dn.convert(Model(), recompute=True), torch.randn(3, 4)
    assert fused_calls(model, x) == [RELU]
    assert dn.report(model) == dn.report(model, x) == dn.report(dn.convert(Model()))
    assert inspect.signature(model.encode) == inspect.signature(Model().encode)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder, self.lstm = nn.TransformerEncoder(layer, 1), nn.LSTM(8, 8)
        self.heads = nn.ModuleList([nn.Bilinear(8, 8, 2)])

    def forward(self, x, padding):
        y = self.encoder(x, src_key_padding_mask=padding)
        for head in self.heads:
            y = head(y, self.lstm(y)[0])
        return y


@pytest.fixture
def sequences():
    stock = Sequences().eval()
    inputs = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    return stock, dn.convert(copy.deepcopy(stock), recompute=True), inputs


@pytest.mark.parametrize("frozen", [False, True])
def test_a_transformer_keeps_its_fast_path(sequences, frozen):
    """That path gives zeros for the padding."""
    *models, (x, padding) = sequences
    with torch.set_grad_enabled(frozen):
        outputs = [m.requires_grad_(not frozen).encoder(x, None, padding) for m in models]
    assert torch.equal(*outputs) and outputs[1][padding].eq(0).all()


def test_fx_gives_stocks_graph(sequences):
    *models, inputs = sequences
    stock, ours = map(torch.fx.symbolic_trace, models)
    assert ours.code == stock.code and torch.equal(ours(*inputs), stock(*inputs))
    assert b"dnnl" not in pickle.dumps(ours.lstm)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_and_export(sequences):
    stock, ours, inputs = sequences
    assert_close(torch.jit.script(ours)(*inputs), stock(*inputs))
    assert_close(torch.export.export(ours, inputs).module()(*inputs), stock(*inputs))


def test_it_compiles_in_one_graph_and_still_rebuilds():
    stock = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512))
    ours = dn.convert(nn.ModuleDict({"net": copy.deepcopy(stock)}), recompute=True).net
    x, results = torch.randn(256, 512), []
    for model in stock, ours:
        torch.compiler.reset()
        y = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
        saved = sum(each.nbytes for each in y.grad_fn.saved_tensors)
        results.append((saved, torch.autograd.grad(y.square().sum(), [*model.parameters()])))
    assert results[1][0] <= results[0][0] - x.nbytes
    assert_close(results[1][1], results[0][1], rtol=0, atol=0)


def test_hugging_face_sees_its_own_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    ours, ids = dn.convert(copy.deepcopy(stock), recompute=True), torch.tensor([[1, 4, 5]])
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    assert torch.equal(*(m.generate(ids, max_new_tokens=2) for m in (ours, stock)))
    assert_close(*(m(ids, output_hidden_states=True).hidden_states for m in (ours, stock)))


def test_lightning_finds_only_the_hooks_that_the_user_overrode():
    lightning = pytest.importorskip("lightning.pytorch")
    from lightning.pytorch.utilities.model_helpers import is_overridden

    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return Probe()(batch)

    task = dn.convert(Task(), recompute=True)
    assert is_covered(task.training_step) and is_overridden("training_step", task)
    assert not any(is_overridden(name, task) for name in ("validation_step", "forward", "setup"))
