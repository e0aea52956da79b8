"""`run.log`: rows gathered on the training thread, and written behind it in step with the checkpoints."""

import bisect
import contextlib
import math
import operator
import os
import threading
from collections.abc import Callable
from time import time
from typing import Any, Protocol

from stepkeeper._observe.events import EventFile
from stepkeeper._observe.folder import VERSION, RunFolder
from stepkeeper._observe.metrics_file import RESERVED, MetricsFile, Row
from stepkeeper._scalars import Number, Pending, capture
from stepkeeper.coordinator._latch import Latch
from stepkeeper.looper._pace import NEVER, Pace

# With this many values waiting, `log` waits for the writer.
MAX_WAITING = 50_000
# While the disk refuses them, this many values are kept to try again.
MAX_UNWRITTEN = 500_000
MAX_LATEST = 200

# Reentrant, because a signal handler may log.
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]

_Gathered = tuple[int, float, dict[str, Any]]  # step, wall time, captured values
_step_of = operator.itemgetter(0)


class Sink(Protocol):
    def cut(self, step: int) -> None: ...

    def append(self, rows: list[Row]) -> None: ...

    def sync(self) -> None: ...


class _Outlet:
    """A sink, and what it has yet to take."""

    def __init__(self, sink: Sink, first_step: int) -> None:
        self.sink = sink
        self._cut_at: int | None = first_step
        self._rows: list[Row] = []

    def write(self, rows: list[Row]) -> None:
        self._rows += rows
        try:
            if self._cut_at is not None:
                self.sink.cut(self._cut_at)
                self._cut_at = None
            if self._rows:
                self.sink.append(self._rows)
                self._rows = []
        except OSError:
            if sum(map(len, self._rows)) > MAX_UNWRITTEN:
                del self._rows[: len(self._rows) // 2]
            raise


class Metrics:
    """A step's row stays open until `run.step` moves on, so a checkpoint carries the open row with it.

    The files are left alone until the run gets past the step that it resumed from: a finished run that is
    started again keeps what it logged after its loop.
    """

    def __init__(
        self,
        pace: Pace,
        folder: RunFolder | None,
        guard: Callable[[str], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._pace, self._guard = pace, guard
        self._first_step = self._least_step = self._snapshot_step = pace.step
        self._noted_below = pace.step  # the rows before this step are in `latest`
        self._file = folder and MetricsFile(folder.metrics)
        sinks: list[Sink] = [self._file, EventFile(folder.tensorboard)] if folder and self._file else []
        self._outlets = [_Outlet(sink, pace.step) for sink in sinks]
        self._rows: list[_Gathered] = []
        self._waiting = 0
        self._writing = threading.Lock()
        self._drained = Latch()
        self._pid = os.getpid()
        self.wake_writer: Callable[[], object] = self.flush
        self.latest: dict[str, Number] = {}

    def resume(self, state: dict[str, Any] | None) -> None:
        if not state:
            return
        self.latest = dict(state["latest"])
        # The rows that were still on their way at the snapshot had reached the file by its commit.
        since = state.get("noted_below", self._first_step)
        rows = self._stored_from(since, min(max(self._first_step - since, 0), 2 * MAX_WAITING))
        self._note_latest([row for row in rows if row["step"] < self._first_step])
        if state["open"]:
            self._rows.append(tuple(state["open"]))
            self._note_latest([state["open"][2]])

    def log(self, values: dict[str, Any]) -> None:
        """Take over `values`, whose items are replaced by copies."""
        for name, value in values.items():
            if type(value) is not float:
                values[name] = capture(name, value)
        if "step" in values or "wall_time" in values:
            raise ValueError(f"{min(RESERVED & values.keys())!r} is set by the run; choose another name")
        with _lock:
            # A step that fails is taken back, perhaps after its row was written.
            rows, step = self._rows, max(self._pace.step, self._least_step)
            if rows and rows[-1][0] >= step:
                rows[-1][2].update(values)
                return
            rows.append((step, time(), values.copy()))
            self._waiting += len(values) + 2
        if self._waiting > MAX_WAITING:
            self._wait_for_writer()

    def state(self) -> dict[str, Any]:
        self._snapshot_step = self._pace.step
        noted_below = self._noted_below  # read first, since the writer sets it last
        return {
            "version": VERSION,
            "open": self._open_row(),
            "latest": self.latest,
            "noted_below": noted_below,
        }

    def before_commit(self) -> None:
        # No later row: the device may never deliver its values.
        self._write_rows_below(self._snapshot_step, durably=True)

    def flush(self) -> None:
        """Write the rows of the finished steps."""
        drained, self._drained = self._drained, Latch()
        try:
            self._write_rows_below(self._pace.step)
        finally:
            drained.set()
        if row := self._open_row():
            self._note_latest([row[2]])

    def close(self) -> None:
        self._write_rows_below(NEVER, durably=True)

    def _open_row(self) -> _Gathered | None:
        with _lock:
            if not self._rows or self._rows[-1][0] < self._pace.step:
                return None
            step, when, values = self._rows[-1]
            values = values.copy()
        return step, when, self._settle(values)

    def _settle(self, values: dict[str, Any]) -> dict[str, Number]:
        """Wait for the values that a device is computing, and put them in place."""
        for name, value in values.items():
            if isinstance(value, Pending):
                number: Number = math.nan
                with self._guard("read a metric from its device"):
                    number = value.read()
                values[name] = number
        return values

    def _write_rows_below(self, step: int, durably: bool = False) -> None:
        with _lock:
            self._least_step = max(self._least_step, min(step, self._pace.step))
            closed = self._rows[: bisect.bisect_left(self._rows, step, key=_step_of)]
        for _, _, values in closed:
            self._settle(values)  # with no lock held, so that a hung device holds up no checkpoint
        with self._writing:
            rows = [
                {"step": at, "wall_time": round(when, 3), **values} for at, when, values in self._take(step)
            ]
            is_new = self._least_step != self._first_step or (step == NEVER and self._complete_only_row(rows))
            self._note_latest(rows)
            self._noted_below = rows[-1]["step"] + 1 if rows else self._noted_below
            if not is_new:
                return
            for outlet in self._outlets:
                with self._guard("write the metrics"):
                    outlet.write(rows)
                    if durably:
                        outlet.sink.sync()

    def _take(self, below: int) -> list[_Gathered]:
        with _lock:
            count = bisect.bisect_left(self._rows, below, key=_step_of)
            rows = self._rows[:count]
            del self._rows[:count]
            self._waiting = self._waiting * len(self._rows) // (len(self._rows) + count or 1)
        return rows

    def _note_latest(self, rows: list[Row]) -> None:
        newest: Row = {}
        for row in rows:
            newest.update(row)
        with _lock:
            latest = self.latest | newest
            self.latest = dict([item for item in latest.items() if item[0] not in RESERVED][:MAX_LATEST])

    def _stored_from(self, step: int, count: int) -> list[Row]:
        with self._guard("read the metrics"):
            rows = self._file.first_rows_from(step, count) if self._file else []
            return [{name: float(x) if type(x) is str else x for name, x in row.items()} for row in rows]
        return []

    def _complete_only_row(self, rows: list[Row]) -> bool:
        """No step was taken: add to `rows` what was logged when the run last ended here. Is any new?"""
        stored = self._stored_from(self._first_step, 2)
        if [row["step"] for row in stored] != [self._first_step]:
            return bool(rows or stored)
        earlier = stored[0]
        rows[:] = [earlier | (rows[0] if rows else {}) | {"wall_time": earlier.get("wall_time", time())}]
        return repr(rows[0]) != repr(earlier)  # NaN equals nothing

    def _wait_for_writer(self) -> None:
        if os.getpid() != self._pid:  # a forked child has no writer
            self._take(NEVER)
            return
        drained = self._drained
        if self._waiting > MAX_WAITING:
            self.wake_writer()
            drained.wait()
