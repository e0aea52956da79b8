"""One rank's record of one attempt, kept current on disk so that SIGKILL loses only the last seconds."""

import contextlib
import copy
import os
import shutil
import socket
import threading
import time
import uuid
from time import monotonic_ns

from stepkeeper._base import Hook, is_disk_full, pid_space
from stepkeeper._history._attempts import KILLED, History
from stepkeeper._history._earlier_work import keep_earlier_work
from stepkeeper._history._folder import RunFolder, RunFolderError, read_json, write_json
from stepkeeper._history._ledger import Ledger
from stepkeeper._history._records import AttemptRecord, Ending, RankRecord, TimeSplit
from stepkeeper._loop import RunContext
from stepkeeper.checkpoint import CheckpointManager, refuse_as_run_folder
from stepkeeper.looper import SlowingSchedule
from stepkeeper.stats import CPU, save, series_lock

HEARTBEAT_SECS = 2.0
_OTHER_RANKS_SECS = 30.0
_RECORDS_SECS = 60.0
_YOUNG_SECS = 120.0
# Besides the present one, this many attempts that took a step keep their details.
_DETAILED_ATTEMPTS = 2
_MAX_SAVES = 8
MAX_RECORDS = 100_000  # in a rank's file, however many names there are


class Journal:
    def __init__(
        self, context: RunContext, folder: RunFolder, checkpoints: CheckpointManager, ledger: Ledger
    ) -> None:
        self._team, self._stats, self._ledger = context.team, context.stats, ledger
        self._folder, self._checkpoints = folder, checkpoints
        self._writing = threading.RLock()
        self._writing_records = threading.Lock()  # a lock of its own, because a commit waits for the other
        self._before: AttemptRecord | None = None
        self._training_thread = threading.get_native_id()
        self._totals_due, self._records_due = (
            SlowingSchedule(monotonic_ns(), 0, secs, growth=secs / _YOUNG_SECS)
            for secs in (HEARTBEAT_SECS if context.leads else _OTHER_RANKS_SECS, _RECORDS_SECS)
        )
        self._record: RankRecord | None = None  # None unless the folder is ours
        self.before_write: Hook[[RankRecord]] = Hook()  # for others to fill in what they know

    def open(self) -> str:
        """Take the folder, on all ranks together. Return the attempt's token. A refusal changes nothing."""
        number, token, earliest = self._team.decide("open", self._claim_with_room)
        wall_offset = time.time() - time.monotonic()
        self._ledger.start_no_earlier_than(earliest - wall_offset)
        started, host, now = self._ledger.started + wall_offset, socket.gethostname(), self._ledger.split()
        self._record = RankRecord(
            AttemptRecord(
                number, token, host, os.getpid(), self._team.size, started, now, pid_space=pid_space()
            )
        )
        return str(token)

    def keep_earlier_work(self, resumed_at: int | None) -> None:
        """Called before this attempt records its first step, so that a crash cannot skip it."""
        if self._record and self._team.rank == 0:
            keep_earlier_work(self._folder, self._before, self._record.attempt.number, resumed_at)

    def note_save(self, split: TimeSplit) -> None:
        """Called before the checkpoint counts, so that what a crash loses is known from that very step."""
        with self._writing:
            if self._record:
                self._record.attempt.saves = [*self._record.attempt.saves, split][-_MAX_SAVES:]
                self.write_totals()

    def tick(self) -> None:
        """Write what is due, for at most 0.25% of the time unless that would mean ten times too seldom."""
        for schedule, write in (
            (self._totals_due, self.write_totals),
            (self._records_due, self._write_records),
        ):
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
        self._write_records()

    def release(self) -> None:
        with self._writing:
            self._record = None
            self._checkpoints.storage.release()

    def write_totals(self) -> None:
        with self._writing:
            if not (record := self._record):
                return
            self.before_write(record)
            record.rows = self._stats.summary()
            with series_lock:
                record.attempt.now, record.attempt.written = self._ledger.split(), time.time()
                record.secs_since_step = time.monotonic() - self._ledger.last_step_end
                record.step_times = copy.deepcopy(self._ledger.step_times)
            record.on_training_thread = [
                row.name
                for row in record.rows
                if row.device == CPU and self._stats.series(row.name).last_end_ns(self._training_thread)
            ]
            self._check_folder(record.attempt)
            write_json(self._folder.totals(record.attempt.number, self._team.rank), record.to_json())

    def _write_records(self) -> None:
        with self._writing_records:
            if record := self._record:
                newest = self._stats.step_stats_within(MAX_RECORDS)
                self._check_folder(record.attempt)
                save(newest, self._folder.records(record.attempt.number, self._team.rank))

    def _check_folder(self, attempt: AttemptRecord) -> None:
        """A folder that was deleted and made anew has another run's attempt of the same number."""
        self._folder.token(attempt.number, attempt.token).stat()

    def _claim_with_room(self) -> tuple[int, str, float]:
        while True:
            try:
                return self._claim()
            except OSError as error:
                if not (is_disk_full(error) and self._checkpoints.make_room()):
                    raise

    def _claim(self) -> tuple[int, str, float]:
        folder = self._folder
        self._take_folder()
        history = History.read(folder)
        attempts, self._before = history.attempts, history.last_entered
        if attempts:
            attempts[-1].ending = attempts[-1].ending or KILLED
            history.write(folder)
        number = max([0, *folder.attempt_numbers(), *(attempt.number for attempt in attempts)]) + 1
        detailed = [attempt.number for attempt in attempts if attempt.steps_taken][-_DETAILED_ATTEMPTS:]
        for old in set(folder.attempt_numbers()) - set(detailed):
            shutil.rmtree(folder.attempt(old), ignore_errors=True)
        for partial in folder.stats.rglob(".stepkeeper-*.partial"):
            partial.unlink(missing_ok=True)
        for old in detailed[-1:]:
            with contextlib.suppress(RunFolderError, OSError):
                self._ledger.continue_curve(read_json(folder.totals(old, 0), RankRecord).step_times)
        folder.attempt(number).mkdir()
        token = uuid.uuid4().hex
        folder.token(number, token).touch()
        return number, token, attempts[-1].updated if attempts else 0

    def _take_folder(self) -> None:
        """The claim on the checkpoints covers the whole folder above them."""
        refuse_as_run_folder(self._folder.path)
        self._checkpoints.claim()
        try:
            self._folder.stats.mkdir(exist_ok=True)
        except OSError as error:
            error.add_note(f"The run's files cannot be written to {str(self._folder.path)!r}.")
            raise
