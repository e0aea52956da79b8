"""One rank's record of one attempt, kept current on disk so that SIGKILL loses only the last seconds."""

import contextlib
import copy
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable

from stepkeeper._base._process import pid_space
from stepkeeper._history._attempts import KILLED, History
from stepkeeper._history._earlier_work import set_aside
from stepkeeper._history._folder import RunFolder, RunFolderError, write_json
from stepkeeper._history._ledger import Ledger
from stepkeeper._history._newest_records import newest_records
from stepkeeper._history._records import AttemptRecord, Ending, RankRecord, TimeSplit
from stepkeeper._ranks._team import Team
from stepkeeper._run._entry import claim_folder
from stepkeeper.checkpoint import Checkpointer
from stepkeeper.checkpoint._errors import is_disk_full
from stepkeeper.stats import StepStatsCollector, save
from stepkeeper.stats._collector import CPU
from stepkeeper.stats._series import series_lock

HEARTBEAT_SECS = 2.0
_OTHER_RANKS_SECS = 30.0
_RECORDS_SECS = 60.0
_YOUNG_SECS = 120.0
# Besides the present one, this many attempts that took a step keep their details.
_DETAILED_ATTEMPTS = 2
_MAX_SAVES = 8


class _Cadence:
    """Due often while the attempt is young, then every `secs`, and never for over 0.25% of the time."""

    def __init__(self, secs: float) -> None:
        self._secs = secs
        self._start = self._due = time.monotonic()

    def run_if_due(self, work: Callable[[], None]) -> None:
        if (now := time.monotonic()) >= self._due:
            cpu_secs = time.thread_time()
            self._due = now + min((now - self._start) * self._secs / _YOUNG_SECS, self._secs)
            work()
            self._due = max(self._due, now + min(400 * (time.thread_time() - cpu_secs), 10 * self._secs))


class Journal:
    def __init__(
        self,
        folder: RunFolder,
        checkpointer: Checkpointer,
        team: Team,
        stats: StepStatsCollector,
        ledger: Ledger,
    ) -> None:
        self._folder, self._team, self._stats, self._ledger = folder, team, stats, ledger
        self._checkpointer = checkpointer
        self._writing = threading.RLock()
        self._writing_records = threading.Lock()  # apart, because a commit waits for the other
        self._before: AttemptRecord | None = None
        self._training_thread = threading.get_native_id()
        self._totals_cadence = _Cadence(HEARTBEAT_SECS if team.rank == 0 else _OTHER_RANKS_SECS)
        self._records_cadence = _Cadence(_RECORDS_SECS)
        self.record: RankRecord | None = None  # None unless the folder is ours
        self.refresh: Callable[[RankRecord], None] = lambda record: None

    def open(self) -> None:
        """Take the folder, on all ranks together. A refusal leaves it untouched."""
        number, token, earliest = self._team.agree("open", lambda: None, lambda _: self._claim_with_room())
        # A launcher may start the process while the attempt before it still runs.
        wall_offset = time.time() - time.monotonic()
        self._ledger.started = min(max(self._ledger.started, earliest - wall_offset), time.monotonic())
        started, host = self._ledger.started + wall_offset, socket.gethostname()
        attempt = AttemptRecord(
            number, token, host, os.getpid(), self._team.size, started, self._ledger.mark()
        )
        attempt.pid_space = pid_space()
        self.record = RankRecord(attempt)

    def keep_earlier_work(self, resumed_at: int | None) -> None:
        """Before this attempt records its first step, so that a crash cannot skip it."""
        if self.record and self._team.rank == 0:
            set_aside(self._folder, self._before, self.record.attempt.number, resumed_at)

    def note_save(self, mark: TimeSplit) -> None:
        """Written before the checkpoint counts, so that what a crash loses is known from that very step."""
        with self._writing:
            if self.record and self._team.rank == 0:
                self.record.attempt.saves = [*self.record.attempt.saves, mark][-_MAX_SAVES:]
                self.write_totals()

    def tick(self) -> None:
        self._totals_cadence.run_if_due(self.write_totals)
        self._records_cadence.run_if_due(self._write_records)

    def end(self, ending: Ending) -> None:
        with self._writing:
            if self.record:
                self.record.attempt.ending = ending
                self.write_totals()
        self._write_records()

    def release(self) -> None:
        with self._writing:
            self.record = None
            self._checkpointer._directory.release()

    def write_totals(self) -> None:
        with self._writing:
            if not (record := self.record):
                return
            self.refresh(record)
            record.rows = self._stats.summary()
            with series_lock:
                record.attempt.now, record.attempt.written = self._ledger.mark(), time.time()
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
            if record := self.record:
                newest = newest_records(self._stats)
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
                if not (is_disk_full(error) and self._checkpointer._committer.make_room(is_lasting=False)):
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
                self._ledger.step_times = RankRecord.read(folder.totals(old, 0)).step_times
        folder.attempt(number).mkdir()
        token = uuid.uuid4().hex
        folder.token(number, token).touch()
        return number, token, attempts[-1].updated if attempts else 0

    def _take_folder(self) -> None:
        claim_folder(self._checkpointer)
        try:
            self._folder.stats.mkdir(exist_ok=True)
        except OSError as error:
            error.add_note(f"The run's files cannot be written to {str(self._folder.path)!r}.")
            raise
