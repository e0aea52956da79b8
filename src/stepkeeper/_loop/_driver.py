"""The step driver: the loops that users write their `for` over."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Generator, Iterator
from enum import Enum, auto
from time import monotonic_ns
from types import FrameType
from typing import Any, NamedTuple

from stepkeeper._base import Hook
from stepkeeper._data import DataPosition, Program
from stepkeeper._ranks import Progress
from stepkeeper.stats import BACKLOG, Laps

from ._batching import Batching, PassStart
from ._boundary import Boundary
from ._caller import Leaving, Loop, stack_of
from ._context import NEVER, RunContext
from ._exact import Unlisted
from ._exits import OUT_OF_PASS, LoopExit
from ._joins import Joins
from ._proposal import FINAL, Place

Steps = Generator[Any, None, Any]


class Level(Enum):
    """At most one loop of each level is open."""

    STEPS = auto()  # `run.steps` or `run.batches`
    EPOCHS = auto()


class _Pass(Enum):
    """How far this epoch's one pass over the data has got."""

    NOT_BEGUN = auto()
    PARTIAL = auto()
    WHOLE = auto()


class _OpenLoop(NamedTuple):
    generator: weakref.ref[Steps]  # weak, or `break` would not close it
    exit: LoopExit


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
        self._open: dict[Level, _OpenLoop] = {}
        # A hook, since the program may keep a loop in a variable long after the run.
        self._on_leave: Hook[[Level, Leaving]] = Hook()
        self._on_leave.subscribe(self._note_leaving)
        self._cut_short: tuple[int, int] | None = None  # the times of a step that was left in the middle
        self._deferred: BaseException | None = None  # raised where a loop was closed, and so could not pass
        self._has_broken_again = False
        self._outermost: LoopExit | None = None  # of the loop that is open, or was last
        self._outermost_total = 0
        self._total_epochs: int | None = None
        self._pass_state = _Pass.NOT_BEGUN
        self._is_below_loop = False
        self._pass_began = PassStart()
        self._joins = Joins(context, self._is_in_step)
        self._joins.on_leave.subscribe(self._leave_join)
        context.team.follow(self._progress)

    @property
    def batch(self) -> int:
        """How many batches of this epoch are finished."""
        if self._pass_state is _Pass.NOT_BEGUN or self._position.is_mid_epoch:
            return self._position.taken_before_pass
        return min(self._pass_began.batch_at(self._counters.step), self._position.passes.count)

    @property
    def open_epochs(self) -> int | None:
        """The total of the loop over epochs that is open."""
        return self._total_epochs if Level.EPOCHS in self._open else None

    @property
    def has_caught_up(self) -> bool:
        """Whether training is where a checkpoint left it, or further."""
        return self._has_broken_again or not self._position.is_mid_epoch

    @property
    def was_stopped_in_mid_epoch(self) -> bool:
        return self._shutdown.has_stopped and self._pass_state is _Pass.PARTIAL

    def steps(self, total: int | None) -> Loop:
        return self._tracked(Level.STEPS, "steps", self._steps(NEVER if total is None else total))

    def epochs(self, total: int) -> Loop:
        return self._tracked(Level.EPOCHS, "epochs", self._epochs(total))

    def batches(self, batching: Batching) -> Loop:
        self._position.expect(batching.loader)
        if Level.EPOCHS in self._open:
            body = self._pass(batching, has_code_below=True)
            return self._tracked(Level.STEPS, "batches", body, batching.steps())
        if self._total_epochs is not None:
            raise RuntimeError(
                "a further pass of run.batches could not be resumed: put it in `for epoch in run.epochs(n)`, "
                "or iterate over a loader that is not for training directly"
            )
        return self._tracked(Level.STEPS, "batches", self._only_pass(batching), batching.steps())

    def begin_own_loop(self, caller: FrameType) -> None:
        """`caller` is about to end the first step, in a loop that is not ours."""
        if self._unlisted and not self._open:
            self._unlisted.begin_own_loop(caller, self._jobs())
            self._counters.alert()

    def begin_step(self) -> None:
        """For a trainer that owns the loop: the next step is timed from now."""
        self._laps.restart()

    def end_step(self) -> None:
        counters = self._counters
        if self._open:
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
                self._close(level)
            if not failed and self._shutdown.raised is None:
                self._wait_out_other_ranks(has_broken=True)
        finally:
            self._joins.close()
        self._settle_cut_short(failed or self._shutdown.errors.is_torn)
        self._laps.close()
        if failed:
            self._deferred = None
        self._raise_deferred()

    def _tracked(self, level: Level, kind: str, body: Steps, length: int | None = None) -> Loop:
        def track() -> Steps:
            self._refuse_other_thread()
            if Level.STEPS in self._open or level in self._open:
                rule = "Only run.steps or run.batches inside run.epochs can nest"
                advice = "iterate over a validation loader directly"
                raise RuntimeError(f"another of this run's loops is still open. {rule}; {advice}")
            # With no checkpoints nothing is saved, whole or not, so the caller need not be read.
            begun_in = stack_of(sys._getframe().f_back) if self._boundary.checkpoint else {}
            loop_exit = LoopExit(self._context, self._shutdown, begun_in)
            if not self._open:
                self._outermost = loop_exit
            self._open[level] = _OpenLoop(reference, loop_exit)
            try:
                self._read_loop(kind, loop_exit is self._outermost, sys._getframe().f_back)
                yield from body
            except GeneratorExit:
                if loop_exit.note_closing(sys._getframe().f_back):
                    self._note_break(level, loop_exit)
                raise
            finally:
                del self._open[level]
                if self._unlisted:
                    self._unlisted.end_loop(is_outermost=loop_exit is self._outermost)

        generator = track()
        reference = weakref.ref(generator)
        return Loop(generator, functools.partial(self._on_leave, level), length)

    def _read_loop(self, kind: str, is_outermost: bool, puller: FrameType | None) -> None:
        if self._unlisted and is_outermost:
            self._unlisted.begin_loop(puller, kind, self._jobs())
        elif self._unlisted:
            self._unlisted.begin_inner_loop(puller, kind)

    def _jobs(self) -> list[Any]:
        return [job.work for job in self._boundary.jobs.users.values()]

    def _refuse_other_thread(self) -> None:
        if not self._context.on_training_thread():
            # That thread may end quietly, and the training thread would take it for the end of the data.
            self._deferred = error = RuntimeError(
                "a loop of this run is pulled by another thread than the one that entered the run, so a "
                "checkpoint could hold half a step. Put a prefetcher inside: run.batches(prefetch(loader))"
            )
            raise error

    def _note_leaving(self, level: Level, leaving: Leaving) -> None:
        is_in_step = Level.STEPS in self._open or self._pass_state is _Pass.NOT_BEGUN
        self._open[level].exit.note_leaving(leaving, is_in_step)
        if self._unlisted:
            self._unlisted.note_leaving()

    def _note_break(self, level: Level, loop_exit: LoopExit) -> None:
        try:
            if level is Level.EPOCHS:
                self._close(Level.STEPS)
            self._settle_cut_short(failed=False)
            if self._joins.current:
                return  # a rank that is out of data has seen no `break`, and cannot come to a meeting yet
            if loop_exit is not self._outermost:
                if loop_exit.can_be_resumed_after(self._outermost):
                    self._go_below_break()
            elif loop_exit.can_be_resumed_after(None):
                self._boundary.note_break(self._outermost_name())
        except BaseException as error:
            self._deferred = error
            self._counters.alert()

    def _go_below_break(self) -> None:
        self._boundary.note_break(OUT_OF_PASS)
        self._go_below_loop()

    def _go_below_loop(self) -> None:
        self._is_below_loop = True
        self._boundary.jobs.epoch_end.__enter__()

    def _raise_deferred(self) -> None:
        error, self._deferred = self._deferred, None
        if error is not None:
            raise error

    def _close(self, level: Level) -> None:
        if (loop := self._open.get(level)) and (generator := loop.generator()):
            generator.close()

    def _is_in_step(self) -> bool:
        loop = self._open.get(Level.STEPS)
        generator: Any = loop and loop.generator()
        return bool(generator) and not generator.gi_running

    def _progress(self) -> Progress:
        """Any thread may ask. The count is read first, so that the sum is never too high."""
        steps, is_in_step = self._counters.step, self._is_in_step() or self._joins.is_about_to_step
        return self._pass_began.progress(steps + is_in_step, is_in_step)

    def _leave_join(self) -> None:
        if self._joins.is_in_shortened_pass:  # `break` has left it, which all ranks must have reached
            self._close(Level.STEPS)
            self._boundary.compare_places("the end of a join()")
        self._wait_out_other_ranks(has_broken=True)

    def _wait_out_other_ranks(self, has_broken: bool) -> bool:
        """This rank has no more steps under a join. Return whether every rank's loop came to its own end."""
        while agreed := self._joins.take_empty_step(has_broken, lambda: self._close(Level.STEPS)):
            if not agreed.goes_on:
                return not agreed.has_broken
            if self._pass_state is _Pass.PARTIAL:
                self._position.end_pass(is_ahead=True)
            self._do_what_is_due(Place.STEP_END, must_meet=bool(agreed.must_meet))
        return True

    def _cross(self, place: Place, run_owed: bool = True) -> bool:
        if self._open:
            self._refuse_other_thread()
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
        self._raise_deferred()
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
        self._cut_short = start, monotonic_ns()
        self._counters.step += 1

    def _steps(self, total: int) -> Steps:
        counters, laps = self._counters, self._laps
        mark, now = laps.marks.append, monotonic_ns
        if nested := Level.EPOCHS in self._open:
            self._begin_pass(Batching(()))
            if self._resumes_below_break():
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
            self._pass_state, self._is_below_loop = _Pass.NOT_BEGUN, False
            if self._unlisted and has_code_above:
                self._unlisted.begin_epoch()
            position.begin_epoch()
            start = monotonic_ns()
            try:
                yield counters.epoch
            except GeneratorExit:
                self._count_whole_epoch_as_step(start)
                has_failed = shutdown.errors.is_torn or shutdown.raised is not None
                if not (has_failed or shutdown.has_stopped or self._pass_state is _Pass.PARTIAL):
                    self._end_epoch()
                raise
            self._count_whole_epoch_as_step(start)
            if Level.EPOCHS in self._open:
                self._close(Level.STEPS)
            self._wait_out_other_ranks(has_broken=True)
            self._boundary.note_going_on()
            if shutdown.has_stopped or (shutdown.finished and self._pass_state is _Pass.PARTIAL):
                break
            self._end_epoch()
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
        return f"{self._outermost.name if self._outermost else ''} to {self._outermost_total}"

    def _count_whole_epoch_as_step(self, start: int) -> None:
        """An epoch with no inner loop of ours. Checkpoints and metrics go by steps, so it has to be one."""
        if self._pass_state is _Pass.NOT_BEGUN:
            with self._resuming():  # which undoes the going back to the epoch's start
                self._cut(start)

    def _end_epoch(self) -> None:
        if self._is_below_loop:
            self._boundary.jobs.epoch_end.__exit__(None, None, None)
        self._counters.epoch += 1
        self._position.end_epoch()
        if self._unlisted:
            self._unlisted.end_epoch()

    def _resuming(self) -> contextlib.AbstractContextManager[None]:
        if self._unlisted and self._position.is_mid_epoch:
            return self._unlisted.resuming_pass()
        return contextlib.nullcontext()

    def _begin_pass(self, batching: Batching) -> Iterator[Any]:
        if self._pass_state is not _Pass.NOT_BEGUN:
            why = "an epoch has one pass of run.batches or run.steps, or it could not be resumed"
            advice = "Chain the training loaders into one, and iterate over a validation loader directly"
            raise RuntimeError(f"{why}. {advice}")
        self._pass_state = _Pass.PARTIAL
        program = self._unlisted.program() if self._unlisted else Program()
        try:
            with self._resuming():
                batches = self._position.begin_pass(batching.loader, self._counters.epoch, program)
        except Exception:
            self._save_after_loader_error()
            raise
        place = self._counters.step, self._position.passes.count, self._counters.epoch
        self._pass_began = PassStart(*place, batching.group or 1, batching.steps() or None)
        return batches

    def _resumes_below_break(self) -> bool:
        """The checkpoint is of the moment when `break` left this pass, so leave it again."""
        if self._position.is_mid_epoch or not self._boundary.resumes_after(OUT_OF_PASS):
            return False
        self._go_below_break()
        return True

    def _save_after_loader_error(self) -> None:
        if self._boundary.checkpoint and self._position.undo_failed_fetch():
            self._boundary.save_before_raising()
        self._shutdown.errors.note_harmless("the loader", sys.exception())

    def _estimate_total(self, batching: Batching) -> None:
        if (per_epoch := batching.steps()) is None or self._joins.current:  # another rank may have more
            return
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
        if whole and not self._shutdown.has_stopped:
            self._pass_state = _Pass.WHOLE
            self._position.end_pass()
        if has_code_below and not self._shutdown.has_stopped:
            self._boundary.end_pass()
            self._go_below_loop()
        return True

    def _only_pass(self, batching: Batching) -> Steps:
        for _ in self._epochs(1, has_code_above=False):
            if not (yield from self._pass(batching, has_code_below=False)):
                break

    def _pass(self, batching: Batching, has_code_below: bool) -> Generator[Any, None, bool]:
        counters, position, now, thread = self._counters, self._position, monotonic_ns, self._laps.thread
        is_replay, asked = position.is_mid_epoch, now()
        batches, group = self._begin_pass(batching), batching.group
        self._estimate_total(batching)
        opening = 0 if is_replay else now() - asked  # starting the workers is a wait for data too
        if self._resumes_below_break():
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
                self._save_after_loader_error()
                raise
            ending = self._cross(Place.STEP_END)
        has_ended = self._end_pass(whole=not ending, has_code_below=has_code_below)
        if self._joins.was_cut_short:
            raise RuntimeError("a rank has exhausted its inputs, and throw_on_early_termination is set")
        return has_ended
