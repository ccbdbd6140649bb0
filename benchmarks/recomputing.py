"""`recompute` beside its peers, and the largest batch that trains within a limit on memory.

Each batch is tried in a process of its own, which runs this file.
"""

import contextlib
import copy
import os
import resource
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import torch_dnnl_norm as dn

from . import memory, process, timing, workloads, zoo

_BUDGET = 0.3
_LIMIT = 1 << 30
_OUT_OF_MEMORY = 3


def _convolutions(module: nn.Module) -> int:
    return sum(isinstance(each, nn.Conv2d) for each in module.modules())


def checkpoint_blocks(module: nn.Module) -> nn.Module:
    """A block is the smallest module with more than one convolution, or a lone layer beside one."""
    for child in module.children():
        parts = [_convolutions(part) for part in child.children()]
        if sum(count > 1 for count in parts) > 1:
            checkpoint_blocks(child)
        elif sum(parts) > 0:
            child.forward = partial(checkpoint, child.forward, use_reentrant=False)
    return module


def _forward(model: Callable, x: Tensor, block: Callable = contextlib.nullcontext) -> Tensor:
    with block():
        return zoo.loss(model(x))


def _peers(stock: nn.Module, x: Tensor, skip: list[str]) -> dict[str, Callable[[], Tensor]]:
    converted = dn.convert(copy.deepcopy(stock))
    forwards = {
        "stock": partial(_forward, stock, x),
        "checkpoint": partial(_forward, checkpoint_blocks(copy.deepcopy(stock)), x),
        "convert": partial(_forward, converted, x),
        "recompute": partial(_forward, converted, x, dn.recompute),
        "recompute, no convolutions": partial(
            _forward, converted, x, partial(dn.recompute, convolutions=False)
        ),
        "convert, compiled": partial(_forward, torch.compile(converted), x),
        "recompute, compiled": partial(_forward, torch.compile(converted), x, dn.recompute),
    }
    if "torch.compile" not in skip:
        budget = partial(torch._functorch.config.patch, activation_memory_budget=_BUDGET)
        # A function of its own, or it would be given the graph that has no budget.
        within_budget = torch.compile(lambda x: stock(x))
        forwards["Inductor"] = partial(_forward, torch.compile(stock), x)
        forwards[f"Inductor, budget {_BUDGET}"] = partial(_forward, within_budget, x, budget)
    return forwards


def run_peers(args: Namespace) -> dict:
    batch, last = 16 if args.device == "cpu" else 64, torch.channels_last
    results = {}
    for name, model in zoo.models(args.only or ["mobilenet_v2"]):
        torch.compiler.reset()
        x = torch.randn(batch, 3, 224, 224, device=args.device).contiguous(memory_format=last)
        forwards = _peers(model.to(args.device, memory_format=last), x, args.skip)
        results[name] = memory.measure(forwards, args)
    memory.print_figures(f"Float32 forward and backward in NHWC, at batch {batch}.", results)
    return results


def _with_checkpoints(model: nn.Module, class_name: str) -> nn.Module:
    blocks = [module for module in model.modules() if type(module).__name__ == class_name]
    if not blocks:
        sys.exit(f"{type(model).__name__} has no {class_name} to checkpoint")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def run_any_model(args: Namespace) -> dict:
    results = {}
    for name in args.only or workloads.BUILDERS:
        stock, x, block = workloads.build(name)
        stock, x = stock.to(args.device), x.to(args.device)
        forwards = {
            "stock": partial(_forward, stock, x),
            "recompute": partial(_forward, dn.convert(copy.deepcopy(stock)), x, dn.recompute),
        }
        if block is not None and "checkpoint" not in args.skip:
            checkpointed = _with_checkpoints(copy.deepcopy(stock), block)
            forwards["checkpoint"] = partial(_forward, checkpointed, x)
        results[name] = memory.measure(forwards, args)
    memory.print_figures("Float32 forward and backward.", results)
    return results


def _trains(name: str, contender: str, batch: int) -> bool:
    plain = {k: v for k, v in os.environ.items() if not k.startswith(process.ALLOCATOR_SETTINGS)}
    command = [sys.executable, "-m", __name__, name, contender, str(batch)]
    done = subprocess.run(command, env=plain, capture_output=True, text=True)
    if done.returncode not in (0, _OUT_OF_MEMORY):
        sys.exit(f"{contender} at batch {batch} failed for another reason:\n{done.stderr}")
    return done.returncode == 0


def _train_within_limit(name: str, contender: str, batch: int) -> None:
    model = zoo.build(name).to(memory_format=torch.channels_last)
    if contender != "stock":
        dn.convert(model, recompute=contender == "recompute")

    def step(count: int, side: int) -> None:
        x = torch.empty(count, 3, side, side, memory_format=torch.channels_last).normal_()
        zoo.loss(model(x)).backward()

    step(2, 32)  # So that the gradients and the libraries exist.
    resource.setrlimit(resource.RLIMIT_DATA, [process.status("VmData") + _LIMIT] * 2)
    try:
        for _ in range(2):
            step(batch, 224)
    except (MemoryError, RuntimeError) as error:
        # oneDNN reports a failed allocation as a primitive that it could not create.
        if isinstance(error, MemoryError) or any(w in str(error) for w in ("alloc", "could not")):
            os._exit(_OUT_OF_MEMORY)
        raise


def _largest(trains: Callable[[int], bool], guess: int) -> int:
    fits, fails = 0, guess
    while trains(fails):
        fits, fails = fails, 2 * fails
    while fails - fits > 1:
        middle = (fits + fails) // 2
        fits, fails = (middle, fails) if trains(middle) else (fits, middle)
    return fits


def run_batches(args: Namespace) -> dict:
    contenders, results = ("stock", "convert", "recompute"), {}
    for name in args.only or ["mobilenet_v2", "resnet50"]:
        results[name] = {each: _largest(partial(_trains, name, each), 16) for each in contenders}
    timing.print_table(
        f"The largest batch that takes two steps within {_LIMIT >> 20} MiB more than a tiny one",
        ["", *contenders],
        [[name, *figures.values()] for name, figures in results.items()],
    )
    return results


if __name__ == "__main__":
    _train_within_limit(sys.argv[1], sys.argv[2], int(sys.argv[3]))
