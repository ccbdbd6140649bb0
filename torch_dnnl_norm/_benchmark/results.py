"""What `benchmark` returns."""

from typing import NamedTuple

from .._core.tables import format_table

_OPERATORS_SHOWN = 4


class _Fields(NamedTuple):
    name: str
    seconds: float  # The median step.
    speedup: float  # Stock's seconds over these.
    memory: int  # Bytes held for backward.
    error: float  # The output's largest difference from stock's, relative to its largest value.


class Row(_Fields):
    """One way to run the model. It unpacks into the five fields above."""

    peak = 0  # The most bytes of tensors that are alive at once, beyond the inputs and the model.

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, peak={self.peak})"


class Benchmark(tuple[Row, ...]):
    """A row for each contender. Prints as a table."""

    title = ""
    within_noise: tuple[str, ...] = ()  # The rows whose time cannot be told from stock's.
    advice: tuple[str, ...] = ()  # Sentences on what would gain more.
    # The bytes that the "recompute" row holds, by the operator that made them, largest first.
    held_by: tuple[tuple[str, int], ...] = ()

    def __str__(self) -> str:
        header = "name", "time", "speedup", "memory", "peak", "error"
        rows = [
            (
                *(row.name, f"{row.seconds * 1e3:.4g} ms", f"{row.speedup:.2f}x"),
                *(f"{size / 2**20:.1f} MiB" for size in (row.memory, row.peak)),
                f"{row.error:.1e}",
            )
            for row in self
        ]
        notes = [
            f"{name}: the difference in time is within the noise" for name in self.within_noise
        ]
        if self.held_by:
            shown = self.held_by[:_OPERATORS_SHOWN]
            parts = ", ".join(f"{name} {size / 2**20:.1f} MiB" for name, size in shown)
            notes.insert(0, f"recompute still holds the results of: {parts}")
        return "\n".join([self.title, format_table(header, rows), *notes, *self.advice])

    __repr__ = __str__
