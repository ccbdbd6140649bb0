"""ResNet-50's layers on a GPU, as eager calls and as CUDA-graph replays, and whole models.

On a fast GPU many layers take less time than their Python calls. A replay leaves those out.
"""

import copy
import itertools
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

import torch_dnnl_norm as dn

from . import contenders, models, timing
from .contenders import LAYOUTS, Layer
from .layers import RESNET50

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
BATCHES = (32, 128)
# As in RESNET50, for the layers that end a block, and so add a residual.
BLOCK_ENDS = [(256, 56, 3), (512, 28, 4), (1024, 14, 6), (2048, 7, 3)]
MODELS = ("resnet50", "mobilenet_v2")
NAMES = ("copy", "ours", "stock eager", "torch.compile")


def run(args: Namespace) -> dict:
    if args.device != "cuda" and not args.miniature:
        raise SystemExit("the gpu suite needs --device cuda")
    results = {}
    for dtype in DTYPES:
        name = str(dtype).removeprefix("torch.")
        if args.only and name not in args.only:
            continue
        for residual, fusion in ((False, "BatchNorm + ReLU"), (True, "BatchNorm + add + ReLU")):
            title = f"{fusion}, {name} training"
            results[title] = _race_layers(args, title, dtype, residual)
        if dtype != torch.float32:
            title = f"Training step under {name} autocast"
            results[title] = _race_models(args, title, dtype)
    return results


def _race_layers(args: Namespace, title: str, dtype: torch.dtype, residual: bool) -> dict:
    """Seconds for all of the shapes, by layout, batch, way of calling, and contender."""
    shapes = BLOCK_ENDS if residual else RESNET50
    totals: dict[str, Counter] = defaultdict(Counter)
    rows = []
    for layout, batch in itertools.product(LAYOUTS, BATCHES):
        # Inductor is slow to compile, so it runs only where a GPU is busiest.
        skipped = args.skip if batch == max(BATCHES) else [*args.skip, "torch.compile"]
        names = [name for name in NAMES if name not in skipped]
        for channels, side, count in shapes[:1] if args.miniature else shapes:
            shape = (2, 4, 3, 3) if args.miniature else (batch, channels, side, side)
            layer = Layer(shape, layout, dtype, args.device, True, residual)
            calls = contenders.batch_norm(layer, names, "relu")
            ways = {"eager": timing.race(calls, args.rounds)}
            if args.device == "cuda":
                ways["graph"] = timing.race_graphs(calls, args.rounds, layer.period)
            for way, times in ways.items():
                label = f"{layout} batch {batch} {way}"
                totals[label].update({name: count * seconds for name, seconds in times.items()})
                if args.detail or way == "graph":
                    rows.append((f"{label} {channels}x{side}x{side}", times))
    rows += [(f"{label} total", times) for label, times in totals.items()]
    timing.print_against_ours(title, rows, [name for name in NAMES[2:] if name not in args.skip])
    return totals


def _autocast_step(model: nn.Module, images: Tensor, dtype: torch.dtype) -> Callable[[], None]:
    labels = torch.zeros(len(images), dtype=torch.int64, device=images.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(images.device.type, dtype):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    return step


def _model(name: str, miniature: bool) -> nn.Module:
    if miniature:
        return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    import torchvision  # The layers' figures do not need it.

    return torchvision.models.get_model(name)


def _race_models(args: Namespace, title: str, dtype: torch.dtype) -> dict:
    results = {}
    for name, (layout, order) in itertools.product(MODELS, models.LAYOUTS.items()):
        stock = _model(name, args.miniature).to(args.device, memory_format=order)
        pair = {"stock eager": stock, "ours": dn.convert(copy.deepcopy(stock))}
        for batch in BATCHES:
            shape = (2, 3, 3, 3) if args.miniature else (batch, 3, 224, 224)
            images = torch.randn(shape, device=args.device).contiguous(memory_format=order)
            steps = {label: _autocast_step(model, images, dtype) for label, model in pair.items()}
            results[f"{name} {layout} batch {batch}"] = timing.race(steps, args.rounds)
    rows = [
        [label, 1e3 * times["ours"], times["stock eager"] / times["ours"]]
        for label, times in results.items()
    ]
    timing.print_table(title, ["", "ours, ms", "stock / ours"], rows)
    return results
