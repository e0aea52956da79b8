"""The parts that train: they are built, once the state is restored, in the order of their layers."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from stepkeeper._base import Latch, add_notes, format_error, log
from stepkeeper._data import Budget, DataPosition, Streams, Surroundings, generators_of_all_loaders
from stepkeeper._history import Recorder, RunFolder, Sink, Trainer
from stepkeeper._loop import (
    Boundary,
    CheckpointJob,
    Period,
    Place,
    RunContext,
    Saver,
    SnapshotInterval,
    SnapshotJob,
    StepDriver,
    Unlisted,
    saved_unlisted,
)
from stepkeeper._ranks import Team, name_ranks
from stepkeeper.checkpoint import (
    RUN_STATE_NAME,
    CheckpointManager,
    Retention,
    SharedMemory,
    Slots,
    Snapshot,
    Storage,
    encode,
    nbytes_in,
)
from stepkeeper.coordinator import EARLY_ENDS, Preempted
from stepkeeper.stats import ScopedAllocatorOptions

from ._edits import Edits
from ._limits import TimeLimit
from ._saved_state import RunState, State, collect_state, resume_run
from ._unwinding import CatchWatch

# How long a process that is ending itself still waits for a write under way.
LAST_WRITE_SECS = 60
# After a second Ctrl-C, how long it waits for a bucket: to take that write, and again to take the ending.
QUITTING_SECS = 1.5


class Saving(NamedTuple):
    """Those arguments of a `Run` that its checkpoints are made from, once the team is known."""

    storage: Storage
    retention: Retention
    allocator: ScopedAllocatorOptions | None
    takes_snapshots: bool

    def manager(self, team: Team, shared: Sequence[SharedMemory]) -> CheckpointManager:
        slots = Slots(self.allocator, self.takes_snapshots, shared)
        return CheckpointManager(self.storage, self.retention, slots, team, is_training=True)


class Options(NamedTuple):
    """The arguments of a `Run`, checked."""

    folder: RunFolder | None
    saving: Saving | None
    save_every: Period
    resume: bool | int
    time_limit: TimeLimit | None
    has_own_time_limit: bool  # the program has given one, or infinity
    step_timeout_secs: float | None
    progress: bool | None
    sinks: Mapping[str, Sink]
    trainer: Trainer | None = None
    is_launched: bool = False
    launcher_pid: int | None = None  # of one that starts the program again


class Training:
    def __init__(
        self, context: RunContext, options: Options, state: State, recorder: Recorder, entering: FrameType
    ) -> None:
        """Restores the state. `entering` is the frame that has the `with` statement."""
        self.context, self.recorder = context, recorder
        self._catches: CatchWatch | None = None
        self.checkpoints = checkpoints = None if options.trainer else recorder.checkpoints
        streams = Streams({**state, RUN_STATE_NAME: generators_of_all_loaders() if checkpoints else None})
        around = Surroundings(
            streams, context.stats, Budget(), checkpoints is not None, *_stop_questions(context)
        )
        self.streams, self._position = streams, (position := DataPosition(around))
        self.resumed: RunState | None = None
        self.has_ended, self._entry_bytes = False, 0
        self.saver = self.best = self.unlisted = self.rescuer = checkpoint = None
        if checkpoints:
            self.unlisted = unlisted = self._restore(checkpoints, state, options.resume, entering)
            deadline = options.time_limit.deadline if options.time_limit else math.inf
            collect = functools.partial(collect_state, state, position, unlisted, self._edits, recorder)
            self.saver = Saver(context, checkpoints, collect, deadline)
            self.saver.before_commit.subscribe(recorder.before_commit)
            self.saver.before_sharing.subscribe(recorder.before_sharing)
            self.saver.on_snapshot.subscribe(unlisted.note_snapshot)
            self.saver.on_snapshot.subscribe(self._note_contents)
            self.rescuer = checkpoints.make_rescuer()
            snapshots = self._snapshot_job(checkpoints, self.saver, options.is_launched)
            self.best = self.saver.best
            checkpoint = CheckpointJob(self.saver, options.save_every, context, snapshots)
            self._tell_of_cut_thens()
        self.is_resumed = context.counters.step > 0 if options.trainer else self.resumed is not None
        self.boundary = Boundary(context, checkpoint, streams, self.resumed["jobs"] if self.resumed else None)
        self.shutdown = self.boundary.shutdown
        self.driver = StepDriver(context, self.boundary, position, self.unlisted)
        if checkpoints:
            self.driver.on_pass.subscribe(self._edits.note_pass)

    def begin_own_loop(self, caller: FrameType) -> None:
        """`caller` is about to end the first step, in a loop that is not ours."""
        self.driver.begin_own_loop(caller)
        if self.checkpoints:
            self._catches = CatchWatch(caller, self._note_caught)

    def measure_speed(self) -> None:
        if self.checkpoints:
            self.checkpoints.storage.measure_speed(self._entry_bytes)

    def save_secs(self) -> float:
        """How long a save takes: as this attempt or the one before measured it, or by the link's speed."""
        if trainer := self.recorder.trainer:
            return trainer.save_secs
        if not (self.saver and self.checkpoints):
            return 0
        earlier_secs = self.resumed["save_secs"] if self.resumed else None
        guess = (self.saver.nbytes or self._entry_bytes) / self.checkpoints.storage.write_speed()
        if earlier_secs and self.recorder.folder and self.recorder.folder.is_remote:
            earlier_secs = max(earlier_secs, guess)  # this machine's link may be slower
        return self.saver.save_secs or earlier_secs or guess

    @property
    def stands_at_its_checkpoint(self) -> bool:
        """False if a restart will do again some of what was done since, such as a step that failed."""
        if self.context.counters.step != (self.recorder.saved_step or 0) or self.shutdown.errors.is_torn:
            return False
        return not self.driver.was_stopped_in_mid_epoch

    def end(self, error: BaseException | None) -> None:
        """Close the loops and, unless `error` has left the block, cross the last boundary."""
        self.has_ended = True
        self.driver.close(failed=error is not None and error is not self.shutdown.raised)
        # A program may break out and exit in order to be started again, and then it must not end at once.
        if type(error) is SystemExit and self.boundary.breaks.is_after_last_loop:
            self._drop_held_snapshot()
            if self.rescuer:
                self.rescuer.forget()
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
            self._save_and_part(surprise)
            start = time.monotonic()
            for job in self.boundary.jobs.users.values():
                if job.then and not self.context.stop.interrupts.twice:
                    job.then.wait_at_exit(time.monotonic() - start)
        finally:
            self._report_write_failure(surprise)

    def rescue(self) -> Latch:
        """Start writing the newest snapshot, unless it is saved. The latch is set at the end."""
        if self.rescuer and not self.context.stop.interrupts.twice:
            return self.rescuer.rescue()
        return Latch(is_set=True)

    def close(self) -> None:
        """Let go of the user's objects: a traceback refers to our frames, and may be kept for long."""
        self._position.close()
        if self._catches:
            self._catches.close()
        if self.unlisted:
            self.unlisted.close()
            self._edits.close()
        self.shutdown.close()
        for job in self.boundary.jobs:
            job.close()

    def _restore(
        self, checkpoints: CheckpointManager, state: State, resume: bool | int, entering: FrameType
    ) -> Unlisted:
        context = self.context
        with context.stats.span("restore"):
            # Measuring refuses now, on every rank, whatever a save would.
            self._entry_bytes = context.team.agree("open", lambda: _measure(state), list, scatter=True)
            unlisted = Unlisted(context, state, self._position, self.streams, entering)
            self._edits = edits = Edits(state, checkpoints.storage.location, speaks=context.leads)
            unlisted.variables.on_carry.subscribe(edits.note_carried)
            self.resumed = resume_run(context, checkpoints, state, self._position, edits, resume)
            saved = self.resumed.get("unlisted") if self.resumed else None
            unlisted.begin(saved)
        self.recorder.note_contents(has_state=bool(state or (saved and saved_unlisted(saved))))
        return unlisted

    def _tell_of_cut_thens(self) -> None:
        """The checkpoint counts their jobs as done, and what they were given is gone."""

        def tell(under_way: list[dict[str, int]]) -> None:
            for (job, step), ranks in self.recorder.cut_thens(under_way).items():
                where = "" if self.context.is_alone else f" on {name_ranks(ranks)}"
                log.warning(
                    f"the `then` of job {job!r} for step {step:,} was not seen to finish{where} before the "
                    "crash, and is not run again: what it writes may be missing or cut short"
                )

        if resumed := self.resumed:
            self.context.team.agree("open", lambda: resumed["jobs"].get("thens", {}), tell)

    def _note_contents(self, snapshot: Snapshot) -> None:
        has_variables = self.unlisted is not None and any(each.is_saved for each in self.unlisted.variables)
        self.recorder.note_contents(has_state=has_variables or snapshot.trees.keys() != {RUN_STATE_NAME})

    def _snapshot_job(
        self, checkpoints: CheckpointManager, saver: Saver, is_launched: bool
    ) -> SnapshotJob | None:
        if self.rescuer is None:
            return None
        nbytes = checkpoints.restored_bytes or self._entry_bytes
        known_secs = self.resumed["jobs"].get("snapshot_secs") if self.resumed else None
        interval = SnapshotInterval(self.recorder.reliability(is_launched), known_secs, nbytes)
        return SnapshotJob(saver, self.rescuer, interval, self.context)

    def _save_and_part(self, surprise: BaseException | None) -> None:
        context, checkpoints = self.context, self.checkpoints
        if self.saver:
            self.saver.begin_last_save(context.stop.reason)
        is_unsaved = surprise is not None or self.boundary.is_torn_anywhere
        rescued = self.rescue() if is_unsaved else Latch(is_set=True)
        self._finish_write(is_agreed=context.is_alone or surprise is None)
        if surprise is None:
            rescued.wait()
        try:
            context.team.leave(surprise)  # the others may be stuck until they hear of it
        finally:
            rescued.wait()
        if checkpoints and self.rescuer and self.rescuer.place and context.leads and surprise is None:
            with self.recorder.guard("commit what was rescued"):
                checkpoints.commit_rescued()

    def _drop_held_snapshot(self) -> None:
        if self.boundary.checkpoint:
            self.boundary.checkpoint.held.close()

    def _finish_write(self, is_agreed: bool) -> None:
        if self.saver and self.checkpoints:
            if self.context.stop.interrupts.twice:
                self.checkpoints.retry.give_up_after(0)
                self.checkpoints.storage.give_up_after(QUITTING_SECS)
            self.saver.wait(None if is_agreed else LAST_WRITE_SECS)

    def _note_caught(self, error: BaseException) -> None:
        # What a boundary raises finds the state whole.
        if self.context.on_training_thread() and self.shutdown.raised is None:
            self.shutdown.errors.note_failure(f"step {self.context.counters.step:,}", error)
            self.context.counters.alert()

    def _report_write_failure(self, surprise: BaseException | None) -> None:
        """No boundary is left to raise it. An error that ended the run stays in front."""
        failure = self.saver.take_failure() if self.saver else None
        if self.context.stop.interrupts.twice and isinstance(failure, TimeoutError):
            return  # a second Ctrl-C has made us give the write up
        if failure is not None and isinstance(surprise, Exception):
            add_notes(surprise, [f"A checkpoint failed too:\n{format_error(failure)}"])
        elif failure is not None:
            self.context.stop.fail(failure)


def _measure(state: State) -> int:
    return sum(map(nbytes_in, encode(state).values()))


def _stop_questions(context: RunContext) -> tuple[Callable[[], bool], Callable[[], bool]]:
    """Whether a replay must stop, and whether that is for the time limit."""

    def must_stop() -> bool:
        # With other ranks the stop has to be agreed first, at the boundary that follows the replay.
        return context.is_alone and context.coord.should_stop()

    def is_out_of_time() -> bool:
        return context.stop.reason is not None and context.stop.reason.kind == "time_limit"

    return must_stop, is_out_of_time
