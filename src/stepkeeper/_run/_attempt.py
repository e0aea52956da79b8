"""One attempt at a run, from entering the `with` block to leaving it: the parts, wired together."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, MutableMapping
from typing import Any, NoReturn

from stepkeeper._base._latch import Latch
from stepkeeper._base._log import log
from stepkeeper._base._threads import Thread
from stepkeeper._data._position import DataPosition
from stepkeeper._data._streams import Streams
from stepkeeper._frameworks.torch._loaders import unshield_workers
from stepkeeper._frameworks.torch._training import (
    loader_generators,
    reporting_overridden_settings,
    settle_buckets,
)
from stepkeeper._loop._boundary import Boundary
from stepkeeper._loop._checkpoint_job import CheckpointJob
from stepkeeper._loop._counters import StepCounters
from stepkeeper._loop._driver import StepDriver
from stepkeeper._loop._job import Period
from stepkeeper._loop._saver import Saver
from stepkeeper._ranks._team import Team
from stepkeeper._run import _limits
from stepkeeper._run._nesting import Nesting
from stepkeeper.checkpoint import Checkpointer
from stepkeeper.checkpoint._format._manifest import RUN_STATE_NAME
from stepkeeper.coordinator import Coordinator, Preempted, StopReason, _errors, _exit
from stepkeeper.coordinator._reasons import EARLY_END_STATUS
from stepkeeper.coordinator._signals import Listener

# How long a process that is ending itself still waits for a write under way.
_LAST_WRITE_SECS = 60


class Attempt:
    def __init__(
        self,
        counters: StepCounters,
        coord: Coordinator,
        team: Team,
        state: MutableMapping[str, Any],
        checkpointer: Checkpointer | None,
    ) -> None:
        self.counters, self.coord, self.team = counters, coord, team
        self._state = state
        self.checkpointer = checkpointer
        self._is_open = False
        self._over, self._urgent = Latch(), Latch()
        self._training_thread = threading.get_native_id()
        self.saver: Saver | None = None
        self.resumed: dict[str, Any] | None = None  # the run's own state from the checkpoint
        self.nesting = Nesting(self)
        # Called when the process is about to end without leaving the `with` block.
        self.before_abort: list[Callable[[StopReason], None]] = []

    @property
    def has_unsaved_steps(self) -> bool:
        if not (self._is_open and self.saver and self.boundary.hold) or self.ctrl_c_count > 1:
            return False
        return self.counters.step > self.saver.handed_over_step and not self.boundary.hold.is_open

    @property
    def ctrl_c_count(self) -> int:
        return self.coord._stop.interrupts.handled

    def save_after_step(self) -> None:
        if self._is_open and self.boundary.hold and not self.boundary.hold.is_open:
            self.boundary.request_save()

    def stop_on_signals(self) -> None:
        def on_signal(signum: int) -> bool:
            if self._runs_on_for_outer():
                return False
            if signum == signal.SIGINT:  # an outer run has counted this one, and any that we ran on through
                interrupts = self.coord._stop.interrupts
                interrupts.handled = max(interrupts.handled, self.nesting.outer_ctrl_c_count - 1)
            return self.coord._on_handled_signal(signum)

        if self.nesting.is_nested and self.coord._listener is None:
            self.coord._listener = Listener(on_signal)
        self.coord._in_block = True  # so that a `join` of the user's leaves a signal to the run
        self.coord.stop_on_signals()

    def open(self, resume: bool | int, save_every: Period) -> None:
        counters, coord = self.counters, self.coord
        streams = Streams({**self._state, RUN_STATE_NAME: loader_generators() if self.checkpointer else None})
        self._position = position = DataPosition(streams, coord.stats)
        saves = None
        if self.checkpointer:
            if self.team.size > 1:
                settle_buckets(self._state)
            self.saver = Saver(self.checkpointer, self._state, counters, position, coord, self.team)
            with (
                coord.stats.span("restore"),
                reporting_overridden_settings(self._state if self.team.rank == 0 else {}),
            ):
                self.resumed = self.saver.open(resume)
            saves = CheckpointJob(self.saver, save_every, self.checkpointer._retention.every, counters, coord)
        self.boundary = Boundary(counters, coord, self.team, saves, streams.apart)
        if self.resumed:
            self.boundary.resume(self.resumed["jobs"])
        self.driver = StepDriver(counters, self.boundary, position, coord)
        self.team.attach(
            counters, self.boundary.on_alarm, lambda why: self.abort(StopReason("error", why), 1)
        )
        self._listen_for_stop()
        self._is_open = True

    def keep_time_limit(self, deadline: float, limit_secs: float, is_slurms: bool) -> None:
        def request(reason: StopReason) -> None:
            if not (is_slurms and self._runs_on_for_outer()):
                self.coord._stop.request(reason)

        def needed_secs() -> float:
            longest = {row.name: row.max_secs for row in self.coord.stats.summary()}
            step = longest.get("step", 0) + longest.get("data", 0)
            # The step under way, those that agreeing takes, a write under way, the last one, and the exit.
            steps = 1.5 if self.team.size == 1 else 3.5
            needed = steps * step + 2.5 * (self.saver.save_secs() if self.saver else 0)
            # A guess, or one slow save long ago, must not keep every attempt from training at all.
            if "checkpoint/write" not in longest:
                needed = min(needed, max(limit_secs / 2, steps * step))
            return needed + min(limit_secs / 20, 10)

        if self.saver:
            self.saver.deadline = deadline
        _limits.keep_time_limit(deadline, needed_secs, request, self._over)

    def keep_watch(self, timeout_secs: float) -> None:
        def last_progress_ns() -> int:
            waited = min(self.counters.waited_until_ns, time.monotonic_ns())
            return max(waited, self.coord.stats.last_end_ns(self._training_thread))

        def on_stall(reason: StopReason) -> None:
            _limits.print_all_stacks()
            if self.checkpointer:
                self.checkpointer._written.wait(_LAST_WRITE_SECS)
            self.team.leave(TimeoutError(reason.detail))
            self.abort(reason, _limits.STALLED_STATUS)

        _limits.keep_watch(timeout_secs, last_progress_ns, on_stall, self._over)

    def abort(self, reason: StopReason, status: int) -> NoReturn:
        """End the process from another thread, because the training thread will not come back."""
        try:
            log(logging.ERROR, f"{reason.detail}; exiting with status {status}", step=self.counters.step)
            if self.checkpointer:
                self.checkpointer._written.wait(_LAST_WRITE_SECS)
            for call in self.before_abort:
                call(reason)
        finally:
            _exit.exit_now(status)

    def close(self, error: BaseException | None) -> None:
        """Leave the block that raised `error`. Raises what the ending calls for, unless `error` is that."""
        outcome = error
        try:
            if self._is_open:
                self._end_training(error)
        except BaseException as raised:
            outcome = raised
        agreed = outcome is None or (self._is_open and outcome is self.boundary.raised)
        try:
            self._finish_background_work(None if agreed else outcome)
        except BaseException as raised:
            outcome, agreed = raised, False
        if self._is_open and any(job.is_busy() for job in self.boundary.jobs.values()):
            self._outrun_stuck_then(outcome)
        self._let_go(failed=outcome is not None)
        try:
            # Our own KeyboardInterrupt must not count as a second Ctrl-C.
            self.coord.__exit__(None, None if agreed and _is_interruption(outcome) else outcome, None)
        except BaseException as raised:
            outcome = raised if outcome is None or not _is_interruption(raised) else outcome
        if outcome is not error and outcome is not None:
            raise outcome

    def _outrun_stuck_then(self, outcome: BaseException | None) -> None:
        """Only a program that was told to end is made to. After an error it may have other work to finish."""
        if isinstance(outcome, Preempted) and isinstance(outcome.code, int):
            _exit.outrun_stuck_threads(outcome.code)

    def _runs_on_for_outer(self) -> bool:
        """A stop has come that an outer run hears too. If that must end its step first, save and go on."""
        if not self.nesting.must_run_on:
            return False
        if self._is_open and self.saver:
            self.boundary.request_save()
            self._urgent.set()  # which has a held snapshot written
        return True

    def _let_go(self, failed: bool) -> None:
        """The parts refer to one another, so whatever they held would live until a garbage collection."""
        self._over.set()
        self._state = {}
        self.coord._stop.requested.wakers.pop(self, None)
        if self._is_open:
            # Or it might be the one to free our tensors, which aborts a process that is exiting.
            self._alarm.join(1)
            self._position.close()
            self.boundary.close()
        self.nesting.close()
        if not self.nesting.is_nested:  # an outer run still needs its workers
            unshield_workers(end_them=failed)

    def _listen_for_stop(self) -> None:
        stop, urgent = self.coord._stop, self._urgent

        def on_stop() -> None:
            self.counters.alert()
            if (reason := stop.reason) and reason.kind != "requested":
                urgent.set()

        def raise_alarm() -> None:
            if urgent.wait(None, self._over) and not self._over.is_set:
                with contextlib.suppress(Exception):  # the boundary will meet whatever is wrong
                    self.team.raise_alarm()

        stop.requested.wakers[self] = on_stop
        on_stop()
        self._alarm = Thread(raise_alarm, name="stepkeeper-alarm")
        self._alarm.start()

    def _end_training(self, error: BaseException | None) -> None:
        boundary = self.boundary
        ours = error is not None and error is boundary.raised
        self.driver.close(failed=error is not None and not ours)
        # A program may break out and exit in order to be started again, and then it must not end at once.
        if type(error) is SystemExit and boundary.breaks.is_after_last_loop and boundary.hold:
            boundary.hold.close()
        if error is not None:
            return
        try:
            boundary.cross("the end of the run", final=True, run_owed=self.driver.has_begun)
        except Preempted as preempted:
            # Training had ended by itself, unless the user's loop ended it on hearing of the limit.
            if preempted.code not in EARLY_END_STATUS.values() or boundary.told_to_stop:
                raise

    def _finish_background_work(self, surprise: BaseException | None) -> None:
        """`surprise` is an error that the other ranks have not agreed on."""
        try:
            if self._is_open and surprise is not None:
                # Every rank writes a snapshot that it holds, and no write waits long for a rank that is dead.
                self.boundary.on_alarm()
                with contextlib.suppress(Exception):
                    self.team.raise_alarm()
            if self._is_open and self.boundary.hold:
                self.boundary.hold.close()
            if self.saver:
                self._finish_write(self.saver, is_agreed=self.team.size == 1 or surprise is None)
            self.team.leave(surprise)
            if self._is_open and not self.coord._stop.interrupts.twice:
                start = time.monotonic()
                for job in self.boundary.jobs.values():
                    job.wait_at_exit(time.monotonic() - start)
        finally:
            if self.saver:
                self.saver.close()
                self._report_write_failure(self.saver, surprise)

    def _finish_write(self, saver: Saver, is_agreed: bool) -> None:
        saver.begin_last_save(self.coord._stop.reason)
        if self.coord._stop.interrupts.twice:
            saver.retry.give_up_after(0)
        saver.wait(None if is_agreed else _LAST_WRITE_SECS)

    def _report_write_failure(self, saver: Saver, surprise: BaseException | None) -> None:
        """No boundary is left to raise it. An error that ended the run stays in front."""
        failure, saver.failure = saver.failure, None
        if failure is not None and isinstance(surprise, Exception):
            _errors.add_notes(surprise, [f"A checkpoint failed too:\n{_errors.format_error(failure)}"])
        elif failure is not None:
            self.coord._stop.fail(failure)


def _is_interruption(error: BaseException | None) -> bool:
    return isinstance(error, Preempted | KeyboardInterrupt)
