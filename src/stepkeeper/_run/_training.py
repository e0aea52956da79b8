"""The parts that train: they are built, once the state is restored, in the order of their layers."""

import contextlib
import math
import time
from collections.abc import MutableMapping
from typing import Any

from stepkeeper._base import add_notes, format_error
from stepkeeper._data import DataPosition, Streams, generators_of_all_loaders
from stepkeeper._frameworks import adapters
from stepkeeper._history import Recorder
from stepkeeper._loop import Boundary, CheckpointJob, Place, RunContext, SaveCost, Saver, StepDriver
from stepkeeper._run._options import Options
from stepkeeper._run._resume import resume_run
from stepkeeper._run._saved_state import RunState, StateCollector
from stepkeeper.checkpoint import RUN_STATE_NAME, CheckpointManager, measure
from stepkeeper.coordinator import EARLY_ENDS, Preempted

# How long a process that is ending itself still waits for a write under way.
LAST_WRITE_SECS = 60


class Training:
    def __init__(
        self,
        context: RunContext,
        options: Options,
        state: MutableMapping[str, Any],
        checkpoints: CheckpointManager | None,
        recorder: Recorder,
    ) -> None:
        """Restores `state`."""
        self.context, self.checkpoints, self.recorder = context, checkpoints, recorder
        streams = Streams({**state, RUN_STATE_NAME: generators_of_all_loaders() if checkpoints else None})
        self._position = position = DataPosition(streams, context.stats)
        self.resumed: RunState | None = None
        self.saver: Saver | None = None
        if checkpoints:
            cost = self._restore(checkpoints, state, options.resume)
            deadline = options.time_limit.deadline if options.time_limit else math.inf
            collector = StateCollector(state, context, position, recorder)
            self.saver = Saver(context, checkpoints, collector, cost, deadline)
        self.best = self.saver.best if self.saver else None
        checkpoint = CheckpointJob(self.saver, options.save_every, context) if self.saver else None
        self.boundary = Boundary(context, checkpoint, streams, self.resumed["jobs"] if self.resumed else None)
        self.shutdown = self.boundary.shutdown
        self.driver = StepDriver(context, self.boundary, position)

    @property
    def is_unprotected(self) -> bool:
        """Whether it saves checkpoints, and holds no snapshot now."""
        return self.boundary.checkpoint is not None and not self.boundary.checkpoint.held.is_open

    @property
    def stands_at_its_checkpoint(self) -> bool:
        """False if a restart will do again some of what was done since, such as a step that failed."""
        if self.context.counters.step != (self.recorder.saved_step or 0) or self.shutdown.errors.is_torn:
            return False
        return not self.driver.was_stopped_in_mid_epoch

    def end(self, error: BaseException | None) -> None:
        """Close the loops and, unless `error` has left the block, cross the last boundary."""
        self.driver.close(failed=error is not None and error is not self.shutdown.raised)
        # A program may break out and exit in order to be started again, and then it must not end at once.
        if type(error) is SystemExit and self.boundary.breaks.is_after_last_loop:
            self._drop_held_snapshot()
        if error is not None:
            return
        try:
            self.boundary.cross(Place.RUN_END, run_owed=self.driver.has_caught_up)
        except Preempted as preempted:
            # Training had ended by itself, unless the user's loop ended it on hearing of the limit.
            if preempted.code not in EARLY_ENDS or self.shutdown.has_told_program:
                raise

    def finish_background_work(self, surprise: BaseException | None) -> None:
        """Part from the other ranks, too. `surprise` is an error that they have not agreed on."""
        team = self.context.team
        try:
            if surprise is not None:
                # Every rank writes a snapshot that it holds, and no write waits long for a rank that is dead.
                team.hear_alarm()
                with contextlib.suppress(Exception):
                    team.raise_alarm()
            self._drop_held_snapshot()
            self._finish_write(is_agreed=self.context.is_alone or surprise is None)
            team.leave(surprise)
            start = time.monotonic()
            for job in self.boundary.jobs.users.values():
                if job.then and not self.context.stop.interrupts.twice:
                    job.then.wait_at_exit(time.monotonic() - start)
        finally:
            self._report_write_failure(surprise)

    def close(self) -> None:
        self._position.close()
        self.shutdown.close()

    def _restore(
        self, checkpoints: CheckpointManager, state: MutableMapping[str, Any], resume: bool | int
    ) -> SaveCost:
        context = self.context
        for adapter in () if context.is_alone else adapters():
            adapter.prepare_ranks(state)
        with context.stats.span("restore"), contextlib.ExitStack() as watchers:
            for adapter in adapters() if context.leads else ():
                watchers.enter_context(adapter.watching_restore(state))
            # Measuring refuses now, on every rank, whatever a save would.
            nbytes = context.team.agree("open", lambda: measure(state), list, scatter=True)
            self.resumed = resume_run(context, checkpoints, state, self._position, resume)
        return SaveCost(nbytes, self.resumed["save_secs"] if self.resumed else None)

    def _drop_held_snapshot(self) -> None:
        if self.boundary.checkpoint:
            self.boundary.checkpoint.held.close()

    def _finish_write(self, is_agreed: bool) -> None:
        if self.saver and self.checkpoints:
            self.saver.begin_last_save(self.context.stop.reason)
            if self.context.stop.interrupts.twice:
                self.checkpoints.retry.give_up_after(0)
            self.saver.wait(None if is_agreed else LAST_WRITE_SECS)

    def _report_write_failure(self, surprise: BaseException | None) -> None:
        """No boundary is left to raise it. An error that ended the run stays in front."""
        failure = self.saver.take_failure() if self.saver else None
        if failure is not None and isinstance(surprise, Exception):
            add_notes(surprise, [f"A checkpoint failed too:\n{format_error(failure)}"])
        elif failure is not None:
            self.context.stop.fail(failure)
