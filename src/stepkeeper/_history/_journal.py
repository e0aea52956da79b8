"""One rank's record of one attempt, kept current on disk so that SIGKILL loses only the last seconds."""

import contextlib
import copy
import functools
import itertools
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from time import monotonic_ns

from stepkeeper._base import Guard, Hook, is_disk_full, log, pid_space
from stepkeeper._loop import RunContext
from stepkeeper.checkpoint import CheckpointManager
from stepkeeper.looper import Schedule, SlowingSchedule
from stepkeeper.stats import CPU, save, series_lock

from ._attempts import KILLED, Account, History
from ._folder import RunFolder, RunFolderError, read_json, write_json
from ._ledger import Ledger
from ._metrics_file import copy_rows_from, is_our_metrics_file
from ._records import AttemptRecord, Ending, RankRecord, TimeSplit
from ._segments import attempts_with_segments
from ._tensorboard import own_files

HEARTBEAT_SECS = 2.0
_OTHER_RANKS_SECS = 30.0
_RECORDS_SECS = 60.0
_YOUNG_SECS = 120.0
# Besides the present one, this many attempts that took a step keep their details.
_DETAILED_ATTEMPTS = 2
_MAX_SAVES = 8
MAX_RECORDS = 100_000  # in a rank's file, however many names there are


class Journal:
    """It does nothing until it is opened, and nothing once it is released. No failed write ends the run."""

    def __init__(self, context: RunContext, ledger: Ledger, guard: Guard) -> None:
        self._context, self._stats, self._ledger = context, context.stats, ledger
        self._guarded = functools.partial(guard, "write the run's stats")
        self._writing = threading.RLock()
        self._writing_records = threading.Lock()  # a lock of its own, because a commit waits for the other
        self.history = History([], Account())  # on rank 0, of the attempts before this one
        self._totals_due = _cadence(HEARTBEAT_SECS if context.leads else _OTHER_RANKS_SECS)
        self._records_due = _cadence(_RECORDS_SECS)
        self._record: RankRecord | None = None  # None unless the folder is ours
        self.before_write: Hook[[RankRecord]] = Hook()  # for others to fill in what they know

    def open(self, folder: RunFolder, checkpoints: CheckpointManager, launcher_pid: int | None) -> str:
        """Take the folder, on all ranks together. Return the attempt's token. A refusal changes nothing."""
        self._folder, team, ledger = folder, self._context.team, self._ledger
        number, token, earliest = team.decide("open", lambda: self._claim_with_room(checkpoints))
        folder.enter(number, token, team.rank, team.size)
        wall_offset = time.time() - time.monotonic()
        ledger.start_no_earlier_than(earliest - wall_offset)
        host, started = socket.gethostname(), ledger.started + wall_offset
        attempt = AttemptRecord(number, token, host, os.getpid(), team.size, started, ledger.split())
        attempt.pid_space, attempt.launcher_pid = pid_space(), launcher_pid
        self._record = RankRecord(attempt)
        return attempt.token

    @property
    def attempt_number(self) -> int | None:
        return self._record.attempt.number if self._record else None

    def keep_earlier_work(self, resumed_at: int | None, has_gone_back: bool) -> None:
        """Keep what going back would overwrite. This precedes the first step, so no crash can skip it."""
        if not (self._record and self._context.leads):
            return
        folder, before, step = self._folder, self.history.last_entered, resumed_at or 0
        if before and before.saved_step is not None and resumed_at is None:
            moved = _move_earlier_run(folder, self._record.attempt.number)
            log.warning(
                f"the checkpoints are gone, so this is a new run; the earlier one is in {folder.name(moved)}"
            )
        elif not before or has_gone_back or step < _perhaps_saved_step(before, folder):
            copy = _unused(folder, "rewound-metrics-{}.jsonl")
            if copy_rows_from(folder.metrics, step, copy):
                log.warning(
                    f"the metrics from step {step:,} on will be replaced; a copy is in {folder.name(copy)}"
                )

    def note_save(self, split: TimeSplit) -> None:
        """Called before the checkpoint counts, so that what a crash loses is known from that very step."""
        with self._writing:
            if self._record:
                self._record.attempt.saves = [*self._record.attempt.saves, split][-_MAX_SAVES:]
                self.write_totals()

    def tick(self) -> None:
        """Write what is due, for at most 0.25% of the time unless that would mean ten times too seldom."""
        for schedule, write in (self._totals_due, self.write_totals), (self._records_due, self._write_trace):
            if (now := monotonic_ns()) >= schedule.due:
                schedule.advance(now)
                cpu_ns = time.thread_time_ns()
                write()
                schedule.postpone(now + min(400 * (time.thread_time_ns() - cpu_ns), 10 * schedule.interval))

    def end(self, ending: Ending) -> None:
        with self._writing:
            if self._record:
                self._record.attempt.ending = ending
                self.write_totals()
        self._write_trace()

    def release(self) -> None:
        with self._writing:
            self._record = None

    def write_totals(self) -> None:
        with self._writing, self._guarded():
            if not (record := self._record):
                return
            self.before_write(record)
            record.rows = self._stats.summary()
            with series_lock:
                record.attempt.now, record.attempt.written = self._ledger.split(), time.time()
                record.attempt.first_step_secs = self._ledger.first_step_secs
                record.secs_since_step = time.monotonic() - self._ledger.last_step_end
                record.step_times = copy.deepcopy(self._ledger.step_times)
            on_cpu = [self._stats.series(row.name) for row in record.rows if row.device == CPU]
            thread = self._context.training_thread_id
            record.on_training_thread = [series.name for series in on_cpu if series.last_end_ns(thread)]
            self._check_folder(record.attempt)
            write_json(self._folder.totals(record.attempt.number, self._context.team.rank), record.to_json())

    def _write_trace(self) -> None:
        with self._writing_records, self._guarded():
            if record := self._record:
                newest = self._stats.step_stats_within(MAX_RECORDS)
                self._check_folder(record.attempt)
                save(newest, self._folder.records(record.attempt.number, self._context.team.rank))

    def _check_folder(self, attempt: AttemptRecord) -> None:
        """A folder that was deleted and made anew has another run's attempt of the same number."""
        self._folder.token(attempt.number, attempt.token).stat()

    def _claim_with_room(self, checkpoints: CheckpointManager) -> tuple[int, str, float]:
        while True:
            try:
                # The claim on the checkpoints covers the whole folder above them.
                self._folder.refuse_if_not_for_a_run()
                checkpoints.claim()
                return self._begin_attempt()
            except OSError as error:
                if not (is_disk_full(error) and checkpoints.make_room()):
                    raise

    def _begin_attempt(self) -> tuple[int, str, float]:
        folder = self._folder
        try:
            folder.stats.mkdir(exist_ok=True)
        except OSError as error:
            error.add_note(f"The run's files cannot be written to {str(folder.path)!r}.")
            raise
        folder.refresh()
        self.history = history = History.read(folder)
        attempts = history.attempts
        if attempts:
            attempts[-1].ending = attempts[-1].ending or KILLED
            history.write(folder)
        used = [
            *folder.attempt_numbers(),
            *attempts_with_segments(folder),
            *(each.number for each in attempts),
        ]
        number = max(used, default=0) + 1
        detailed = [attempt.number for attempt in attempts if attempt.steps_taken][-_DETAILED_ATTEMPTS:]
        for old in set(folder.attempt_numbers()) - set(detailed):
            folder.remove(folder.attempt(old))
        for partial in folder.stats.rglob(".stepkeeper-*.partial"):
            partial.unlink(missing_ok=True)
        for old in detailed[-1:]:
            with contextlib.suppress(RunFolderError, OSError):
                self._ledger.continue_curve(read_json(folder.totals(old, 0), RankRecord).step_times)
        folder.attempt(number).mkdir()
        token = uuid.uuid4().hex
        folder.token(number, token).touch()
        return number, token, attempts[-1].updated if attempts else 0


def _perhaps_saved_step(attempt: AttemptRecord, folder: RunFolder) -> int:
    """A folder hears of a save an instant before its commit, and a bucket as the upload begins."""
    begun = [] if folder.is_remote else attempt.saves[-1:]
    return max([attempt.saved_step or 0, *(save.step for save in begun)])


def _cadence(secs: float) -> Schedule:
    return SlowingSchedule(monotonic_ns(), 0, secs, growth=secs / _YOUNG_SECS)


def _move_earlier_run(folder: RunFolder, number: int) -> Path:
    destination = _unused(folder, "earlier-run-{}")
    paths = [*own_files(folder), *folder.stats.glob(folder.cursor("*").name)]
    if is_our_metrics_file(folder.metrics):
        paths.append(folder.metrics)
    paths += [folder.attempt(each) for each in folder.attempt_numbers() if each != number]
    # The history goes last: after a crash in between, it has the next attempt move the rest.
    for path in [*paths, folder.history]:
        folder.move(path, destination / path.relative_to(folder.path))
    return destination


def _unused(folder: RunFolder, pattern: str) -> Path:
    return next(path for n in itertools.count(1) if not folder.has(path := folder.path / pattern.format(n)))
