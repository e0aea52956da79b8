"""The records of one name on one device.

Recording appends raw clock readings to a list, which is atomic and takes no lock. Now and then, and
before every read, `fold` moves them into exact totals, a histogram and a ring of the newest records.
"""

import struct
from array import array
from dataclasses import dataclass, field
from time import monotonic_ns

import numpy as np
from numpy.typing import NDArray

from stepkeeper._base import lock_that_forks_wait_for

from . import _histogram
from ._summary import SummaryRow
from ._threads import current

Records = NDArray[np.int64]  # one row per field below, one column per record
START, END, THREAD, DUE, FAILED, MISSED, BYTES, PEAK_BYTES = range(8)
FIELDS = 8
SPAN_FIELDS = 3

# How many readings may wait in a list before their writer folds them.
BACKLOG = 6144

# A series remembers when each of this many threads last ended a record.
MAX_THREADS = 256

# Converting readings is most of a fold, and struct's "n" takes half the time of its "q" or of numpy.
_INT64 = "n" if struct.calcsize("n") == 8 else "q"

# The lock is reentrant, because a signal handler or a finalizer may record while its own thread is folding.
series_lock = lock_that_forks_wait_for()


@dataclass(slots=True)
class Totals:
    """What a series has folded so far. Replaced whole, never changed, so it is always consistent."""

    count: int = 0
    errors: int = 0
    missed: int = 0
    total_ns: int = 0
    max_ns: int = 0
    histogram: _histogram.Counts = field(default_factory=_histogram.empty)

    def plus(self, records: Records) -> Totals:
        durations = records[END] - records[START]
        errors, missed = records[[FAILED, MISSED]].sum(axis=1).tolist() if len(records) == FIELDS else (0, 0)
        return Totals(
            self.count + len(durations),
            self.errors + errors,
            self.missed + missed,
            self.total_ns + int(durations.sum()),
            max(self.max_ns, int(durations.max())),
            self.histogram + _histogram.of(durations),
        )


class Series:
    def __init__(self, device: str, name: str, capacity: int) -> None:
        self.device = device
        self.name = name
        self.allocator = ""
        self.spans: list[int] = []  # SPAN_FIELDS readings per record
        self.laps: dict[Laps, None] = {}
        self._detailed: list[int] = []  # FIELDS readings per record
        self._capacity = capacity
        self._folding = False
        self._spent: list[tuple[list[int], int]] = []  # lists, and how many of their readings are folded
        self._last_ends: dict[int, int] = {}
        self._memory = array("q")  # the time, bytes in use and peak bytes of each reading
        self.totals = Totals()
        self._ring: Records = np.zeros((FIELDS, 0), np.int64)

    @property
    def count(self) -> int:
        return self.totals.count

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

    def name_allocator(self, name: str) -> None:
        """Say where the bytes in this series' records were allocated."""
        self.allocator = name

    def note_memory(self, nbytes: int, peak_bytes: int) -> None:
        """Give these bytes to the records that have ended since the last such reading."""
        with series_lock:
            self._memory.extend((monotonic_ns(), nbytes, peak_bytes))
            if len(self._memory) > 6 * (self._capacity + 1):
                del self._memory[: 3 * (self._capacity + 1)]

    def note_end(self, thread: int, time: int) -> None:
        """Count as a sign of life from `thread` a record that is made later."""
        with series_lock:
            self._last_ends[thread] = max(time, self._last_ends.pop(thread, 0))

    def fold(self) -> None:
        with series_lock:
            if self._folding:
                return
            try:
                self._folding = True
                self._drop_spent()
                self._fold()
                self._drop_spent()
            finally:
                self._folding = False

    def clear(self) -> None:
        with series_lock:
            self.fold()
            self.totals, self._ring = Totals(), np.zeros((FIELDS, 0), np.int64)

    def newest(self) -> Records:
        """A copy of the kept records, in no order."""
        return self._ring[:, : self.count].copy()

    def newest_with_memory(self) -> Records:
        records = self.newest()
        if self._memory:
            times, *sizes = np.frombuffer(self._memory.tobytes(), np.int64).reshape(-1, 3).T
            reading = times[:-1].searchsorted(records[END])
            records[[BYTES, PEAK_BYTES]] = [each[reading] for each in sizes]
        return records

    def last_end_ns(self, thread: int) -> int:
        return self._last_ends.get(thread, 0)

    def row(self) -> SummaryRow:
        totals = self.totals
        p50, p99 = (min(_histogram.quantile(totals.histogram, q), totals.max_ns) for q in (0.5, 0.99))
        times = (totals.total_ns, totals.total_ns / totals.count, p50, p99, totals.max_ns)
        counts = (totals.count, totals.errors, totals.missed)
        return SummaryRow(self.device, self.name, *counts, *(time / 1e9 for time in times))

    def _fold(self) -> None:
        # Other threads only append, so the first `count` readings of a list stay put.
        parts, spent = [], []
        for laps in list(self.laps):
            if (count := len(laps.marks)) > 1:
                parts.append(laps.records(count))
                spent.append((laps.marks, count - 1))
        for readings, fields in ((self.spans, SPAN_FIELDS), (self._detailed, FIELDS)):
            if count := len(readings):
                parts.append(_first(readings, count).reshape(-1, fields).T)
                spent.append((readings, count))
        if not parts:
            return
        records = parts[0] if len(parts) == 1 else _merge(parts)
        totals = self.totals
        if records.size:
            totals = totals.plus(records)
            self._note_ends(records)
            self._keep(records, totals.count)
        # Ctrl-C may end a fold anywhere. Before this line it is done again; after it, it is done.
        self.totals, self._spent = totals, spent

    def _drop_spent(self) -> None:
        while self._spent:
            readings, count = self._spent[-1]
            del readings[:count], self._spent[-1]

    def _note_ends(self, records: Records) -> None:
        threads = records[THREAD]
        turns = [*(threads[:-1] != threads[1:]).nonzero()[0].tolist(), -1]
        for thread, end in zip(threads[turns].tolist(), records[END, turns].tolist(), strict=True):
            self._last_ends[thread] = max(end, self._last_ends.pop(thread, 0))
        for thread in list(self._last_ends)[:-MAX_THREADS]:
            del self._last_ends[thread]

    def _keep(self, records: Records, total: int) -> None:
        """Write into the ring the records that bring the count to `total`."""
        if not self._capacity:
            return
        records = records[:, -self._capacity :]
        fields, count = records.shape
        size = self._ring.shape[1]
        if size < min(total, self._capacity):
            grown = np.zeros((FIELDS, min(2 * total, self._capacity)), np.int64)
            grown[:, :size] = self._ring
            self._ring = grown
        at = (total - count) % self._capacity
        room = self._capacity - at
        for to, part in ((at, records[:, :room]), (0, records[:, room:])):
            if part.size:
                self._ring[:fields, to : to + part.shape[1]] = part
                self._ring[fields:, to : to + part.shape[1]] = 0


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

    def records(self, count: int) -> Records:
        """The records between the first `count` marks."""
        marks = _first(self.marks, count)
        records = np.empty((SPAN_FIELDS, len(marks) - 1), np.int64)
        np.abs(marks[:-1], out=records[START])
        records[END] = marks[1:]
        records[THREAD] = self.thread
        return records if marks[1:].min() > 0 else records[:, records[END] > 0]


def _first(readings: list[int], count: int) -> NDArray[np.int64]:
    return np.frombuffer(struct.Struct(f"{count}{_INT64}").pack(*readings[:count]), np.int64)


def _merge(parts: list[Records]) -> Records:
    merged = np.zeros((FIELDS, sum(part.shape[1] for part in parts)), np.int64)
    at = 0
    for part in parts:
        merged[: len(part), at : at + part.shape[1]] = part
        at += part.shape[1]
    return merged[:, merged[END].argsort(kind="stable")]
