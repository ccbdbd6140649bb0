"""Converted models train as stock ones do under Lightning, Accelerate and weight averaging."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import torch_dnnl_norm as dn

from support.blocks import ADD_RELU, RELU
from support.model_checks import fused_calls, randomize
from support.rebuilding import counting_rebuilds

FUSED = [RELU, ADD_RELU]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.conv, self.bn = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x)
        return self.head(F.relu(self.bn(self.conv(x)) + x).mean((2, 3)))


def batches(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(32, 3, 8, 8, generator=generator, dtype=torch.float64).to(dtype)
    return DataLoader(TensorDataset(images, torch.randint(4, (32,), generator=generator)), 8)


def first_images(dtype=torch.float64):
    return next(iter(batches(dtype)))[0]


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def assert_as_near_as_stock(train, model, precision):
    """In bfloat16, fusing rounds less often, so stock is no oracle. Stock in float64 is."""
    exact = train(copy.deepcopy(model).double(), None).state_dict()

    def error(trained):
        state = trained.state_dict()
        return torch.cat([(state[name] - exact[name]).flatten() for name in exact]).norm()

    stock = train(copy.deepcopy(model), precision)
    ours = train(dn.convert(model), precision)
    assert 0 < error(ours) < 2 * error(stock)
    return ours


def average(model):
    averaged, optimizer = swa_utils.AveragedModel(model), optimizer_for(model)
    for images, labels in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        averaged.update_parameters(model)
    swa_utils.update_bn(batches(), averaged)
    return averaged


@pytest.mark.parametrize("fuse", [True, False])
def test_weight_averaging_and_update_bn(fuse):
    model = randomize(Net().double())
    stock, ours = average(copy.deepcopy(model)), average(dn.convert(model, fuse=fuse))
    assert_close(ours.state_dict(), stock.state_dict())
    assert ours.module.bn.momentum == 0.1
    assert_close(ours.eval()(first_images()), stock.eval()(first_images()))
    assert fused_calls(ours, first_images()) == (FUSED if fuse else [(None, False)] * 2)


@pytest.fixture(scope="module")
def lightning():
    return pytest.importorskip("lightning.pytorch")


@pytest.fixture(scope="module")
def classifier(lightning):
    """Its own `forward` has a norm, and Lightning patches and inspects its class."""

    class Classifier(lightning.LightningModule, Net):
        forward = Net.forward

        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            return optimizer_for(self)

    return Classifier


@pytest.fixture
def trainer(lightning, tmp_path):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lambda **options: lightning.Trainer(
        accelerator="cpu", default_root_dir=tmp_path, **quiet, **options
    )


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
class TestLightning:
    def test_recomputes_with_the_same_bits(self, classifier, trainer):
        models, rebuilds = [dn.convert(classifier())], []
        models.append(dn.convert(copy.deepcopy(models[0]), recompute=True))
        for model in models:
            with counting_rebuilds() as run:
                trainer(max_epochs=1).fit(model, batches(torch.float32), batches(torch.float32))
            rebuilds.append(len(run))
        assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
        assert rebuilds[0] == 0 and rebuilds[1] >= 4

    def test_fits_validates_and_resumes(self, classifier, trainer, tmp_path):
        def fit(model, epochs, resume=None):
            run = trainer(max_epochs=epochs, precision="64-true", accumulate_grad_batches=2)
            run.fit(model, batches(), batches(), ckpt_path=resume)
            return run

        stock = randomize(classifier().double())
        fit(dn.convert(copy.deepcopy(stock)), 1).save_checkpoint(tmp_path / "first.ckpt")
        ours = dn.convert(classifier().double())
        resumed, whole = fit(ours, 2, tmp_path / "first.ckpt"), fit(stock, 2)
        assert_close(ours.state_dict(), stock.state_dict())
        assert_close(resumed.callback_metrics, whole.callback_metrics)
        assert fused_calls(ours, first_images()) == FUSED

    def test_averages_weights(self, lightning, classifier, trainer):
        stock = randomize(classifier().double())
        ours = dn.convert(copy.deepcopy(stock))
        for model in stock, ours:
            averaging = lightning.callbacks.StochasticWeightAveraging(0.05, 1, 1, device="cpu")
            trainer(max_epochs=2, precision="64-true", callbacks=averaging).fit(model, batches())
        assert_close(ours.state_dict(), stock.state_dict())
        assert fused_calls(ours, first_images()) == FUSED

    def test_mixed_precision(self, classifier, trainer):
        def train(model, precision):
            data = batches(model.head.weight.dtype)
            trainer(max_epochs=1, precision=precision or "64-true").fit(model, data)
            return model

        ours = assert_as_near_as_stock(train, randomize(classifier()), "bf16-mixed")
        with torch.autocast("cpu"):
            assert fused_calls(ours, first_images(torch.float32)) == FUSED


@pytest.fixture
def accelerated():
    """Trains a model with Accelerate. It keeps its settings for the process, unless told not to."""
    accelerate = pytest.importorskip("accelerate")

    def train(model, precision, keep_fp32_wrapper=True):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
        )
        data = batches(model.head.weight.dtype)
        model, optimizer, data = accelerator.prepare(model, optimizer_for(model), data)
        for images, labels in data:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(images), labels))
                optimizer.step()
                optimizer.zero_grad()
        return accelerator.unwrap_model(model, keep_fp32_wrapper=keep_fp32_wrapper)

    yield train
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


class TestAccelerate:
    def test_trains_as_stock(self, accelerated):
        model = randomize(Net().double())
        stock, ours = accelerated(copy.deepcopy(model), None), accelerated(dn.convert(model), None)
        assert_close(ours.state_dict(), stock.state_dict())
        assert fused_calls(ours, first_images()) == FUSED

    def test_mixed_precision(self, accelerated):
        ours = assert_as_near_as_stock(accelerated, randomize(Net()), "bf16")
        assert ours(first_images(torch.float32)).dtype == torch.float32
        assert fused_calls(ours, first_images(torch.float32)) == FUSED

    def test_unwrapping_ends_mixed_precision(self, accelerated):
        ours, stock = accelerated(dn.convert(Net()), "bf16", keep_fp32_wrapper=False), Net()
        stock.load_state_dict(ours.state_dict())
        images = first_images(torch.float32)
        assert_close(ours(images), stock(images))
        assert fused_calls(ours, images) == FUSED
