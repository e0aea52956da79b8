"""Several runs side by side, for `status` and the report."""

import itertools
import os
import textwrap
from collections.abc import Sequence

from stepkeeper._base import format_secs
from stepkeeper._history import Overview, Part, by_importance
from stepkeeper._run import format_rate, format_step, format_value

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
        latest = overview.newest.latest
        values = [format_value(latest[each]) if each in latest else "-" for each in metrics]
        rows.append([name, _state(overview), *_steps(overview), *_times(overview), *values])
    return rows


def _state(overview: Overview) -> str:
    texts = []
    if overview.diverged:
        texts.append("diverged")
    if overview.disk_trouble:
        texts.append("disk trouble")
    texts.append(str(overview.ending) if overview.state == "ended" else overview.state)
    return textwrap.shorten(", ".join(texts), _STATE_WIDTH, placeholder=" ...")


def _steps(overview: Overview) -> list[str]:
    saved, best = max(overview.checkpoints, default=overview.trainer_step), overview.newest.best_step
    reached = format_step(overview.step, overview.newest.total_steps)
    return [reached, *("-" if each is None else f"{each:,}" for each in (saved, best))]


def _times(overview: Overview) -> list[str]:
    rate = overview.steps_per_sec
    training = sum(share for part, _, share in overview.parts() if part == Part.TRAINING)
    return [format_rate(rate) if rate else "-", format_secs(overview.account.secs), f"{training:.0%}"]
