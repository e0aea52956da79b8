"""Several runs side by side, for `status` and the report."""

import itertools
import os
import textwrap
from collections.abc import Sequence

from stepkeeper._base import format_secs
from stepkeeper._history import Overview, Part, by_importance
from stepkeeper._run import format_metrics, format_rate

TEXT_COLUMNS = 2
_MOST_METRICS, _STATE_WIDTH = 6, 36


def names_of(overviews: Sequence[Overview]) -> list[str]:
    """Their locations, less the folders that all are in."""
    parts = [os.path.normpath(each.folder.location).split("/") for each in overviews]
    levels = zip(*(each[:-1] for each in parts), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return [
        "/".join(each[shared:]) if shared else one.folder.location
        for each, one in zip(parts, overviews, strict=True)
    ]


def metrics_of(overviews: Sequence[Overview]) -> list[str]:
    return by_importance(dict.fromkeys(name for each in overviews for name in each.newest.latest))


def table(overviews: Sequence[Overview]) -> list[list[str]]:
    metrics = metrics_of(overviews)[:_MOST_METRICS]
    rows = [["run", "state", "step", "saved", "best", "speed", "wall time", "training", *metrics]]
    for name, overview in zip(names_of(overviews), overviews, strict=True):
        latest, rate, total = overview.newest.latest, overview.steps_per_sec, overview.newest.total_steps
        values = [format_metrics({"": latest[each]})[0][1:] if each in latest else "-" for each in metrics]
        step = f"{overview.step:,}" + (f"/{total:,}" if total else "")
        saved = max(overview.checkpoints, default=overview.trainer_step)
        steps = ["-" if each is None else f"{each:,}" for each in (saved, overview.newest.best_step)]
        training = sum(share for part, _, share in overview.parts() if part == Part.TRAINING)
        times = format_rate(rate) if rate else "-", format_secs(overview.account.secs), f"{training:.0%}"
        rows.append([name, _state(overview), step, *steps, *times, *values])
    return rows


def _state(overview: Overview) -> str:
    state = str(overview.ending) if overview.state == "ended" else overview.state
    troubles = ["diverged"] * bool(overview.diverged) + ["disk trouble"] * bool(overview.disk_trouble)
    return textwrap.shorten(", ".join([*troubles, state]), _STATE_WIDTH, placeholder=" ...")
