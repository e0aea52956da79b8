"""Which of a run's loops are open, and hearing how each of them is left."""

import functools
import sys
import weakref
from collections.abc import Generator
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple

from stepkeeper._base import Hook

from ._boundary import Boundary
from ._caller import Leaving, Loop, stack_of
from ._context import RunContext
from ._epoch import CurrentEpoch, PassState
from ._exact import Unlisted
from ._exits import LoopExit

Steps = Generator[Any, None, Any]


class Level(Enum):
    """At most one loop of each level is open."""

    STEPS = auto()  # `run.steps` or `run.batches`
    EPOCHS = auto()


class _OpenLoop(NamedTuple):
    generator: weakref.ref[Steps]  # weak, or `break` would not close it
    exit: LoopExit


class OpenLoops:
    def __init__(
        self, context: RunContext, boundary: Boundary, epoch: CurrentEpoch, unlisted: Unlisted | None
    ) -> None:
        self._context, self._boundary, self._epoch, self._unlisted = context, boundary, epoch, unlisted
        self.open: dict[Level, _OpenLoop] = {}
        self.outermost: LoopExit | None = None  # of the loop that is open, or was last
        self.on_break: Hook[[LoopExit]] = Hook()  # `break` has left that loop at this very instant
        # A hook, since the program may keep a loop in a variable long after the run.
        self._on_leave: Hook[[Level, Leaving]] = Hook()
        self._on_leave.subscribe(self._note_leaving)
        self._deferred: BaseException | None = None  # raised where it could not reach the program

    def track(self, level: Level, kind: str, body: Steps, length: int | None = None) -> Loop:
        """What the user's `for` runs over. `kind` is the name of the method of `Run` that was called."""

        def track() -> Steps:
            self.refuse_other_thread()
            if Level.STEPS in self.open or level in self.open:
                rule = "Only run.steps or run.batches inside run.epochs can nest"
                advice = "iterate over a validation loader directly"
                raise RuntimeError(f"another of this run's loops is still open. {rule}; {advice}")
            # With no checkpoints nothing is saved, whole or not, so the caller need not be read.
            begun_in = stack_of(sys._getframe().f_back) if self._boundary.checkpoint else {}
            loop_exit = LoopExit(self._context, self._boundary.shutdown, begun_in)
            if not self.open:
                self.outermost = loop_exit
            self.open[level] = _OpenLoop(reference, loop_exit)
            try:
                self._read_loop(kind, loop_exit is self.outermost, sys._getframe().f_back)
                yield from body
            except GeneratorExit:
                if loop_exit.note_closing(sys._getframe().f_back):
                    self._note_break(level, loop_exit)
                raise
            finally:
                del self.open[level]
                if self._unlisted:
                    self._unlisted.end_loop(is_outermost=loop_exit is self.outermost)

        generator = track()
        reference = weakref.ref(generator)
        return Loop(generator, functools.partial(self._on_leave, level), length)

    def close(self, level: Level) -> None:
        if (loop := self.open.get(level)) and (generator := loop.generator()):
            generator.close()

    def is_in_step(self) -> bool:
        """Whether a loop over steps has yielded, and the user's code is running. Any thread may ask."""
        loop = self.open.get(Level.STEPS)
        generator: Any = loop and loop.generator()
        return bool(generator) and not generator.gi_running

    def refuse_other_thread(self) -> None:
        if not self._context.on_training_thread():
            # That thread may end quietly, and the training thread would take it for the end of the data.
            self._deferred = error = RuntimeError(
                "a loop of this run is pulled by another thread than the one that entered the run, so a "
                "checkpoint could hold half a step. Put a prefetcher inside: run.batches(prefetch(loader))"
            )
            raise error

    def raise_deferred(self) -> None:
        error, self._deferred = self._deferred, None
        if error is not None:
            raise error

    def drop_deferred(self) -> None:
        self._deferred = None

    def _read_loop(self, kind: str, is_outermost: bool, puller: FrameType | None) -> None:
        if self._unlisted and is_outermost:
            self._unlisted.begin_loop(puller, kind, self._boundary.jobs.functions())
        elif self._unlisted:
            self._unlisted.begin_inner_loop(puller, kind)

    def _note_leaving(self, level: Level, leaving: Leaving) -> None:
        is_in_step = Level.STEPS in self.open or self._epoch.pass_state is PassState.NOT_BEGUN
        self.open[level].exit.note_leaving(leaving, is_in_step)
        if self._unlisted:
            self._unlisted.note_leaving()

    def _note_break(self, level: Level, loop_exit: LoopExit) -> None:
        try:
            if level is Level.EPOCHS:
                self.close(Level.STEPS)
            self.on_break(loop_exit)
        except BaseException as error:  # Python ignores what a generator raises while it is being freed
            self._deferred = error
            self._context.counters.alert()
