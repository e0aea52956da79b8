"""One attempt at a run, from entering the `with` block to leaving it, and all the ways it can be ended."""

import contextlib
import functools
import math
import os
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from stepkeeper._base import Latch, Thread, exit_now, log
from stepkeeper._data import release_loaders
from stepkeeper._frameworks import adapters
from stepkeeper._history import Recorder
from stepkeeper._loop import Request, RunContext, StepCounters
from stepkeeper._ranks import Team
from stepkeeper.coordinator import EXIT_STATUS, Coordinator, Preempted, StopReason, outrun_stuck_threads

from ._ending import ending_of
from ._launcher import Entered, LauncherLink, Left, Welcome
from ._limits import TimeLimit, print_all_stacks, wait_for_stall, wait_for_time_limit, warn_of_unknown_end
from ._nesting import Nesting
from ._progress import Reporter
from ._saved_state import State
from ._training import LAST_WRITE_SECS, QUITTING_SECS, Options, Training

# How long a process that is ending itself waits for its ending to be recorded.
_LAST_WORDS_SECS = 20
# A step that goes on for this long after the alarm may be killed before it ends.
OVERDUE_SECS = 5.0
_INTERRUPTIONS = (Preempted, KeyboardInterrupt)


class Attempt:
    def __init__(self, options: Options, counters: StepCounters, coord: Coordinator) -> None:
        self._launcher = launcher = LauncherLink.connect(counters)
        if launcher:
            deadline = options.time_limit.deadline if options.time_limit else None
            options = _under_launcher(options, launcher.greet(options.folder, deadline))
        self._options = options
        ranks = next(filter(None, (adapter.team(counters) for adapter in adapters())), None)
        self._context = context = RunContext(counters, coord, ranks or Team())
        shared = launcher.memories if launcher else ()
        self._checkpoints = options.saving and options.saving.manager(context.team, shared)
        self._recorder = Recorder(context, options.folder, self._checkpoints, options.trainer)
        self._training: Training | None = None  # once the state is restored
        self._reporter: Reporter | None = None
        self._stop = context.stop
        self._urgent = Latch()  # the run is about to be ended, so the alarm must be raised
        self._over = Latch()
        self._watchers: list[Thread] = []
        self._pid = os.getpid()
        self._nesting = Nesting(context)

    def open(self, state: State, entering: FrameType) -> Training:
        context, recorder, options = self._context, self._recorder, self._options
        context.control.enter_block()  # so that a `join` of the user's leaves a signal to the run
        if self._nesting.outer:
            context.control.signal_listener(self._on_signal_while_nested)
        context.coord.stop_on_signals()
        recorder.open(options.launcher_pid)
        self._training = training = Training(context, options, state, recorder, entering)
        self._nesting.note_training(training.boundary.checkpoint)
        context.team.on_abandon.subscribe(self._abort)
        self._stop.requested.call_when_set(self._on_stop)
        self._watch("alarm", self._raise_alarm_when_urgent)
        metrics = training.resumed["companions"].get("metrics") if training.resumed else None
        recorder.begin(
            training.is_resumed, metrics, training.best.name if training.best else None, options.sinks
        )
        self._tell_launcher_of_entry(training)
        if training.rescuer:
            self._watch("rescue", self._rescue_when_overdue, training)
        self._reporter = Reporter(training, options.progress)
        self._reporter.start()
        recorder.ledger.end_start_up()
        if options.time_limit:
            self._watch("time-limit", self._keep_time_limit, options.time_limit, training)
        elif context.leads and self._checkpoints and not options.has_own_time_limit:
            warn_of_unknown_end(os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_END_TIME"))
        if options.step_timeout_secs is not None:
            self._watch("watchdog", self._keep_watch, options.step_timeout_secs)
        return training

    def close(self, error: BaseException | None, on_training_end: Callable[[], object]) -> None:
        """Leave the block that raised `error`. Raises what the ending calls for, unless `error` is that."""
        # Once one rank has exited, a launcher signals the others, which may not have written their ending.
        late_signals = self._context.control.defer_signals()
        try:
            self._end_training(error)
        except BaseException as raised:
            error = raised
            raise
        finally:
            on_training_end()
            try:
                if os.getpid() == self._pid:  # a forked child may leave the block too
                    self._record_ending(error, in_order=True)
            finally:
                late_signals.close()
        if error is None and late_signals.interruption and not self._nesting.must_run_on():
            raise late_signals.interruption

    def _tell_launcher_of_entry(self, training: Training) -> None:
        if launcher := self._launcher:
            team, checkpoints = self._context.team, self._checkpoints
            retention = checkpoints.retention if checkpoints else None
            place = training.rescuer.place.name if training.rescuer and training.rescuer.place else None
            token = checkpoints.storage.claim_token() if checkpoints else ""
            launcher.send(
                Entered(team.rank, team.size, self._recorder.attempt_number, retention, place, token)
            )
            self._recorder.on_sharing.subscribe(launcher.note_sharing)

    def _on_signal_while_nested(self, signum: int) -> bool:
        if self._runs_on_for_outer():
            return False
        if signum == signal.SIGINT:  # an outer run has counted this one, and any that we ran on through
            self._context.stop.interrupts.count_earlier(self._nesting.outer_ctrl_c_count() - 1)
        return self._context.control.note_signal(signum)

    def _runs_on_for_outer(self) -> bool:
        """A stop has come that an outer run hears too. If that must end its step first, save and go on."""
        if not self._nesting.must_run_on():
            return False
        if self._training and self._checkpoints:
            self._context.request(Request.SAVE)
            self._urgent.set()  # the alarm has a held snapshot written
        return True

    def _on_stop(self) -> None:
        """Called wherever a stop is requested, also in a signal handler."""
        self._context.counters.alert()
        if (reason := self._stop.reason) and reason.kind != "requested":
            self._urgent.set()

    def _watch(self, name: str, watcher: Callable[..., None], *args: object) -> None:
        """Run `watcher` on a thread. It must return once `_over` is set."""
        thread = Thread(functools.partial(watcher, *args), name=f"stepkeeper-{name}")
        thread.start()
        self._watchers.append(thread)

    def _raise_alarm_when_urgent(self) -> None:
        if self._urgent.wait(None, self._over) and not self._over.is_set:
            with contextlib.suppress(Exception):  # the boundary will meet whatever is wrong
                self._context.team.raise_alarm()

    def _rescue_when_overdue(self, training: Training) -> None:
        self._context.team.alarm.wait(None, self._over)
        if not self._over.wait(OVERDUE_SECS) and not (training.shutdown.has_stopped or training.has_ended):
            training.rescue()

    def _keep_time_limit(self, limit: TimeLimit, training: Training) -> None:
        training.measure_speed()  # the first save may be the last
        is_near = wait_for_time_limit(limit, self._context, training.save_secs, self._over)
        if is_near and not (limit.is_slurms and self._runs_on_for_outer()):
            self._context.stop.request(StopReason("time_limit", "the time limit is near"))
        is_up = is_near and not self._over.wait(limit.deadline - time.monotonic())
        if is_up and self._checkpoints and self._checkpoints.retry.keeps_failing:
            self._checkpoints.storage.give_up_after(0)

    def _keep_watch(self, timeout_secs: float) -> None:
        if wait_for_stall(timeout_secs, self._context, self._over):
            reason = StopReason("stalled", f"no step, job or span ended within {timeout_secs:g} s")
            print_all_stacks()
            self._await_last_write()
            self._context.team.leave(TimeoutError(reason.detail))
            self._abort(reason)

    def _abort(self, reason: StopReason) -> NoReturn:
        """End the process from another thread, because the training thread will not come back."""
        status = EXIT_STATUS[reason.kind]
        try:
            log.error(f"{reason.detail}; exiting with status {status}", step=self._context.counters.step)
            self._await_last_write()
            # What stalled the run, a device or a disk, may stall this too, and the process has to end.
            thread = Thread(lambda: self._record_ending(reason, in_order=False), name="stepkeeper-ending")
            thread.start()
            thread.join(_LAST_WORDS_SECS)
        finally:
            exit_now(status)

    def _await_last_write(self) -> None:
        if self._checkpoints and self._training:
            deadline = time.monotonic() + LAST_WRITE_SECS
            for ended in (self._training.rescue(), self._checkpoints.written):
                ended.wait(deadline - time.monotonic())

    def _end_training(self, error: BaseException | None) -> None:
        outcome, is_agreed = self._wind_down(error)
        self._release(failed=outcome is not None)
        # Our own KeyboardInterrupt must not count as a second Ctrl-C.
        is_own_interruption = is_agreed and isinstance(outcome, _INTERRUPTIONS)
        try:
            self._context.coord.__exit__(None, None if is_own_interruption else outcome, None)
        except BaseException as raised:
            if outcome is None or not isinstance(raised, _INTERRUPTIONS):
                outcome = raised
        if outcome is not error and outcome is not None:
            raise outcome

    def _wind_down(self, outcome: BaseException | None) -> tuple[BaseException | None, bool]:
        """What is to leave the block, and whether the ranks have agreed on that."""
        if (training := self._training) is None:
            try:
                self._context.team.leave(outcome)
            except BaseException as raised:
                outcome = raised
            return outcome, False
        try:
            training.end(outcome)
        except BaseException as raised:
            outcome = raised
        is_agreed = outcome is None or outcome is training.shutdown.raised
        try:
            training.finish_background_work(None if is_agreed else outcome)
        except BaseException as raised:
            outcome, is_agreed = raised, False
        # Only a program that was told to end is made to. After an error it may have other work to finish.
        is_stuck = any(job.is_busy() for job in training.boundary.jobs.users.values())
        if is_stuck and isinstance(outcome, Preempted) and isinstance(outcome.code, int):
            outrun_stuck_threads(outcome.code)
        training.close()
        return outcome, is_agreed

    def _release(self, failed: bool) -> None:
        """Give up the threads, the snapshot's buffer and the loaders. The claim stays for the ending."""
        self._over.set()
        self._stop.requested.forget(self._on_stop)
        for thread in self._watchers:
            thread.join(1)  # if it were the one to free our tensors, that would abort an exiting process
        if self._checkpoints and self._checkpoints.written.is_set:  # a Ctrl-C may have ended the wait for it
            self._checkpoints.free()
        self._nesting.close()
        if not self._nesting.outer:  # an outer run still needs its workers
            release_loaders(end_workers=failed)

    def _secs_for_ending(self) -> float:
        if self._stop.interrupts.twice:
            return QUITTING_SECS
        left = limit.deadline - time.monotonic() if (limit := self._options.time_limit) else math.inf
        return min(max(left, OVERDUE_SECS), _LAST_WORDS_SECS)

    def _secs_for_sinks(self) -> float:
        """A run that is being ended has little time, and its next attempt sends the rest."""
        return min(self._secs_for_ending(), OVERDUE_SECS if self._urgent.is_set else math.inf)

    def _record_ending(self, cause: BaseException | StopReason | None, in_order: bool) -> None:
        """Out of order, the ending is written first, since what follows may never return."""
        recorder, reporter, training = self._recorder, self._reporter, self._training
        ending = ending_of(cause, self._context.team, training.shutdown if training else None)
        if self._checkpoints:
            self._checkpoints.storage.give_up_after(self._secs_for_ending())
        try:
            if not in_order:
                recorder.write_ending(ending)
            if reporter:
                reporter.stop()
            recorder.stop(is_row_final=bool(in_order and training and training.stands_at_its_checkpoint))
            if in_order:
                recorder.measure_rate()
                recorder.write_ending(ending)
            recorder.close_sinks(ending, self._secs_for_sinks() if in_order else 0)
            has_folder = recorder.has_folder()
        finally:
            recorder.release(is_launched=self._launcher is not None)
            if self._launcher and in_order:
                self._launcher.send(Left(ending.kind))
                self._launcher.close()
            if reporter:
                reporter.close()
        if reporter and self._context.leads and in_order:
            reporter.announce(ending, has_folder)


def _under_launcher(options: Options, welcome: Welcome) -> Options:
    """A restart by the launcher is the same start to the user, and has no more time than that had."""
    options = options._replace(is_launched=True, launcher_pid=welcome.launcher_pid)
    if welcome.is_restart and options.resume is False:
        options = options._replace(resume=True)
    if options.time_limit and welcome.deadline is not None:
        deadline = min(options.time_limit.deadline, welcome.deadline)
        options = options._replace(time_limit=options.time_limit._replace(deadline=deadline))
    return options
