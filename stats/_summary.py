"""The table of where the time went."""

from collections.abc import Sequence
from typing import NamedTuple

from stepkeeper._base import format_secs, printable


class SummaryRow(NamedTuple):
    """All records of one name on one device, those that were dropped included."""

    device: str
    name: str
    count: int  # type: ignore[assignment]
    errors: int
    missed: int
    total_secs: float
    mean_secs: float
    p50_secs: float
    p99_secs: float
    max_secs: float


class Summary(list[SummaryRow]):
    """A list of rows that prints as a table."""

    def __str__(self) -> str:
        header = ["device", "name", "count", "errors", "missed", "total", "mean", "p50", "p99", "max"]
        cells = [[*row[:2], *map("{:,}".format, row[2:5]), *map(format_secs, row[5:])] for row in self]
        return format_table([header, *cells], text_columns=2)


def format_table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Align the first `text_columns` columns left and the others right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'<' if at < text_columns else '>'}{width}}}" for at, width in enumerate(widths))
    return "\n".join(line.format(*row).rstrip() for row in rows)
