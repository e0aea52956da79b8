"""Wires metrics, progress, the journal and requests to one attempt."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepkeeper._base._log import log
from stepkeeper._history._folder import RunFolder
from stepkeeper._history._gpu import GpuWatch
from stepkeeper._history._journal import Journal
from stepkeeper._history._ledger import Ledger, start_of_attempt
from stepkeeper._history._metrics import Metrics
from stepkeeper._history._metrics_file import spelled
from stepkeeper._history._records import Ending, RankRecord, TimeSplit
from stepkeeper._history._requests import STOP_COMMAND, Inbox
from stepkeeper._run._attempt import Attempt
from stepkeeper._run._ending import MAX_DETAIL, ending_of, stands_at_its_checkpoint
from stepkeeper._run._progress import Bar, Lines, Progress, Rate
from stepkeeper._run._screen import Screen, is_terminal
from stepkeeper.checkpoint._storage._lease import LeaseLostError
from stepkeeper.coordinator import StopReason, _errors
from stepkeeper.looper._ticker import Ticker

_FILES_SECS = 0.5
_DISPLAY_SECS = 0.2
_LAST_WORDS_SECS = 20


class Observer:
    """Nothing that goes wrong here, once the run is entered, may end it or cost it a checkpoint."""

    metrics: Metrics

    def __init__(self, attempt: Attempt, directory: Path | None, progress: bool | None) -> None:
        self._attempt, self._counters, self._progress = attempt, attempt.counters, progress
        self._leads = attempt.team.rank == 0
        self._folder = RunFolder(directory) if directory else None
        self._ledger = Ledger(attempt.coord.stats, attempt.counters, start_of_attempt())
        self._journal: Journal | None = None
        if self._folder and attempt.checkpointer:
            self._journal = Journal(
                self._folder, attempt.checkpointer, attempt.team, attempt.coord.stats, self._ledger
            )
        self._inbox: Inbox | None = None
        self._display: Bar | Lines | None = None
        self._screen: Screen | None = None
        self._rate = Rate()
        self._steps_per_sec: float | None = None
        self._first_step: int | None = None  # None until the run is entered
        self.has_begun = False
        self._ticks_since_signal = 0
        self._pid = os.getpid()
        self._snapshot_mark: TimeSplit | None = None
        self._warned: set[str] = set()
        # Two threads, so that a slow disk does not freeze the bar, nor a stuck terminal the files.
        self._files = Ticker("stepkeeper-files", _FILES_SECS, self._keep_files)
        self._watch = Ticker("stepkeeper-progress", _DISPLAY_SECS, self._keep_user_informed)

    def before_restore(self) -> None:
        if self._folder and (journal := self._journal):
            journal.open()
            if self._leads and journal.record:
                self._inbox = Inbox(self._folder, journal.record.attempt.token, self._stop)
            with self._guard("write the run's stats"):
                journal.write_totals()
        self._files.start()

    def after_restore(self) -> None:
        attempt, step = self._attempt, self._counters.step
        folder = self._folder if self._leads else None
        best_name = attempt.saver.best_name if attempt.saver else None
        self.metrics = Metrics(self._counters, folder, self._guard, self._check_lease, best_name)
        self.metrics.wake_writer = self._files.wake
        self._ledger.go_on_from(step)
        if self._journal:
            self._journal.keep_earlier_work(step if attempt.resumed else None)
        if attempt.saver and self._leads:
            attempt.saver.companions["metrics"] = self
            self.metrics.resume(attempt.resumed["companions"].get("metrics") if attempt.resumed else None)
        if attempt.resumed and self._leads:
            ended = "; it has finished already" if attempt.boundary.finished else ""
            log(logging.WARNING, f"resumed {self._folder and self._folder.path} at step {step:,}{ended}")
        self._gpu = GpuWatch(attempt.driver.gpu_memory, step)
        self._first_step = step
        if self._journal:
            self._journal.refresh = self._refresh
            with self._guard("write the run's stats"):
                self._journal.write_totals()
        if self._inbox:
            self._inbox.save = attempt.boundary.request_save
        attempt.before_abort.append(self._before_abort)
        self._open_display()
        self._ledger.end_start_up()

    def note_job(self, name: str) -> None:
        self._ledger.add_job(name)

    def note_loop(self) -> None:
        """Start-up lasts until the first loop."""
        if not self.has_begun:
            self._end_start_up()
            self._rate.note(time.monotonic(), self._counters.step)

    def note_first_end_step(self) -> None:
        """Nothing says where this step began, so it counts as start-up with the set-up before it."""
        self._end_start_up()
        self._attempt.driver._laps.restart()

    def _end_start_up(self) -> None:
        self._ledger.end_start_up()
        self.has_begun, self._rate = True, Rate()

    def state(self) -> dict[str, Any]:
        self._snapshot_mark = self._ledger.mark()
        return self.metrics.state()

    def before_commit(self) -> None:
        self.metrics.before_commit()
        if self._journal and self._snapshot_mark:
            with self._guard("write the run's stats"):
                self._journal.note_save(self._snapshot_mark)

    def close(self, error: BaseException | None) -> None:
        """`error` is what leaves the `with` block."""
        if os.getpid() == self._pid:  # a forked child may leave the block too
            self._end(ending_of(self._attempt, error))

    def _before_abort(self, reason: StopReason) -> None:
        # What stalled the run, a device or a disk, may stall this too, and the process has to end.
        ending = ending_of(self._attempt, reason)
        thread = threading.Thread(target=self._end, args=[ending, False], daemon=True)
        thread.start()
        thread.join(_LAST_WORDS_SECS)

    def _end(self, ending: Ending, in_order: bool = True) -> None:
        try:
            if not in_order:
                self._record(ending)
            self._watch.stop()
            self._files.stop()
            if self._first_step is not None:
                self.metrics.close(is_row_final=in_order and stands_at_its_checkpoint(self._attempt))
                self._show_progress()
            if in_order:
                self._record(ending)
            has_folder = self._has_folder()
        finally:
            if self._journal:
                self._journal.release()
            for display in filter(None, (self._display, self._screen)):
                display.close()
        if self._first_step is not None and self._leads and in_order:
            self._announce(ending, has_folder)

    def _record(self, ending: Ending) -> None:
        with self._guard("write the run's stats"):
            if self._journal:
                self._journal.end(ending)
        self._answer_requests()

    def _announce(self, ending: Ending, has_folder: bool) -> None:
        saved = self._saved_step()
        line = f"at step {self._counters.step:,}, {ending}"
        if not has_folder:
            line += "; the run's folder is gone"
        elif self._folder:
            line += "; nothing is saved" if saved is None else f"; step {saved:,} is saved"
        log(logging.INFO if ending.kind == "finished" else logging.WARNING, line)
        saver, logged = self._attempt.saver, list(self.metrics.latest)
        lacks_best = saver and saver.best_name not in (None, *logged) and not saver.score_to_beat()
        if saver and lacks_best and ending.kind in ("finished", "requested"):
            missing = f"keep_best names {saver.best_name!r}, which was never logged"
            log(logging.WARNING, f"{missing}, so no best checkpoint was kept", logged=logged[:20])

    def _open_display(self) -> None:
        if self._progress or (self._progress is None and is_terminal(sys.stderr)):
            self._display, self._screen = (Bar(), None) if self._leads else (None, Screen())
        elif self._progress is None and self._leads:
            self._display = Lines(time.monotonic())
        self._show_progress()
        self._watch.start()

    def _keep_user_informed(self) -> None:
        self._show_progress()
        if self._attempt.saver:
            self._attempt.saver.retry.report_stall()
        reason = self._attempt.coord._stop.reason
        if self._leads and reason and reason.kind == "signal" and self._attempt.boundary.reason is None:
            self._ticks_since_signal += 1
            if self._ticks_since_signal == 2:  # a quick step has ended by now, and needs no such line
                then = "saving and stopping" if self._folder else "stopping"
                again = "; a second Ctrl-C quits without saving" * (reason.signum == signal.SIGINT)
                log(logging.WARNING, f"got {reason.detail}: {then} after this step{again}")

    def _show_progress(self) -> None:
        now, step = time.monotonic(), self._counters.step
        with self._guard("show progress"):
            self._steps_per_sec = rate = self._rate.note(now, step)
            if self._display:
                total = self._attempt.driver.total_steps
                self._display.show(Progress(step, total, rate, self._saved_step(), self.metrics.latest), now)

    def _keep_files(self) -> None:
        self._answer_requests()
        if self._first_step is not None:
            self._stop_if_replaced()
            if self._journal:
                with self._guard("watch the GPU"):
                    self._gpu.sample(self._counters.step)
            self.metrics.flush()
        if self._journal:
            with self._guard("write the run's stats"):
                self._ledger.mark()  # before quick steps leave the collector
                self._journal.tick()

    def _answer_requests(self) -> None:
        if self._inbox:
            with self._guard("read requests"):
                self._check_lease()
                self._inbox.poll(self._counters, self._saved_step())

    def _check_lease(self) -> None:
        if self._leads and self._attempt.checkpointer:
            self._attempt.checkpointer._directory.lease.check()

    def _has_folder(self) -> bool:
        with contextlib.suppress(OSError):  # a disk that fails is no sign that the folder has gone
            try:
                self._check_lease()
            except (LeaseLostError, FileNotFoundError):
                return False
        return True

    def _stop_if_replaced(self) -> None:
        stop = self._attempt.coord._stop
        try:
            self._check_lease()
        except LeaseLostError as error:
            if not stop.requested.is_set:
                stop.fail(error)
        except OSError:
            pass  # the next save waits for the disk

    def _refresh(self, record: RankRecord) -> None:
        record.attempt.first_step, record.epoch = self._first_step, self._counters.epoch
        record.total_steps, record.steps_per_sec = self._attempt.driver.total_steps, self._steps_per_sec
        saver, reason = self._attempt.saver, self._attempt.coord._stop.reason
        record.attempt.saved_step = self._saved_step()
        record.best_step = saver.standing.best_step if saver else None
        record.disk_trouble = saver.retry.trouble() if saver else None
        record.stopping = (reason.detail[:MAX_DETAIL] or "request_stop()") if reason else None
        record.latest, record.gpu = spelled(self.metrics.latest), self._gpu.use

    def _saved_step(self) -> int | None:
        return self._attempt.saver.saved_step if self._attempt.saver else None

    def _stop(self) -> None:
        self._attempt.coord._stop.request(STOP_COMMAND)

    @contextlib.contextmanager
    def _guard(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._warned:
                self._warned.add(what)
                log(logging.WARNING, f"could not {what}; the run goes on", error=_errors.describe(error))
