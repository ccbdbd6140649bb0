"""What `benchmark` returns."""

from typing import NamedTuple

from .._core.tables import format_table


class Row(NamedTuple):
    """One way to run the model."""

    name: str
    seconds: float  # The median step.
    speedup: float  # Stock's seconds over these.
    memory: int  # Bytes held for backward.
    error: float  # The output's largest difference from stock's, relative to its largest value.


class Benchmark(tuple[Row, ...]):
    """A row for each contender. Prints as a table."""

    title = ""
    within_noise: tuple[str, ...] = ()  # The rows whose time cannot be told from stock's.

    def __str__(self) -> str:
        header = "name", "time", "speedup", "memory", "error"
        rows = [
            (
                *(row.name, f"{row.seconds * 1e3:.4g} ms", f"{row.speedup:.2f}x"),
                *(f"{row.memory / 2**20:.1f} MiB", f"{row.error:.1e}"),
            )
            for row in self
        ]
        notes = [
            f"{name}: the difference in time is within the noise" for name in self.within_noise
        ]
        return "\n".join([self.title, format_table(header, rows), *notes])

    __repr__ = __str__
