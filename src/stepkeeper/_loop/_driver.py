"""The step driver: the loops that users write their `for` over."""

import sys
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from itertools import chain, islice
from time import monotonic_ns
from typing import Any, Protocol

from stepkeeper._loop._boundary import EPOCH_BOUNDARY, STEP_END, Boundary
from stepkeeper._loop._breaks import OUT_OF_PASS
from stepkeeper._loop._caller._leaving import Leaving, Loop
from stepkeeper._loop._counters import NEVER, StepCounters
from stepkeeper._loop._exits import Exit
from stepkeeper.coordinator import Coordinator
from stepkeeper.stats._series import BACKLOG, Laps
from stepkeeper.stats.gpu._memory import GpuMemory

Steps = Generator[Any, None, None]


class Position(Protocol):
    """The place in the data and in the random streams, which a checkpoint must bring back."""

    taken: int

    @property
    def is_mid_epoch(self) -> bool:
        """Whether a resume has yet to find its way back into an epoch."""

    def begin_loop(self, again: bool) -> None: ...

    def skip_loop(self) -> None: ...

    def begin_epoch(self) -> None: ...

    def end_epoch(self) -> None: ...

    def begin_pass(
        self, loader: Iterable[Any], epoch: int, interrupted: Callable[[], bool]
    ) -> Iterator[Any]: ...

    def end_pass(self) -> None: ...

    def undoable(self, batches: Iterator[Any]) -> Iterator[Any]: ...

    def undo_failed_fetch(self) -> bool: ...


class StepDriver:
    """Counts and records steps and epochs, and stops at the boundary whenever the counters says so.

    A step that `break` cuts short is done, and a snapshot is held from there. One that an error cuts short
    counts as done only if the program trains on, and nothing is saved until it has ended another.
    """

    def __init__(
        self, counters: StepCounters, boundary: Boundary, position: Position, coord: Coordinator
    ) -> None:
        self._counters, self._boundary, self._position, self._coord = counters, boundary, position, coord
        self._step_series, self._data_series = coord.stats.series("step"), coord.stats.series("data")
        self._laps = Laps(self._step_series)
        self._laps.restart()
        self.gpu_memory = GpuMemory(self._step_series)
        self._open: dict[str, weakref.ref[Steps]] = {}  # weak, or `break` would not close them
        self._cut_short: tuple[int, int] | None = None
        self._deferred: BaseException | None = None  # raised where a loop was closed, and so could not pass
        self._has_broken_again = False
        self._outermost: Exit | None = None  # of the loop that is open, or was last
        self._outermost_total = 0
        self._passes = 0  # in this epoch
        self._pass_is_whole = True
        self._below_loop = False
        self._total_epochs: int | None = None
        self.total_steps: int | None = None  # as far as it can be known

    @property
    def has_begun(self) -> bool:
        """Whether training is where a checkpoint left it, or further."""
        return self._has_broken_again or not self._position.is_mid_epoch

    @property
    def was_stopped_in_mid_epoch(self) -> bool:
        return self._boundary.stopped_at is not None and not self._pass_is_whole

    def steps(self, total: int | None) -> Loop:
        return self._tracked("steps", self._steps(NEVER if total is None else total))

    def epochs(self, total: int) -> Loop:
        return self._tracked("epochs", self._epochs(total))

    def batches(self, loader: Iterable[Any], group: int | None) -> Loop:
        if "epochs" in self._open:
            return self._tracked("steps", self._pass(loader, group, hold=True))
        if self._total_epochs is not None:
            raise RuntimeError(
                "a further pass of run.batches could not be resumed: put it in `for epoch in run.epochs(n)`, "
                "or iterate over a loader that is not for training directly"
            )
        return self._tracked("steps", self._only_pass(loader, group))

    def end_step(self) -> None:
        counters = self._counters
        if self._open:
            raise RuntimeError(
                "run.steps and run.batches end their steps themselves, and in run.epochs only they can be "
                "resumed: call end_step only in a loop that uses none of the three"
            )
        counters.step += 1
        self._laps.marks.append(now := monotonic_ns())
        if now >= counters.alarm_ns or counters.step >= counters.due_step:
            self._cross(STEP_END)
            self._laps.restart()

    def catch_up(self) -> None:
        """Run what a checkpoint still owed, for a trainer that has no loop of ours to start."""
        self._cross("a resume")
        self._laps.restart()

    def close(self, failed: bool) -> None:
        """Close any loop that the user's code still refers to."""
        for kind in ("steps", "epochs"):
            self._close(kind)
        self._settle_cut_short(failed or self._boundary.errors.is_torn)
        self._laps.close()
        if not failed:
            self._raise_deferred()

    def _tracked(self, kind: str, body: Steps) -> Loop:
        def track() -> Steps:
            if "steps" in self._open or kind in self._open:
                raise RuntimeError(
                    "another of this run's loops is still open. Only run.steps or run.batches inside "
                    "run.epochs can nest; iterate over a validation loader directly"
                )
            if not self._open:
                self._outermost = early_exit
            self._open[kind] = reference
            self._counters.has_looped = True
            early_exit.note_beginning(sys._getframe().f_back)
            try:
                yield from body
            except GeneratorExit:
                if early_exit.note_closing(sys._getframe().f_back):
                    self._hold_after_break(kind, early_exit)
                raise
            finally:
                del self._open[kind]

        def note_leaving(leaving: Leaving) -> None:
            early_exit.note_leaving(leaving, is_in_step="steps" in self._open or not self._passes)

        loop, early_exit = track(), Exit(self._counters, self._boundary)
        reference = weakref.ref(loop)
        return Loop(loop, note_leaving)

    def _hold_after_break(self, kind: str, early_exit: Exit) -> None:
        try:
            if kind == "epochs":
                self._close("steps")
            self._settle_cut_short(failed=False)
            if early_exit is not self._outermost:
                if early_exit.can_be_resumed_after(self._outermost):
                    self._go_below_break()
            elif early_exit.can_be_resumed_after(None):
                self._boundary.hold_after_break(self._outermost_name())
        except BaseException as error:
            self._deferred = error
            self._counters.alert()

    def _go_below_break(self) -> None:
        self._boundary.hold_after_break(OUT_OF_PASS)
        self._go_below_loop()

    def _go_below_loop(self) -> None:
        self._below_loop = True
        self._boundary.epoch_end.__enter__()

    def _raise_deferred(self) -> None:
        error, self._deferred = self._deferred, None
        if error is not None:
            raise error

    def _close(self, kind: str) -> None:
        if (reference := self._open.get(kind)) and (loop := reference()):
            loop.close()

    def _cross(self, place: str, **options: bool) -> bool:
        self._raise_deferred()
        self._settle_cut_short(failed=options.get("final", False) and self._boundary.errors.is_torn)
        if len(self._data_series.spans) > BACKLOG:
            self._data_series.fold()
            self._step_series.fold()
        counters = self._counters
        stride = self.gpu_memory.read(counters.step)
        ending = self._boundary.cross(place, **options)
        if stride:
            counters.due_step = min(counters.due_step, counters.step + stride)
        return ending

    def _settle_cut_short(self, failed: bool) -> None:
        if self._cut_short:
            self._step_series.record(*self._cut_short, failed=failed)
            self._counters.step -= failed
            self._cut_short = None

    def _cut(self, start: int) -> None:
        self._cut_short = start, monotonic_ns()
        self._counters.step += 1

    def _steps(self, total: int) -> Steps:
        counters, laps = self._counters, self._laps
        mark, now = laps.marks.append, monotonic_ns
        if nested := "epochs" in self._open:
            self._begin_pass((), None)
            if self._resumes_below_break():
                return
        else:
            self.total_steps = None if total == NEVER else total
            if not self._begin_outermost(total, again=total < counters.step):
                return
        ending = self._cross("the start of the steps", meet=True, run_owed=total >= counters.step)
        while not ending and counters.step < total:
            laps.restart()
            start = now()
            try:
                for step in range(counters.step, max(min(total, counters.due_step), counters.step + 1)):
                    yield step
                    counters.step = step + 1
                    mark(start := now())
                    if start >= counters.alarm_ns:
                        break
            except GeneratorExit:
                self._cut(start)
                raise
            ending = self._cross(STEP_END)
        if nested:
            self._end_pass(whole=counters.step >= total, hold=True)
        else:
            self._cross("the end of the steps", final=True, run_owed=total >= counters.step)

    def _epochs(self, total: int) -> Steps:
        counters, position = self._counters, self._position
        self._total_epochs = total
        if not self._begin_outermost(total, again=total < counters.epoch + position.is_mid_epoch):
            return
        ending = self._cross("the start of the epochs", meet=True, run_owed=not position.is_mid_epoch)
        while not ending and counters.epoch < total:
            self._passes, self._pass_is_whole, self._below_loop = 0, True, False
            position.begin_epoch()
            start = monotonic_ns()
            try:
                yield counters.epoch
            except GeneratorExit:
                self._count_whole_epoch_as_step(start)
                has_failed = self._boundary.errors.is_torn or self._boundary.raised is not None
                if self._pass_is_whole and self._boundary.stopped_at is None and not has_failed:
                    self._end_epoch()
                raise
            self._count_whole_epoch_as_step(start)
            if "epochs" in self._open:
                self._close("steps")
            self._boundary.note_going_on()
            if self._boundary.stopped_at is not None or (self._boundary.finished and not self._pass_is_whole):
                break
            self._end_epoch()
            ending = self._cross(EPOCH_BOUNDARY)
        self._cross("the end of the epochs", final=True, run_owed=not position.is_mid_epoch)

    def _begin_outermost(self, total: int, again: bool) -> bool:
        """Return False if the checkpoint is of the moment when `break` left this loop, so it is over."""
        self._outermost_total = total
        self._position.begin_loop(again)
        if again or not self._boundary.resumes_after(self._outermost_name()):
            return True
        self._has_broken_again = True
        self._position.skip_loop()
        self._boundary.hold_after_break(self._outermost_name())
        return False

    def _outermost_name(self) -> str:
        return f"{self._outermost.name if self._outermost else ''} to {self._outermost_total}"

    def _count_whole_epoch_as_step(self, start: int) -> None:
        """An epoch with no inner loop of ours. Checkpoints and metrics go by steps, so it has to be one."""
        if not self._passes:
            self._cut(start)

    def _end_epoch(self) -> None:
        if self._below_loop:
            self._boundary.epoch_end.__exit__(None, None, None)
        self._counters.epoch += 1
        self._position.end_epoch()

    def _begin_pass(self, loader: Iterable[Any], group: int | None) -> Iterator[Any]:
        if self._passes:
            raise RuntimeError(
                "an epoch has one pass of run.batches or run.steps, or it could not be resumed. "
                "Chain the training loaders into one, and iterate over a validation loader directly"
            )
        self._passes, self._pass_is_whole = 1, False
        try:
            batches = self._position.begin_pass(loader, self._counters.epoch, self._is_interrupted)
        except Exception:
            self._save_after_loader_error()
            raise
        if isinstance(loader, Sized) and group is not None:
            self._estimate_total(loader, group)
        return batches

    def _resumes_below_break(self) -> bool:
        """The checkpoint is of the moment when `break` left this pass, so leave it again."""
        if self._position.is_mid_epoch or not self._boundary.resumes_after(OUT_OF_PASS):
            return False
        self._go_below_break()
        return True

    def _save_after_loader_error(self) -> None:
        if self._boundary.hold and self._position.undo_failed_fetch():
            self._boundary.save_before_raising()
        self._boundary.errors.note_harmless("the loader", sys.exception())

    def _is_interrupted(self) -> bool:
        # With other ranks the stop has to be agreed first, at the boundary that follows the replay.
        return self._boundary.is_alone and self._coord.should_stop()

    def _estimate_total(self, loader: Sized, group: int) -> None:
        try:
            per_epoch = -(-len(loader) // group)
        except TypeError:  # a DataLoader over a dataset that has no length
            return
        epoch_start = self._counters.step - -(-self._position.taken // group)
        self.total_steps = epoch_start + per_epoch * ((self._total_epochs or 1) - self._counters.epoch)

    def _end_pass(self, whole: bool, hold: bool) -> None:
        if whole and self._boundary.stopped_at is None:
            self._pass_is_whole = True
            self._position.end_pass()
        if hold and self._boundary.stopped_at is None:
            self._boundary.hold_through_epoch_end()
            self._go_below_loop()

    def _only_pass(self, loader: Iterable[Any], group: int | None) -> Steps:
        for _ in self._epochs(1):
            yield from self._pass(loader, group, hold=False)

    def _pass(self, loader: Iterable[Any], group: int | None, hold: bool) -> Steps:
        counters, position, now, thread = self._counters, self._position, monotonic_ns, self._laps.thread
        is_replay, asked = position.is_mid_epoch, now()
        batches = self._begin_pass(loader, group or 1)
        opening = 0 if is_replay else now() - asked  # starting the workers is a wait for data too
        if self._resumes_below_break():
            return
        if group:
            batches = iter(lambda source=batches: list(islice(source, group)), [])  # type: ignore[misc]
        batches = position.undoable(batches) if self._boundary.hold else chain(batches)
        waits, steps = self._data_series.spans, self._step_series.spans
        ending = self._cross("the start of the batches", meet=True, run_owed=not position.is_mid_epoch)
        while not ending:
            asked, opening = now() - opening, 0
            try:
                for batch in batches:
                    start = now()
                    waits += (asked, start, thread)
                    position.taken += len(batch) if group else 1
                    yield batch
                    counters.step += 1
                    asked = now()
                    steps += (start, asked, thread)
                    if asked >= counters.alarm_ns or counters.step >= counters.due_step:
                        break
                else:
                    break
            except GeneratorExit:
                self._cut(start)
                raise
            except Exception:
                self._save_after_loader_error()
                raise
            ending = self._cross(STEP_END)
        self._end_pass(whole=not ending, hold=hold)
