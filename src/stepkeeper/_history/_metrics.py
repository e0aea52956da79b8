"""`run.log`: rows gathered on the training thread, and written behind it in step with the checkpoints."""

import bisect
import contextlib
import math
import operator
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection
from time import time
from typing import Any, NotRequired, Protocol, TypedDict

from stepkeeper._base import Guard, Hook, Latch, cpython
from stepkeeper._frameworks import Number, Pending, capture_scalar
from stepkeeper._loop import NEVER, StepCounters

from ._folder import RUN_FORMAT_VERSION, RunFolder, RunFolderError, read_json, write_json
from ._metrics_file import RESERVED, MetricsFile, Row, spelled, unspelled
from ._segments import SegmentWriter
from ._tensorboard import EventFile

# Up to this many names stay in the order in which they were logged.
_FEW = 12

_NUMBER_OR_LAST_PART = re.compile(r"[0-9]+|(?<=/)[^/]*$")

# With this many values waiting, `log` waits for the writer.
MAX_WAITING = 50_000
# While the disk refuses them, this many values are kept to try again.
MAX_UNWRITTEN = 500_000
MAX_LATEST = 200
_RECENT_STEPS = 1000

# The lock is reentrant, because a signal handler may log.
_lock = cpython.fork_safe_lock()

_Gathered = tuple[int, float, dict[str, Any]]  # step, wall time, captured values
_Check = Callable[[], None]
_step_of = operator.itemgetter(0)


def by_importance(names: Collection[str], best_name: str | None = None) -> list[str]:
    """The `keep_best` metric and the losses, then names that stand alone, then those of each layer."""
    if len(names) <= _FEW:
        return list(names)
    families = {name: _NUMBER_OR_LAST_PART.sub("#", name) for name in names}
    sizes = Counter(families.values())

    def rank(name: str) -> tuple[bool, bool, int]:
        return name != best_name, not name.lower().endswith("loss"), sizes[families[name]]

    return sorted(names, key=rank)


class _ClosingRow(TypedDict):
    """What an attempt logged after its last checkpoint and outside any step, such as a score after the loop.

    No checkpoint holds these values, and in metrics.jsonl they look like those of a step that failed.
    """

    row: Row


class MetricsState(TypedDict):
    """What a checkpoint stores of the metrics."""

    version: int
    open: _Gathered | None  # the row of the step that is under way
    latest: dict[str, Number]
    noted_below: NotRequired[int]  # the rows before this step are in `latest`


class Log(Protocol):
    """A file that the rows are written to."""

    def cut(self, step: int) -> None: ...

    def append(self, rows: list[Row]) -> None: ...

    def sync(self) -> None: ...


def logs_in(folder: RunFolder, attempt: int) -> list[Log]:
    logs: list[Log] = [MetricsFile(folder.metrics), EventFile(folder)]
    return [*logs, SegmentWriter(folder, attempt)] if folder.is_remote else logs


class _Outlet:
    """A log, and what it has yet to take."""

    def __init__(self, log: Log, first_step: int) -> None:
        self.log = log
        self._cut_at: int | None = first_step
        self._rows: list[Row] = []

    def write(self, rows: list[Row], check_folder: _Check) -> None:
        self._rows += rows
        try:
            check_folder()
            if self._cut_at is not None:
                self.log.cut(self._cut_at)
                self._cut_at = None
            if self._rows:
                self.log.append(self._rows)
                self._rows = []
        except Exception:
            if sum(map(len, self._rows)) > MAX_UNWRITTEN:
                del self._rows[: len(self._rows) // 2]
            raise


class Metrics:
    """A step's row stays open until `run.step` moves on, so a checkpoint carries the open row with it.

    The files are left alone until the run gets past the step that it resumed from, or ends with another row
    for that step than they have.
    """

    def __init__(
        self,
        counters: StepCounters,
        folder: RunFolder | None,
        guard: Guard,
        check_folder: _Check,
        best_name: str | None,
        attempt: int = 0,
    ) -> None:
        """`check_folder` raises once the folder is not ours."""
        self._folder, self._best_name = folder, best_name
        self._counters, self._guard, self._check_folder = counters, guard, check_folder
        self._first_step = self._least_step = self._snapshot_step = counters.step
        self._noted_below = counters.step  # the rows before this step are in `latest`
        self._file = folder and MetricsFile(folder.metrics)
        logs = logs_in(folder, attempt) if folder else []
        self._outlets = [_Outlet(log, counters.step) for log in logs]
        self._rows: list[_Gathered] = []
        self._waiting = 0
        self._writing = threading.Lock()
        self._drained = Latch()
        self._pid = os.getpid()
        self.on_backlog: Hook[[]] = Hook()  # `log` is about to wait for a `flush`
        self.on_rows: Hook[[list[Row]]] = Hook()  # they are written, and each comes once
        self.latest: dict[str, Number] = {}

    def resume(self, state: MetricsState | None) -> None:
        """`state` is the checkpoint's, if there is one."""
        step, when = self._first_step, time()
        values: dict[str, Any] = {}
        if state:
            self.latest = dict(state["latest"])
            # The rows that were still on their way at the snapshot had reached the file by its commit.
            since = state.get("noted_below", step)
            rows = self._stored_from(since, min(max(step - since, 0), 2 * MAX_WAITING))
            self._note_latest([row for row in rows if row["step"] < step])
            step, when, values = state["open"] or (step, when, values)
        closing = self._closing_row()
        values = values | {name: value for name, value in closing.items() if name not in RESERVED}
        if values:
            self._rows.append((step, closing.get("wall_time", when), values))
            self._note_latest([values])

    def state_in_file(self) -> MetricsState:
        """For a trainer's checkpoint, which has none. The row of its step was logged before the save."""
        step = self._first_step
        rows = [row for row in self._stored_from(step, 1) if row["step"] == step > 0]
        gathered = [(row.pop("step"), row.pop("wall_time", time()), row) for row in rows]
        noted_below = max(step - _RECENT_STEPS, 0)
        return MetricsState(
            version=RUN_FORMAT_VERSION, open=next(iter(gathered), None), latest={}, noted_below=noted_below
        )

    def note_trainer_checkpoint(self) -> None:
        self._write_rows_below(self._counters.step, durably=True)
        if row := self._open_row():
            self._keep_closing_row(_as_row(row))

    def log(self, values: dict[str, Any]) -> None:
        """Take over `values`, whose items are replaced by copies."""
        for name, value in values.items():
            if type(value) is not float:
                values[name] = capture_scalar(name, value)
        if "step" in values or "wall_time" in values:
            raise ValueError(f"{min(RESERVED & values.keys())!r} is set by the run; choose another name")
        with _lock:
            # A step that fails is taken back, perhaps after its row was written.
            rows, step = self._rows, max(self._counters.step, self._least_step)
            if rows and rows[-1][0] >= step:
                rows[-1][2].update(values)
                return
            rows.append((step, time(), values.copy()))
            self._waiting += len(values) + 2
        if self._waiting > MAX_WAITING:
            self._wait_for_writer()

    def state(self) -> MetricsState:
        self._snapshot_step = self._counters.step
        noted_below = self._noted_below  # read first, since the writer sets it last
        row = self._open_row()
        return MetricsState(version=RUN_FORMAT_VERSION, open=row, latest=self.latest, noted_below=noted_below)

    def before_commit(self) -> None:
        # No later row is waited for: the device may never deliver its values.
        self._write_rows_below(self._snapshot_step, durably=True)

    def before_sharing(self) -> None:
        self._write_rows_below(self._snapshot_step)

    def flush(self) -> None:
        """Write the rows of the finished steps."""
        drained, self._drained = self._drained, Latch()
        try:
            self._write_rows_below(self._counters.step)
        finally:
            drained.set()
        if row := self._open_row():
            self._note_latest([row[2]])

    def close(self, is_row_final: bool) -> None:
        """`is_row_final` says that a restart goes on from this step, and will not log its open row again."""
        if is_row_final and (row := self._open_row()):
            self._keep_closing_row(_as_row(row))
        self._write_rows_below(NEVER, durably=True)

    def _closing_row(self) -> Row:
        """What an earlier attempt logged at the first step of this one, after its last checkpoint."""
        step, row = self._first_step, Row()
        if self._folder:
            with self._guard("read the metrics"), contextlib.suppress(FileNotFoundError, RunFolderError):
                row = unspelled(read_json(self._folder.closing_row, _ClosingRow)["row"])
        if type(row.get("step")) is not int:  # release 0.1 stored none, so go by the file's last row
            stored = self._stored_from(step, 2)
            row = stored[0] if [each["step"] for each in stored] == [step] else {"step": step}
            self._keep_closing_row(row)
        elif row["step"] > step:  # the run has gone back, and may come to that step again
            self._keep_closing_row({"step": step})
        return row if row["step"] == step else {}

    def _keep_closing_row(self, row: Row) -> None:
        if self._folder:
            with self._guard("write the metrics"):
                self._check_folder()
                write_json(self._folder.closing_row, {"row": spelled(row)})

    def _open_row(self) -> _Gathered | None:
        with _lock:
            if not self._rows or self._rows[-1][0] < self._counters.step:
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
            self._least_step = max(self._least_step, min(step, self._counters.step))
            closed = self._rows[: bisect.bisect_left(self._rows, step, key=_step_of)]
        for _, _, values in closed:
            self._settle(values)  # outside the lock, so that a hung device delays no checkpoint
        with self._writing:
            rows = list(map(_as_row, self._take(step)))
            is_new = self._least_step != self._first_step or (step == NEVER and self._differs_from_file(rows))
            self._note_latest(rows)
            self._noted_below = rows[-1]["step"] + 1 if rows else self._noted_below
            for outlet in self._outlets if is_new else ():
                with self._guard("write the metrics"):
                    outlet.write(rows, self._check_folder)
                    if durably:
                        outlet.log.sync()
            self.on_rows(rows)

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
            names = [name for name in latest if name not in RESERVED]
            if len(names) > len(self.latest):
                names = by_importance(names, self._best_name)[:MAX_LATEST]
            self.latest = {name: latest[name] for name in names}

    def _stored_from(self, step: int, count: int) -> list[Row]:
        with self._guard("read the metrics"):
            rows = self._file.first_rows_from(step, count) if self._file else []
            return list(map(unspelled, rows))
        return []

    def _differs_from_file(self, rows: list[Row]) -> bool:
        """No step was taken, so `rows` is all that the file should have from the first step on."""
        stored = self._stored_from(self._first_step, 2)
        return repr(stored) != repr(rows)  # NaN equals nothing

    def _wait_for_writer(self) -> None:
        if os.getpid() != self._pid:  # a forked child has no writer
            self._take(NEVER)
            return
        drained = self._drained
        if self._waiting > MAX_WAITING:
            self.on_backlog()
            drained.wait()


def _as_row(gathered: _Gathered) -> Row:
    step, when, values = gathered
    return {"step": step, "wall_time": round(when, 3), **values}
