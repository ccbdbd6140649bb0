"""Times contenders side by side, so that a noisy machine treats them alike."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

_SHORTEST_SAMPLE = 2e-3  # Seconds. Quicker calls are timed in batches.


def _seconds(run: Callable[[], object], calls: int, cuda: bool) -> float:
    if cuda:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls
    began = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - began) / calls


def race(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Warms each contender up, times them in turn for `rounds`, and returns median seconds."""
    for run in contenders.values():
        run()
    cuda = torch.cuda.is_initialized()
    # One batch size for all, or the quickest would also get the warmest cache.
    calls = math.ceil(_SHORTEST_SAMPLE / max(_seconds(run, 1, cuda) for run in contenders.values()))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    gc.disable()
    try:
        for index in range(rounds):
            # Each inherits the cache from the one before it, so both neighbours take that turn.
            for name in names[:1] + (names[1:] if index % 2 else names[:0:-1]):
                samples[name].append(_seconds(contenders[name], calls, cuda))
    finally:
        gc.enable()
    return {name: statistics.median(times) for name, times in samples.items()}


def _capture(run: Callable[[], object], calls: int) -> Callable[[], None]:
    """The replay of `calls` calls. torch.cuda.graph would empty the allocator's cache each time."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()  # Libraries set up a new stream on first use, which a capture forbids.
        stream.synchronize()
        graph.capture_begin()
        for _ in range(calls):
            run()
        graph.capture_end()
    return graph.replay


def race_graphs(
    contenders: dict[str, Callable[[], object]], rounds: int, calls: int
) -> dict[str, float]:
    """As `race`, on CUDA graphs of `calls` calls each. Returns the seconds of one call."""
    seconds = race({name: _capture(run, calls) for name, run in contenders.items()}, rounds)
    torch.cuda.empty_cache()  # Each graph had a pool of its own.
    return {name: total / calls for name, total in seconds.items()}


def print_against_ours(
    title: str, rows: Iterable[tuple[str, Mapping[str, float]]], peers: Sequence[str]
) -> None:
    """Prints a row for each label, from its seconds by contender."""
    print_table(
        f"{title}. Each peer's time is a multiple of ours.",
        ["", "ours, ms", "ours / copy", *peers],
        [
            [label, 1e3 * t["ours"], t["ours"] / t["copy"]]
            + [t[name] / t["ours"] if name in t else "" for name in peers]
            for label, t in rows
        ],
    )


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table."""
    cells = [
        [f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row]
        for row in [header, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        padded = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)
