"""How calls on CUDA tensors fit in with streams, graphs and devices."""

import pytest
import torch

from torch_dnnl_norm.functional import batch_norm

from support.kernel_calls import launch_every_kernel as step
from support.marks import each_layout

SHAPE = 6, 24, 30, 30


def assert_same(actual, expected):
    assert all(torch.equal(a.cpu(), e.cpu()) for a, e in zip(actual, expected, strict=True))


@pytest.mark.gpu
@each_layout
def test_runs_on_the_current_stream_without_waiting(layout):
    source = layout(torch.randn(SHAPE, device="cuda"))
    expected, x, stream = step(source), torch.zeros_like(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(x)  # Fills this stream's memory pool, since growing it may wait.
        x.clone().copy_(source)
        torch.cuda._sleep(2 * 10**9)  # About a second. A kernel on another stream would see zeros.
        awake = stream.record_event()
        actual = step(x.copy_(source))
        assert not awake.query()
    stream.synchronize()
    assert_same(actual, expected)


@pytest.mark.gpu
@each_layout
def test_cuda_graph(layout):
    x, graph = layout(torch.randn(SHAPE, device="cuda")), torch.cuda.CUDAGraph()
    step(x)
    with torch.cuda.graph(graph):
        captured = step(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_same(captured, step(x))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_inputs_device():
    x = torch.randn(SHAPE)
    with torch.cuda.device(0):
        actual = step(x.to("cuda:1"))
        assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        assert_same(actual, step(x.cuda()))


@pytest.mark.parametrize("name", ["running_mean", "running_var", "weight", "bias", "residual"])
def test_tensors_on_different_devices(device, name):
    x = torch.randn(4, 3, device=device)
    arguments = {key: torch.ones(3, device=device) for key in ("running_mean", "running_var")}
    others = ["meta"] if device == "cpu" else ["cpu", "cuda:1"][: torch.cuda.device_count()]
    for other in others:
        arguments[name] = torch.ones(x.shape if name == "residual" else 3, device=other)
        with pytest.raises(RuntimeError, match=f"expected {name} to be on the input's device"):
            batch_norm(x, **arguments)
