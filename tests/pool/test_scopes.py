"""Which tensors the pool serves."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn
from torch_dnnl_norm._core import pool
from torch_dnnl_norm._core.pool import is_serving

from support.pooling import converted, images, large, network, train, usual_pool

pytestmark = usual_pool


def watch_backward(tensor, seen):
    tensor.register_hook(lambda _: seen.append(is_serving()))
    return tensor


def test_only_large_tensors_within_a_scope():
    model = converted()
    assert pool.holds(train(model, images()))  # Stock's tanh made it.
    assert not pool.holds(model(images()[..., :4, :4]))
    dn.empty_cache()  # Or else the pool would lend its idle memory.
    assert not is_serving() and not pool.holds(train(network(), images()))
    with dn.recompute():
        assert pool.holds(large()) and not pool.holds(torch.empty(1000))
        with ThreadPoolExecutor(1) as other_thread:
            assert not other_thread.submit(is_serving).result()
        model(images())
        assert is_serving()
    assert not is_serving()


@pytest.mark.parametrize("layer", [dn.BatchNorm2d(4), dn.LocalResponseNorm(3)], ids=type)
def test_an_operator_and_the_rest_of_its_backward_pass(layer):
    x, seen = images().requires_grad_(), []
    output = layer(watch_backward(x * 2, seen))
    assert pool.holds(output) and not is_serving()
    output.sum().backward()
    assert seen == [True] and pool.holds(x.grad) and not is_serving()


@pytest.mark.parametrize("kind", ["converted", "recompute"])
def test_backward_is_served_from_its_first_node_and_no_other_pass_is(kind):
    seen, other = [], images().requires_grad_()
    if kind == "converted":
        output = converted()(images())
    else:
        with dn.recompute():
            output = network()(images())
    loss = watch_backward(output.square().sum(), seen)
    watch_backward(other.sum(), seen).backward()
    loss.backward()
    watch_backward(other.sum(), seen).backward()
    assert seen == [False, True, False]


@pytest.mark.parametrize("reentrant", [True, False])
def test_backward_goes_on_after_checkpointed_blocks(reentrant):
    block, seen = dn.convert(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())), []
    x = watch_backward(images().requires_grad_() * 2, seen)
    for _ in range(3):
        x = checkpoint(block, x, use_reentrant=reentrant)
    x.sum().backward()
    assert seen == [True] and not is_serving()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_scope_open(error):
    def fail(*_):
        raise error

    model, x = converted(), images().requires_grad_()
    x.register_hook(fail)
    with pytest.raises(error):
        train(model, x)
    assert not is_serving()
    model[4].register_forward_hook(fail)
    with pytest.raises(error), dn.recompute():
        model(x)
    assert not is_serving()
    with pytest.raises(RuntimeError, match="expected weight to have shape"):
        dn.BatchNorm2d(5)(x)
    assert not is_serving()


def test_a_scope_that_another_thread_closes_does_not_disable_that_thread():
    scope = pool.scope()
    opener = threading.Thread(target=scope.__enter__)
    opener.start(), opener.join()
    scope.__exit__(None, None, None)
    with pool.scope():
        assert is_serving()
    assert not is_serving()


def test_a_compiled_model_has_no_graph_break_and_its_norms_are_served():
    stock, x = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()), images()
    compiled = torch.compile(dn.convert(copy.deepcopy(stock)), backend="aot_eager", fullgraph=True)
    output = train(compiled, x)
    torch.testing.assert_close(output, stock(x))
    assert pool.holds(output) and not is_serving()
