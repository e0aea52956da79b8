"""The records of one name on one device.

Recording appends raw clock readings to a list, which is atomic and takes no lock. Now and then, and
before every read, `fold` moves them into exact totals, a histogram and a ring of the newest records.
"""

import os
import threading
from time import monotonic_ns

import numpy as np
from numpy.typing import NDArray

from stepkeeper.stats._histogram import Histogram
from stepkeeper.stats._summary import SummaryRow
from stepkeeper.stats._threads import current

Records = NDArray[np.int64]  # one row per field below, one column per record
START, END, THREAD, DUE, FAILED, MISSED, BYTES, PEAK_BYTES = range(8)
FIELDS = 8
SPAN_FIELDS = 3

# How many readings may wait in a list before their writer folds them.
BACKLOG = 6144

# Reentrant, because a signal handler or a finalizer may record while its own thread is folding.
# Held across a fork, so that the child gets whole series and a lock that it can take.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Series:
    def __init__(self, device: str, name: str, capacity: int) -> None:
        self.device = device
        self.name = name
        self.allocator = ""
        self.spans: list[int] = []  # SPAN_FIELDS readings per record
        self.overlaps: dict[tuple[int, int], list[int]] = {}
        self.laps: dict[Laps, None] = {}
        self._detailed: list[int] = []  # FIELDS readings per record
        self._capacity = capacity
        self._folding = False
        self._reset()

    def _reset(self) -> None:
        self.count = self.errors = self.missed = self.total_ns = self.max_ns = 0
        self._histogram = Histogram()
        self._ring: Records = np.zeros((FIELDS, 0), np.int64)
        self._written = 0

    def record(
        self,
        start: int,
        end: int,
        *,
        due: int = 0,
        failed: bool = False,
        missed: int = 0,
        nbytes: int = 0,
        peak_bytes: int = 0,
        thread: int | None = None,
    ) -> None:
        """Add one record, with times from `time.monotonic_ns`."""
        thread = current.id if thread is None else thread
        self._detailed.extend((start, end, thread, due, failed, missed, nbytes, peak_bytes))
        if len(self._detailed) > BACKLOG:
            self.fold()

    def fold(self) -> None:
        with lock:
            if self._folding:
                return
            try:
                self._folding = True
                parts = [laps.take() for laps in list(self.laps) if len(laps.marks) > 1]
                for readings, fields in ((self.spans, SPAN_FIELDS), (self._detailed, FIELDS)):
                    if readings:
                        parts.append(_take(readings, len(readings)).reshape(-1, fields).T)
                if parts:
                    self._add(parts[0] if len(parts) == 1 else _merge(parts))
            finally:
                self._folding = False

    def clear(self) -> None:
        with lock:
            self.fold()
            self._reset()

    def newest(self) -> Records:
        """A copy of the kept records, in no order."""
        return self._ring[:, : min(self._written, self._capacity)].copy()

    def last_end_ns(self, thread: int) -> int:
        return int(self._ring[END].max(initial=0, where=self._ring[THREAD] == thread))

    def row(self) -> SummaryRow:
        p50, p99 = (min(self._histogram.quantile(q), self.max_ns) / 1e9 for q in (0.5, 0.99))
        total = self.total_ns / 1e9
        counts = (self.count, self.errors, self.missed)
        return SummaryRow(
            self.device, self.name, *counts, total, total / self.count, p50, p99, self.max_ns / 1e9
        )

    def _add(self, records: Records) -> None:
        durations = records[END] - records[START]
        if not len(durations):
            return
        self._histogram.add(durations)
        self.count += len(durations)
        self.total_ns += int(durations.sum())
        self.max_ns = max(self.max_ns, int(durations.max()))
        if len(records) == FIELDS:
            self.errors += int(records[FAILED].sum())
            self.missed += int(records[MISSED].sum())
        if self._capacity:
            self._keep(records[:, -self._capacity :])

    def _keep(self, records: Records) -> None:
        fields, count = records.shape
        size = self._ring.shape[1]
        if size < min(self._written + count, self._capacity):
            grown = np.zeros((FIELDS, min(2 * (self._written + count), self._capacity)), np.int64)
            grown[:, :size] = self._ring
            self._ring = grown
        at = self._written % self._capacity
        room = self._capacity - at
        for to, part in ((at, records[:, :room]), (0, records[:, room:])):
            self._ring[:fields, to : to + part.shape[1]] = part
            self._ring[fields:, to : to + part.shape[1]] = 0
        self._written += count


class Laps:
    """Back-to-back records of one thread, at one clock reading each.

    Appending a reading to `marks` ends one record and starts the next. The owner folds the series at
    least once per BACKLOG marks.
    """

    def __init__(self, series: Series) -> None:
        self.marks: list[int] = []
        self.thread = current.id
        self.series = series
        series.laps[self] = None

    def restart(self) -> None:
        """Start the next record now, leaving out the time since the last mark."""
        self.marks.append(-monotonic_ns())
        if len(self.marks) > BACKLOG:
            self.series.fold()

    def end(self, failed: bool) -> None:
        """End the record in progress, and start no other."""
        if self.marks:
            self.series.record(abs(self.marks[-1]), monotonic_ns(), failed=failed)

    def close(self) -> None:
        self.series.fold()
        self.series.laps.pop(self, None)

    def take(self) -> Records:
        marks = _take(self.marks, len(self.marks), leave=1)
        records = np.empty((SPAN_FIELDS, len(marks) - 1), np.int64)
        np.abs(marks[:-1], out=records[START])
        records[END] = marks[1:]
        records[THREAD] = self.thread
        return records if marks[1:].min() > 0 else records[:, records[END] > 0]


def _take(readings: list[int], count: int, leave: int = 0) -> NDArray[np.int64]:
    # Other threads only append, so the first `count` stay put between these two lines.
    taken = np.fromiter(readings, np.int64, count)
    del readings[: count - leave]
    return taken


def _merge(parts: list[Records]) -> Records:
    merged = np.concatenate([np.pad(part, ((0, FIELDS - len(part)), (0, 0))) for part in parts], axis=1)
    return merged[:, merged[END].argsort(kind="stable")]
