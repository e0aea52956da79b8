"""Handing each step's metrics to the user's sinks, each on a thread of its own, so that none can stall."""

import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Iterable, Mapping

from stepkeeper._base import Latch, Thread, describe, log
from stepkeeper._loop import StepCounters

from ._folder import RunFolder
from ._metrics_file import RESERVED, Row, unspelled
from ._records import Ending
from ._segments import read_metrics
from ._sinks import Cursor, Outcome, Sink

# With more values waiting than this, a sink gets them from the run's folder instead.
MAX_QUEUED = 200_000
FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS = 1.0, 60.0
_SILENT_WAIT_SECS = 5.0


class Feed:
    """The queue has all rows from `_queued_from` on. Earlier ones that the sink lacks are in the folder."""

    def __init__(self, name: str, sink: Sink, folder: RunFolder | None, first_step: int) -> None:
        self.name, self._sink, self._folder = name, sink, folder
        self._changed = threading.Condition()
        self._queue: collections.deque[Row] = collections.deque()
        self._queued_from, self._queued_values = first_step, 0
        self._outcome: Outcome | None = None
        self._closing, self._abandoned, self.done = Latch(), Latch(), Latch()
        self._cursor: Cursor | None = None
        self._pause_secs = FIRST_PAUSE_SECS
        self.is_closed = False  # with every step sent
        Thread(self._run, name=f"stepkeeper-sink-{name}").start()

    def offer(self, rows: list[Row]) -> None:
        with self._changed:
            self._queue.extend(rows)
            self._queued_values += sum(map(len, rows))
            if self._queued_values > MAX_QUEUED:
                self._queue.clear()
                self._queued_from, self._queued_values = rows[-1]["step"] + 1, 0
            self._changed.notify()

    def close(self, outcome: Outcome) -> None:
        with self._changed:
            self._outcome = outcome
            self._changed.notify()
        self._closing.set()

    def abandon(self) -> None:
        self._abandoned.set()

    def _run(self) -> None:
        try:
            while not self._try_to_send_all():
                self._closing.wait(self._pause_secs)
                self._pause_secs = min(2 * self._pause_secs, _LONGEST_PAUSE_SECS)
        finally:
            if self._cursor:
                self._cursor.close()
            self.done.set()

    def _try_to_send_all(self) -> bool:
        """Return False if it is to be tried again."""
        is_last_try = self._closing.is_set
        try:
            path = self._folder.cursor(self.name) if self._folder else None
            cursor = self._cursor = self._cursor or Cursor(path)
            name = self._folder.location.rstrip("/").rpartition("/")[2] if self._folder else "run"
            if (lacking := self._sink.open(cursor.run_id, name)) is not None:
                cursor.move_to(lacking)
            while not (outcome := self._send_waiting(cursor)):
                self._pause_secs = FIRST_PAUSE_SECS
            if not self._abandoned.is_set:
                self._sink.close(outcome)
                self.is_closed = True
        except Exception as error:
            if self._pause_secs == FIRST_PAUSE_SECS and not self._abandoned.is_set:
                then = "the run goes on, and it is tried again"
                log.warning(f"could not send metrics to {self.name}; {then}", error=describe(error))
            return is_last_try or self._abandoned.is_set
        return True

    def _send_waiting(self, cursor: Cursor) -> Outcome | None:
        """Wait for rows, and send them. Returns the attempt's outcome if no more will come."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._queue or self._outcome or cursor.next_step < self._queued_from
            )
            rows, queued_from, outcome = list(self._queue), self._queued_from, self._outcome
        if cursor.next_step < queued_from:
            self._send(self._stored(cursor.next_step, queued_from), cursor)
            if not self._abandoned.is_set:
                cursor.move_to(queued_from)
        self._send(rows, cursor)
        self._sink.flush()
        with self._changed:
            while rows and self._queue and self._queue[0]["step"] <= rows[-1]["step"]:
                sent = self._queue.popleft()
                self._queued_from, self._queued_values = sent["step"] + 1, self._queued_values - len(sent)
        return outcome

    def _send(self, rows: Iterable[Row], cursor: Cursor) -> None:
        for row in rows:
            if self._abandoned.is_set:
                return
            if row["step"] >= cursor.next_step:
                self._sink(row["step"], {name: value for name, value in row.items() if name not in RESERVED})
                cursor.move_to(row["step"] + 1)

    def _stored(self, start: int, end: int) -> Iterable[Row]:
        if self._folder is None:
            why = "it is too slow, and the run has no directory to keep them in"
            log.warning(f"{self.name} misses the steps from {start:,} to {end - 1:,}: {why}")
            return ()
        rows = itertools.chain.from_iterable(read_metrics(self._folder, start))
        return map(unspelled, itertools.takewhile(lambda row: row["step"] < end, rows))


class Feeds:
    def __init__(self, sinks: Mapping[str, Sink], folder: RunFolder | None, counters: StepCounters) -> None:
        self._counters, self._has_folder = counters, folder is not None
        self._feeds = [Feed(name, sink, folder, counters.step) for name, sink in sinks.items()]
        self._open_rows: list[Row] = []  # to which a later attempt may add

    def offer(self, rows: list[Row]) -> None:
        self._open_rows = [row for row in rows[-1:] if row["step"] >= self._counters.step]
        if finished := rows[: len(rows) - len(self._open_rows)]:
            for feed in self._feeds:
                feed.offer(finished)

    def close(self, ending: Ending, secs: float) -> None:
        """Give the sinks up to `secs` for what they still lack."""
        outcome: Outcome = "finished" if ending.kind in ("finished", "exit") else "stopped"
        if ending.is_crash:
            outcome = "failed"
        for feed in self._feeds:
            if self._open_rows and (outcome == "finished" or not self._has_folder):
                feed.offer(self._open_rows)
            feed.close(outcome)
        deadline = time.monotonic() + secs
        with contextlib.ExitStack() as stack:
            for feed in self._feeds:
                stack.callback(feed.abandon)
            for feed in self._feeds:
                self._wait_for(feed, deadline)

    def _wait_for(self, feed: Feed, deadline: float) -> None:
        if not feed.done.wait(min(_SILENT_WAIT_SECS, deadline - time.monotonic())):
            if (secs := deadline - time.monotonic()) >= 1:
                log.warning(f"waiting up to {secs:.0f} s for the last metrics to reach {feed.name}")
            feed.done.wait(secs)
        if not feed.is_closed:
            later = "; the next start sends them" if self._has_folder else ""
            log.warning(f"{feed.name} may lack the last metrics{later}")
