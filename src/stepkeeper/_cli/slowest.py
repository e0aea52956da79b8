"""Which rank the others wait for.

Ranks that exchange gradients leave each step together, so all record the same time per step, and a long
record may be a long wait. Where two ranks differ, the ends of their records tell work from waiting: a
rank that works longer ends later, while one that waits ends together with the rank that it waited for.
"""

import statistics
from typing import NamedTuple

import numpy as np

from stepkeeper import stats
from stepkeeper._cli.overview import Overview
from stepkeeper._observe.records import RankRecord
from stepkeeper.stats._collector import CPU
from stepkeeper.stats._labels import notes
from stepkeeper.stats._summary import format_secs

# A smaller share of the time per step is noise.
_LEAST_SHARE = 0.1
# How far the clocks of two machines are trusted to agree.
_CLOCK_ERROR_SECS = 0.01
_NOT_PER_STEP = ("restore", "data/replay")

Costs = dict[str, float]  # seconds per step, by name


class Verdict(NamedTuple):
    rank: int | None
    why: str

    def __str__(self) -> str:
        return self.why if self.rank is None else f"rank {self.rank} is the slowest: {self.why}"


def costs_per_step(record: RankRecord) -> Costs:
    """What the training thread of one rank recorded."""
    steps, names = record.attempt.steps_taken, set(record.on_training_thread) - set(_NOT_PER_STEP)
    rows = [row for row in record.rows if row.device == CPU and row.name in names]
    return {row.name: row.total_secs / steps for row in rows if steps > 0}


def slowest_rank(overview: Overview) -> Verdict | None:
    """None for a single process."""
    if overview.detailed.ranks == 1:
        return None
    costs = {rank: found for rank, record in overview.ranks.items() if (found := costs_per_step(record))}
    if len(costs) < 2:
        return Verdict(None, "too few ranks have recorded a step to compare them")
    period = statistics.median(overview.ranks[rank].attempt.secs_per_step for rank in costs)
    undecided = None
    for name, least, most, gap in _differences(costs, _LEAST_SHARE * period):
        more = f"{format_secs(gap)} more per step in {name!r} than rank {least}"
        is_work = name == "data" or name not in costs[least] or _ends_later(overview, name, most, least)
        if is_work:
            return Verdict(most, f"it spends {more}")
        if is_work is None:
            undecided = undecided or Verdict(None, f"rank {most} spends {more}, working or waiting")
        elif not undecided or undecided.rank is None:
            undecided = Verdict(least, f"rank {most} waits {format_secs(gap)} per step for it in {name!r}")
    return undecided or Verdict(
        None,
        "no rank stands out. One that only computes more slowly is hidden by the others' wait for it: "
        "put a span around the forward pass to see it",
    )


def _differences(costs: dict[int, Costs], least_gap: float) -> list[tuple[str, int, int, float]]:
    """Each name on which ranks differ, the ranks that spend least and most on it, and the gap."""
    found = []
    for name in {name for each in costs.values() for name in each}:
        by_cost = sorted((each.get(name, 0), rank) for rank, each in costs.items())
        (low, least), (high, most) = by_cost[0], by_cost[-1]
        if high - low > least_gap:
            found.append((name, least, most, high - low))
    return sorted(found, key=lambda each: (-each[3], each[0]))


def _ends_later(overview: Overview, name: str, rank: int, other: int) -> bool | None:
    """Whether `rank` ends later than `other` by about as much as it takes longer. None if unknown."""
    ours, theirs = _times(overview, rank, name), _times(overview, other, name)
    if not (common := ours.keys() & theirs.keys()):
        return None
    longer, later = np.array([np.subtract(ours[at], theirs[at]) for at in common]).T.clip(min=0) / 1e9
    same_clock = overview.ranks[rank].attempt.host == overview.ranks[other].attempt.host
    if not longer.any() or (not same_clock and np.average(longer, weights=longer) < 2 * _CLOCK_ERROR_SECS):
        return None
    return bool(np.average(later > longer / 2, weights=longer) > 0.5)


def _times(overview: Overview, rank: int, name: str) -> dict[int, tuple[int, int]]:
    """The duration and the end of each kept record, by its place among all that had this name."""
    try:
        devices = stats.load(overview.folder.records(overview.detailed.number, rank)).dev_stats
    except (OSError, ValueError):
        return {}
    nodes = [node for each in devices if each.device == CPU for node in each.node_stats]
    nodes = [node for node in nodes if node.node_name == name]
    dropped = (notes(name, nodes[0].timeline_label) or (0,))[0] if nodes else 0
    return {
        place: (node.all_end_rel_nanos, node.all_start_nanos + node.all_end_rel_nanos)
        for place, node in enumerate(nodes, dropped)
    }
