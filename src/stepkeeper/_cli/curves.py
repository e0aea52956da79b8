"""The metrics of a run of any length, reduced to what a plot can show."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from stepkeeper._observe.envelope import Envelope
from stepkeeper._observe.metrics_file import RESERVED, read_rows

RANGES = 1024
MAX_CURVES = 48


def read_curves(path: Path) -> tuple[dict[str, Envelope], int]:
    """The first `MAX_CURVES` metrics that were logged, and how many more there are."""
    curves: dict[str, Envelope] = {}
    left_out: set[str] = set()
    for rows in read_rows(path):
        names = dict.fromkeys(name for shape in dict.fromkeys(map(tuple, rows)) for name in shape)
        for name in (name for name in names if name not in RESERVED):
            if name not in curves and len(curves) == MAX_CURVES:
                left_out.add(name)
                continue
            having = [row for row in rows if name in row]
            try:
                steps, values = (_column(having, "step", np.int64), _column(having, name, np.float64))
            except (ValueError, TypeError, OverflowError):
                raise ValueError(f"{str(path)!r} has a value of {name!r} that is not a number") from None
            curves.setdefault(name, Envelope(RANGES)).add(steps, values)
    return curves, len(left_out)


def _column(rows: Iterable[dict[str, Any]], name: str, dtype: type) -> Any:
    return np.fromiter([row[name] for row in rows], dtype)
