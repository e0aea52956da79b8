"""The report's figures. No text of the user's goes into one: plotly would read it as markup."""

import bisect
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import plotly.io

from stepkeeper._base import format_secs
from stepkeeper._history import BinnedCurve, RunFolder, by_importance, read_columns

RANGES = 1024
OVERLAID_RANGES = 256  # smoother, or one noisy line would hide the others
MAX_CURVES = 48

_LINE, _BAND, _BAD, _GRID = "#2563c9", "#a9c3ee", "#d1382f", "#e8ebf0"
_RUN_COLORS = (_LINE, "#e08214", "#2a9d63", "#c73e78", "#7d54c2", "#17a5b8", "#8c5a3c", "#9aa51c", "#59616f")

_LOSS = re.compile(r"loss|err|perplexity|ppl|mse|mae|nll", re.IGNORECASE)
_WIDE = 100  # the ratio from which its axis is logarithmic


def read_curves(
    folder: RunFolder, foremost: Iterable[str] = (), ranges: int = RANGES
) -> tuple[dict[str, BinnedCurve], int]:
    """Up to `MAX_CURVES` metrics, the `foremost` before any others, and how many more there are."""
    curves: dict[str, BinnedCurve] = {}
    chosen = dict.fromkeys(itertools.islice(foremost, MAX_CURVES))
    left_out: set[str] = set()
    for names, column in read_columns(folder):
        for name in by_importance(names):
            if name not in chosen and len(chosen) == MAX_CURVES:
                left_out.add(name)
                continue
            chosen[name] = None
            try:
                steps, values = column(name)
            except ValueError, TypeError, OverflowError:
                where = folder.name(folder.metrics)
                raise ValueError(f"{where!r} has a value of {name!r} that is not a number") from None
            curves.setdefault(name, BinnedCurve(ranges)).add(steps, values)
    return {name: curves[name] for name in chosen if name in curves}, len(left_out)


def curve(binned: BinnedCurve, resumed_at: Sequence[int], metric: str | None) -> str:
    """The mean as a line over the band from least to greatest, and a dotted line at each resume.

    With no `metric` it is of seconds.
    """
    steps, mean, low, high = _points(binned)
    edge = {"x": steps, "mode": "lines", "line": {"width": 1, "color": _BAND}}
    band = [
        edge | {"y": low, "name": "least"},
        edge | {"y": high, "name": "greatest", "fill": "tonexty", "fillcolor": _BAND},
    ]
    is_reduced = low != high
    line = _line(steps, mean, "mean" if is_reduced else "", _LINE)
    shapes = [_upright(step, "#7b8494", "dot") for step in resumed_at]
    shapes += [_upright(step, _BAD, "solid") for step in binned.not_finite_at()[:20]]
    return _figure([*band * is_reduced, line], _y_axis(metric, mean, low, high), shapes)


def overlay(curves: Sequence[BinnedCurve | None], metric: str | None) -> str:
    """The mean of each run that has the `metric`, named by the run's number."""
    lines, crosses = [], []
    for at, binned in enumerate(curves):
        steps, mean, _, _ = _points(binned or BinnedCurve())
        lines.append(_line(steps, mean, f"run {at + 1}", color_of_run(at)))
        if binned and (bad := binned.not_finite_at()) and steps:
            last = max(bisect.bisect(steps, bad[0]) - 1, 0)
            marker = {"symbol": "x", "size": 10, "color": color_of_run(at)}
            crosses.append(
                {"x": bad[:1], "y": [mean[last]], "mode": "markers", "marker": marker, "hoverinfo": "skip"}
            )
    means = [value for line in lines for value in line["y"]]
    return _figure([*lines, *crosses], _y_axis(metric, means, means, means), [])


def color_of_run(number: int) -> str:
    return _RUN_COLORS[number % len(_RUN_COLORS)]


def _points(binned: BinnedCurve) -> list[list[float]]:
    steps, *values = binned.points()
    return [steps.round().tolist(), *([float(f"{each:.7g}") for each in row.tolist()] for row in values)]


def _line(steps: list[float], values: list[float], name: str, color: str) -> dict[str, Any]:
    mode = "lines" if len(steps) > 60 else "lines+markers"
    style = {"line": {"width": 1.5, "color": color}, "marker": {"size": 5}}
    return {"x": steps, "y": values, "name": name, "mode": mode, **style}


def _y_axis(metric: str | None, means: list[float], low: list[float], high: list[float]) -> dict[str, Any]:
    """Logarithmic for a loss that spans orders of magnitude, or its first steps would flatten the rest."""
    if metric is None:
        return _seconds_axis(low, high)
    is_wide = bool(means) and min(means) > 0 and max(means) >= _WIDE * min(means)
    if is_wide and _LOSS.search(metric):
        return {"type": "log", "dtick": 1 if max(means) < 1e9 * min(means) else None, "exponentformat": "e"}
    return {"exponentformat": "e"}


def _seconds_axis(low: list[float], high: list[float]) -> dict[str, Any]:
    """Logarithmic, or one slow first step would flatten all the others."""
    least, greatest = max(min(low, default=1), 1e-9), max(high, default=1)
    if greatest < 8 * least:
        return {"rangemode": "tozero", "tickformat": ".3~s", "ticksuffix": "s"}
    factors = (1, 2, 5) if greatest < 300 * least else (1,)
    ticks = [factor * 10.0**power for power in range(-9, 6) for factor in factors]
    texts = list(map(format_secs, ticks))
    return {"type": "log", "tickvals": ticks, "ticktext": texts, "hoverformat": ".3~s"}


def _upright(step: int, color: str, dash: str) -> dict[str, Any]:
    place = {"x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "paper"}
    return {"type": "line", **place, "line": {"width": 1, "color": color, "dash": dash}}


def _figure(data: list[dict[str, Any]], y_axis: dict[str, Any], shapes: list[dict[str, Any]]) -> str:
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True}
    layout = {
        "xaxis": axis | {"title": {"text": "step", "standoff": 4}, "hoverformat": ",d"},
        "yaxis": axis | y_axis,
        "hovermode": "x unified",
        "shapes": shapes,
        "margin": {"l": 48, "r": 12, "t": 6, "b": 36},
        "showlegend": False,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#4a5261"},
    }
    html: str = plotly.io.to_html(
        {"data": data, "layout": layout},
        config={"displayModeBar": False, "responsive": True},
        include_plotlyjs=False,
        full_html=False,
        default_height="220px",
        validate=False,
    )
    return html
