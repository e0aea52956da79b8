"""The metrics of a run of any length, reduced to what a plot can show."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from stepkeeper._history import RESERVED, BinnedCurve, by_importance, read_rows

RANGES = 1024
MAX_CURVES = 48


def read_curves(path: Path, foremost: Iterable[str] = ()) -> tuple[dict[str, BinnedCurve], int]:
    """Up to `MAX_CURVES` metrics, the `foremost` before any others, and how many more there are."""
    curves: dict[str, BinnedCurve] = {}
    chosen = dict.fromkeys(itertools.islice(foremost, MAX_CURVES))
    left_out: set[str] = set()
    for rows in read_rows(path):
        names = dict.fromkeys(name for shape in dict.fromkeys(map(tuple, rows)) for name in shape)
        for name in by_importance([name for name in names if name not in RESERVED]):
            if name not in chosen and len(chosen) == MAX_CURVES:
                left_out.add(name)
                continue
            chosen[name] = None
            having = [row for row in rows if name in row]
            try:
                steps, values = (_column(having, "step", np.int64), _column(having, name, np.float64))
            except (ValueError, TypeError, OverflowError):
                raise ValueError(f"{str(path)!r} has a value of {name!r} that is not a number") from None
            curves.setdefault(name, BinnedCurve(RANGES)).add(steps, values)
    return {name: curves[name] for name in chosen if name in curves}, len(left_out)


def _column(rows: Iterable[dict[str, Any]], name: str, dtype: type) -> Any:
    return np.fromiter([row[name] for row in rows], dtype)
