"""Where this attempt's time has gone so far, read off the training thread's records."""

import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np

from stepkeeper._loop import CHECKPOINT, EPOCH_END, SNAPSHOT, WAIT, StepCounters
from stepkeeper.stats import END, START, THREAD, Records, Series, StepStatsCollector, Totals, series_lock

from ._binned_curve import BinnedCurve
from ._records import Part, TimeSplit

SPAN_SUFFIX = " (span)"  # of a user's span that has the name of one of the run's own records
DATA_SPAN = "data" + SPAN_SUFFIX

# These never overlap one another or a job.
_PARTS = {
    "step": Part.TRAINING,
    "data": Part.DATA,
    "data/replay": Part.START_UP,
    EPOCH_END: Part.EPOCH_END,
    CHECKPOINT: Part.STALLS,
    f"{CHECKPOINT}/hold": Part.STALLS,
    SNAPSHOT: Part.STALLS,
    CHECKPOINT + WAIT: Part.STALLS,
}
OWN_RECORDS = frozenset({*_PARTS, "restore", "checkpoint/write"})

_first_run = threading.Lock()


def start_of_attempt() -> float:
    """On the monotonic clock. A script's first run began with its process: imports are start-up too."""
    now, stat = time.monotonic(), Path("/proc/self/stat")
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    if not _first_run.acquire(blocking=False) or is_interactive or not stat.exists():
        return now
    ticks = int(stat.read_bytes().rpartition(b")")[2].split()[19])
    return now - max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0)


class Ledger:
    """Adds up differences, since the collector may be older than the run and may be cleared during it."""

    def __init__(self, stats: StepStatsCollector, counters: StepCounters, started: float) -> None:
        self._stats, self._counters = stats, counters
        self.started = started
        self._parts: dict[str, str] = dict(_PARTS)
        self._start_up_secs: float | None = None  # None while it lasts
        self.last_step_end = started  # or the end of start-up
        self.first_step_secs: float | None = None  # from the start until it began
        self.step_times = BinnedCurve()
        self._next_step = 0
        self._secs: Counter[str] = Counter()
        self._seen = {row.name: stats.series(row.name).totals for row in stats.summary()}

    def start_no_earlier_than(self, earliest: float) -> None:
        """A launcher may start the process while the attempt before it still runs."""
        self.started = min(max(self.started, earliest), time.monotonic())

    def continue_curve(self, step_times: BinnedCurve) -> None:
        self.step_times = step_times

    def go_on_from(self, step: int) -> None:
        self._next_step = step
        self.step_times.cut(step)

    def add_job(self, job: str) -> None:
        with series_lock:
            for name in (job, job + WAIT):
                series = self._stats.series(name)
                series.fold()
                self._seen[name] = series.totals
                self._parts[name] = Part.JOB + job

    def end_start_up(self) -> None:
        """All the time so far that is in no other part was start-up. A later call moves its end."""
        with series_lock:
            secs = self.split().secs
            self._start_up_secs = secs - sum(self._secs.values())
            self.last_step_end = self.started + secs

    def split(self) -> TimeSplit:
        """The totals now. Any thread may ask."""
        with series_lock:
            for name, part in list(self._parts.items()):
                self._read(name, part)
            secs = time.monotonic() - self.started
            start_up = self._start_up_secs
            if start_up is None:
                start_up = secs - sum(self._secs.values())
            return TimeSplit(self._counters.step, secs, dict(self._secs + Counter({Part.START_UP: start_up})))

    def _read(self, name: str, part: str) -> None:
        series = self._stats.series(name)
        series.fold()
        before, now = self._seen.get(name) or Totals(), series.totals
        if now.count < before.count or now.total_ns < before.total_ns:  # the collector has been cleared
            before = Totals()
        self._seen[name] = now
        self._secs[part] += (now.total_ns - before.total_ns) / 1e9  # type: ignore[assignment]
        if part == Part.TRAINING and now.count > before.count:
            self._note_steps(series, now.count - before.count, now.total_ns - before.total_ns, before.max_ns)

    def _note_steps(self, series: Series, count: int, total_ns: int, old_max_ns: int) -> None:
        ring = series.newest()
        places = np.arange(series.count - min(count, ring.shape[1]), series.count)
        recent = ring[:, places % (ring.shape[1] or 1)]
        durations = recent[END] - recent[START]
        self.last_step_end = int(recent[END, -1]) / 1e9 if len(durations) else time.monotonic()
        if self.first_step_secs is None and len(durations):
            left_ring_ns = total_ns - int(durations.sum())
            self.first_step_secs = (int(recent[START, 0]) - left_ring_ns) / 1e9 - self.started
        if waited := _share_spent_in(self._stats.series(DATA_SPAN), recent) * total_ns / 1e9:
            self._secs.update({Part.DATA: waited, Part.TRAINING: -waited})
        # Of steps so quick that they have left the ring already, the total and a new maximum are known.
        if gone := count - len(durations):
            peak = series.totals.max_ns if series.totals.max_ns > durations.max(initial=old_max_ns) else 0
            filler = np.full(gone, (total_ns - int(durations.sum()) - peak) / max(gone - bool(peak), 1))
            filler[gone // 2] = peak or filler[0]
            durations = np.concatenate([filler, durations])
        self.step_times.add(np.arange(self._next_step, self._next_step + count), durations / 1e9)
        self._next_step += count


def _share_spent_in(series: Series, steps: Records) -> float:
    """Of the time of `steps`, which are in order. Spans between steps, or on other threads, play no part."""
    series.fold()
    spans = series.newest()
    if not (spans.size and steps.size):
        return 0
    if series.count > spans.shape[1] and (covered := steps[START] >= spans[END].min()).any():
        steps = steps[:, covered]
    spans = spans[:, (spans[THREAD] == steps[THREAD, -1]) & (spans[START] >= steps[START, 0])]
    spans = spans[:, spans[START].argsort()]
    around = steps[START].searchsorted(spans[START], "right") - 1
    starts, ends = spans[[START, END]][:, spans[END] <= steps[END, around]]
    starts[1:] = np.maximum(starts[1:], np.maximum.accumulate(ends)[:-1])  # nested ones count once
    return int((ends - starts).clip(min=0).sum()) / max(int((steps[END] - steps[START]).sum()), 1)
