"""The step driver: the loops that users write their `for` over."""

from collections.abc import Generator
from time import monotonic_ns
from types import FrameType
from typing import Any

from stepkeeper._base import Hook
from stepkeeper._data import DataPosition
from stepkeeper._ranks import Progress
from stepkeeper.stats import BACKLOG, Laps

from ._batching import Batching
from ._boundary import Boundary
from ._caller import Loop
from ._context import NEVER, RunContext
from ._epoch import CurrentEpoch, PassState
from ._exact import Unlisted
from ._exits import LoopExit
from ._joins import Joins
from ._open_loops import Level, OpenLoops, Steps
from ._proposal import FINAL, Place


class StepDriver:
    """Counts and records steps and epochs, and crosses the boundary whenever the counters say so.

    A step that `break` cuts short is done, and a snapshot is held from there. One that an error cuts short
    counts as done only if the program trains on, and nothing is saved until it has ended another.
    """

    def __init__(
        self, context: RunContext, boundary: Boundary, position: DataPosition, unlisted: Unlisted | None
    ) -> None:
        """A run with no checkpoints has no `unlisted`."""
        self._unlisted = unlisted
        self._context, self._counters, self._position = context, context.counters, position
        self._boundary, self._shutdown = boundary, boundary.shutdown
        self._step_series, self._data_series = context.stats.series("step"), context.stats.series("data")
        self._laps = Laps(self._step_series)
        self._laps.restart()
        self._epoch = CurrentEpoch(context.counters, boundary, position, unlisted)
        self._loops = OpenLoops(context, boundary, self._epoch, unlisted)
        self._loops.on_break.subscribe(self._note_break)
        self._cut_short: tuple[int, int] | None = None  # the times of a step that was left in the middle
        self._has_broken_again = False  # a resume has left the outermost loop at once, as a `break` had
        self._outermost_total = 0
        self._total_epochs: int | None = None
        self.on_pass: Hook[[int, int]] = Hook()  # with its number of steps, if that is known, and the epoch
        self._joins = Joins(context, self._loops.is_in_step)
        self._joins.on_leave.subscribe(self._leave_join)
        context.team.follow(self._progress)

    @property
    def batch(self) -> int:
        """How many batches of this epoch are finished."""
        return self._epoch.batch

    @property
    def open_epochs(self) -> int | None:
        """The total of the loop over epochs that is open."""
        return self._total_epochs if Level.EPOCHS in self._loops.open else None

    @property
    def has_caught_up(self) -> bool:
        """Whether training is where a checkpoint left it, or further."""
        return self._has_broken_again or not self._position.is_mid_epoch

    @property
    def was_stopped_in_mid_epoch(self) -> bool:
        return self._shutdown.has_stopped and self._epoch.pass_state is PassState.PARTIAL

    def steps(self, total: int | None) -> Loop:
        return self._loops.track(Level.STEPS, "steps", self._steps(NEVER if total is None else total))

    def epochs(self, total: int) -> Loop:
        return self._loops.track(Level.EPOCHS, "epochs", self._epochs(total))

    def batches(self, batching: Batching) -> Loop:
        self._position.expect(batching.loader)
        if Level.EPOCHS in self._loops.open:
            body = self._pass(batching, has_code_below=True)
            return self._loops.track(Level.STEPS, "batches", body, batching.steps())
        if self._total_epochs is not None:
            raise RuntimeError(
                "a further pass of run.batches could not be resumed: put it in `for epoch in run.epochs(n)`, "
                "or iterate over a loader that is not for training directly"
            )
        return self._loops.track(Level.STEPS, "batches", self._only_pass(batching), batching.steps())

    def begin_own_loop(self, caller: FrameType) -> None:
        """`caller` is about to end the first step, in a loop that is not ours."""
        if self._unlisted and not self._loops.open:
            self._unlisted.begin_own_loop(caller, self._boundary.jobs.functions())
            self._counters.alert()

    def begin_step(self) -> None:
        """For a trainer that owns the loop: the next step is timed from now."""
        self._laps.restart()

    def end_step(self) -> None:
        counters = self._counters
        if self._loops.open:
            raise RuntimeError(
                "run.steps and run.batches end their steps themselves, and in run.epochs only they can be "
                "resumed: call end_step only in a loop that uses none of the three"
            )
        counters.step += 1
        self._laps.marks.append(now := monotonic_ns())
        if now >= counters.wake_ns or counters.step >= counters.due_step:
            self._cross(Place.STEP_END)
            self._laps.restart()

    def catch_up(self) -> None:
        """Run what a checkpoint still owed, for a trainer that has no loop of ours to start."""
        self._cross(Place.RESUME)
        self.begin_step()

    def close(self, failed: bool) -> None:
        """Close any loop that the user's code still refers to."""
        try:
            for level in Level:
                self._loops.close(level)
            if not failed and self._shutdown.raised is None:
                self._wait_out_other_ranks(has_broken=True)
        finally:
            self._joins.close()
        self._settle_cut_short(failed or self._shutdown.errors.is_torn)
        self._laps.close()
        if failed:
            self._loops.drop_deferred()
        self._loops.raise_deferred()

    def _note_break(self, loop_exit: LoopExit) -> None:
        self._settle_cut_short(failed=False)
        if self._joins.current:
            return  # a rank that is out of data has seen no `break`, and cannot come to a meeting yet
        if loop_exit is not self._loops.outermost:
            if loop_exit.can_be_resumed_after(self._loops.outermost):
                self._epoch.go_below_break()
        elif loop_exit.can_be_resumed_after(None):
            self._boundary.note_break(self._outermost_name())

    def _progress(self) -> Progress:
        """Any thread may ask. The count is read first, so that the sum is never too high."""
        steps, is_in_step = self._counters.step, self._loops.is_in_step() or self._joins.is_about_to_step
        return self._epoch.pass_start.progress(steps + is_in_step, is_in_step)

    def _leave_join(self) -> None:
        if self._joins.is_in_shortened_pass:  # `break` has left it, which all ranks must have reached
            self._loops.close(Level.STEPS)
            self._boundary.compare_places("the end of a join()")
        self._wait_out_other_ranks(has_broken=True)

    def _wait_out_other_ranks(self, has_broken: bool) -> bool:
        """This rank has no more steps under a join. Return whether every rank's loop came to its own end."""
        while agreed := self._joins.take_empty_step(has_broken, lambda: self._loops.close(Level.STEPS)):
            if not agreed.goes_on:
                return not agreed.has_broken
            if self._epoch.pass_state is PassState.PARTIAL:
                self._position.end_pass(is_ahead=True)
            self._do_what_is_due(Place.STEP_END, must_meet=bool(agreed.must_meet))
        return True

    def _cross(self, place: Place, run_owed: bool = True) -> bool:
        """Return whether the loops must end."""
        if self._loops.open:
            self._loops.refuse_other_thread()
        if not self._joins.current:
            return self._do_what_is_due(place, run_owed)
        must_meet = False
        if place is Place.STEP_END:
            must_meet = self._joins.end_step(self._boundary.must_meet())
        elif place in (Place.STEPS_START, Place.BATCHES_START):
            self._joins.begin_loop()
        ending = self._do_what_is_due(place, run_owed, must_meet)
        self._counters.alert()
        return ending

    def _do_what_is_due(self, place: Place, run_owed: bool = True, must_meet: bool = False) -> bool:
        self._loops.raise_deferred()
        self._settle_cut_short(failed=place in FINAL and self._shutdown.errors.is_torn)
        if len(self._data_series.spans) > BACKLOG:
            self._data_series.fold()
            self._step_series.fold()
        counters = self._counters
        stride = self._context.gpu_memory.read(counters.step)
        if self._unlisted:
            self._unlisted.at_boundary()
        ending = self._boundary.cross(place, run_owed, must_meet)
        if self._unlisted:
            counters.due_step = min(counters.due_step, self._unlisted.due_step)
        if stride:
            counters.due_step = min(counters.due_step, counters.step + stride)
        return ending

    def _settle_cut_short(self, failed: bool) -> None:
        if self._cut_short:
            self._step_series.record(*self._cut_short, failed=failed)
            if failed:
                self._counters.step -= 1
            self._cut_short = None

    def _cut(self, start: int) -> None:
        """Count a step that was left in the middle, until `_settle_cut_short` learns if it failed."""
        self._cut_short = start, monotonic_ns()
        self._counters.step += 1

    def _steps(self, total: int) -> Steps:
        counters, laps = self._counters, self._laps
        mark, now = laps.marks.append, monotonic_ns
        if nested := Level.EPOCHS in self._loops.open:
            self._epoch.begin_pass(Batching(()))
            if self._epoch.resumes_below_break():
                return
        else:
            self._counters.total_steps = None if total == NEVER else total
            if not self._begin_outermost(total, again=total < counters.step):
                return
        ending = self._cross(Place.STEPS_START, run_owed=total >= counters.step)
        while not ending and counters.step < total:
            laps.restart()
            start = now()
            try:
                for step in range(counters.step, max(min(total, counters.due_step), counters.step + 1)):
                    yield step
                    counters.step = step + 1
                    mark(start := now())
                    if start >= counters.wake_ns:
                        break
            except GeneratorExit:
                self._cut(start)
                raise
            ending = self._cross(Place.STEP_END)
        is_whole, run_owed = counters.step >= total, total >= counters.step
        if nested:
            self._end_pass(is_whole, has_code_below=True)
        elif self._wait_out_other_ranks(has_broken=False):
            self._cross(Place.STEPS_END, run_owed)

    def _epochs(self, total: int, has_code_above: bool = True) -> Steps:
        counters, position, shutdown = self._counters, self._position, self._shutdown
        self._total_epochs = total
        if not self._begin_outermost(total, again=total < counters.epoch + position.is_mid_epoch):
            return
        ending = self._cross(Place.EPOCHS_START, run_owed=not position.is_mid_epoch)
        while not ending and counters.epoch < total:
            self._epoch.begin(has_code_above)
            start = monotonic_ns()
            try:
                yield counters.epoch
            except GeneratorExit:
                self._count_whole_epoch_as_step(start)
                has_failed = shutdown.errors.is_torn or shutdown.raised is not None
                if not (has_failed or shutdown.has_stopped or self._epoch.pass_state is PassState.PARTIAL):
                    self._epoch.end()
                raise
            self._count_whole_epoch_as_step(start)
            if Level.EPOCHS in self._loops.open:
                self._loops.close(Level.STEPS)
            self._wait_out_other_ranks(has_broken=True)
            self._boundary.note_going_on()
            if shutdown.has_stopped or (shutdown.finished and self._epoch.pass_state is PassState.PARTIAL):
                break
            self._epoch.end()
            ending = self._cross(Place.EPOCH_END)
        self._cross(Place.EPOCHS_END, run_owed=not position.is_mid_epoch)

    def _begin_outermost(self, total: int, again: bool) -> bool:
        """Return False if the checkpoint is of the moment when `break` left this loop, so it is over."""
        self._outermost_total = total
        self._position.begin_loop(again)
        if self._unlisted and again:
            self._unlisted.note_loop_is_past()
        elif self._unlisted and not self._position.is_mid_epoch:
            self._unlisted.note_caught_up()
        if again or not self._boundary.resumes_after(self._outermost_name()):
            return True
        self._has_broken_again = True
        self._position.skip_loop()
        self._boundary.note_break(self._outermost_name())
        return False

    def _outermost_name(self) -> str:
        outermost = self._loops.outermost
        return f"{outermost.name if outermost else ''} to {self._outermost_total}"

    def _count_whole_epoch_as_step(self, start: int) -> None:
        """An epoch with no inner loop of ours. Checkpoints and metrics go by steps, so it has to be one."""
        if self._epoch.pass_state is PassState.NOT_BEGUN:
            with self._epoch.resuming():  # a resume has set the state back to the epoch's start
                self._cut(start)

    def _estimate_total(self, batching: Batching) -> None:
        if (per_epoch := batching.steps()) is None or self._joins.current:  # another rank may have more
            return
        self.on_pass(per_epoch, self._counters.epoch)
        group = batching.group or 1
        epoch_start = self._counters.step - -(-self._position.passes.count // group)
        epochs_left = (self._total_epochs or 1) - self._counters.epoch
        self._counters.total_steps = epoch_start + per_epoch * epochs_left

    def _end_pass(self, whole: bool, has_code_below: bool) -> bool:
        """Return False if other ranks have left the pass by `break`, and so this one does too."""
        if self._joins.current:
            if not self._wait_out_other_ranks(has_broken=False):
                return False
            whole = whole and not self._shutdown.ends_loops
        self._epoch.end_pass(whole, has_code_below)
        return True

    def _only_pass(self, batching: Batching) -> Steps:
        for _ in self._epochs(1, has_code_above=False):
            if not (yield from self._pass(batching, has_code_below=False)):
                break

    def _pass(self, batching: Batching, has_code_below: bool) -> Generator[Any, None, bool]:
        counters, position, now, thread = self._counters, self._position, monotonic_ns, self._laps.thread
        is_replay, asked = position.is_mid_epoch, now()
        batches, group = self._epoch.begin_pass(batching), batching.group
        self._estimate_total(batching)
        opening = 0 if is_replay else now() - asked  # starting the workers is a wait for data too
        if self._epoch.resumes_below_break():
            return True
        passes = position.passes
        batches = self._joins.up_to_shortest(batching.select(batches, passes.count))
        batches = batching.items(batches, passes.loader)
        if self._boundary.checkpoint:
            batches = position.undoable(batches)
        waits, steps = self._data_series.spans, self._step_series.spans
        ending = self._cross(Place.BATCHES_START, run_owed=not position.is_mid_epoch)
        while not ending:
            asked, opening = now() - opening, 0
            try:
                for batch in batches:
                    start = now()
                    waits += (asked, start, thread)
                    passes.taken += len(batch) if group else 1
                    yield batch
                    counters.step += 1
                    asked = now()
                    steps += (start, asked, thread)
                    if asked >= counters.wake_ns or counters.step >= counters.due_step:
                        break
                else:
                    break
            except GeneratorExit:
                self._cut(start)
                raise
            except Exception:
                self._epoch.save_after_loader_error()
                raise
            ending = self._cross(Place.STEP_END)
        has_ended = self._end_pass(whole=not ending, has_code_below=has_code_below)
        if self._joins.was_cut_short:
            raise RuntimeError("a rank has exhausted its inputs, and throw_on_early_termination is set")
        return has_ended
