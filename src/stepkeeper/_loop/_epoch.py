"""The epoch under way: its one pass over the data, and the code below that pass."""

import contextlib
import sys
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from stepkeeper._data import DataPosition, Program

from ._batching import Batching, PassStart
from ._boundary import Boundary
from ._context import StepCounters
from ._exact import Unlisted
from ._exits import OUT_OF_PASS


class PassState(Enum):
    """How far this epoch's one pass over the data has got."""

    NOT_BEGUN = auto()
    PARTIAL = auto()
    WHOLE = auto()


class CurrentEpoch:
    """Keeps the counters, the place in the data and the loop's variables in step as epochs go by."""

    def __init__(
        self, counters: StepCounters, boundary: Boundary, position: DataPosition, unlisted: Unlisted | None
    ) -> None:
        self._counters, self._position, self._unlisted = counters, position, unlisted
        self._boundary, self._shutdown = boundary, boundary.shutdown
        self.pass_state = PassState.NOT_BEGUN
        self.pass_start = PassStart()
        self._is_below_loop = False

    @property
    def batch(self) -> int:
        """How many batches of this epoch are finished."""
        if self.pass_state is PassState.NOT_BEGUN or self._position.is_mid_epoch:
            return self._position.taken_before_pass
        return min(self.pass_start.batch_at(self._counters.step), self._position.passes.count)

    def begin(self, has_code_above: bool) -> None:
        self.pass_state, self._is_below_loop = PassState.NOT_BEGUN, False
        if self._unlisted and has_code_above:
            self._unlisted.begin_epoch()
        self._position.begin_epoch()

    def end(self) -> None:
        if self._is_below_loop:
            self._boundary.jobs.epoch_end.__exit__(None, None, None)
        self._counters.epoch += 1
        self._position.end_epoch()
        if self._unlisted:
            self._unlisted.end_epoch()

    def begin_pass(self, batching: Batching) -> Iterator[Any]:
        """Open the loader, and return the batches that are still to come."""
        if self.pass_state is not PassState.NOT_BEGUN:
            why = "an epoch has one pass of run.batches or run.steps, or it could not be resumed"
            advice = "Chain the training loaders into one, and iterate over a validation loader directly"
            raise RuntimeError(f"{why}. {advice}")
        self.pass_state = PassState.PARTIAL
        program = self._unlisted.program() if self._unlisted else Program()
        try:
            with self.resuming():
                batches = self._position.begin_pass(batching.loader, self._counters.epoch, program)
        except Exception:
            self.save_after_loader_error()
            raise
        place = self._counters.step, self._position.passes.count, self._counters.epoch
        self.pass_start = PassStart(*place, batching.group or 1, batching.steps() or None)
        return batches

    def end_pass(self, is_whole: bool, has_code_below: bool) -> None:
        if self._shutdown.has_stopped:
            return
        if is_whole:
            self.pass_state = PassState.WHOLE
            self._position.end_pass()
        if has_code_below:
            self._boundary.end_pass()
            self._go_below_loop()

    def resuming(self) -> contextlib.AbstractContextManager[None]:
        """In an epoch that is resumed, this block takes the state from the epoch's start to the save."""
        if self._unlisted and self._position.is_mid_epoch:
            return self._unlisted.resuming_pass()
        return contextlib.nullcontext()

    def resumes_below_break(self) -> bool:
        """If the checkpoint is of the moment when `break` left this pass, leave it again and return True."""
        if self._position.is_mid_epoch or not self._boundary.resumes_after(OUT_OF_PASS):
            return False
        self.go_below_break()
        return True

    def go_below_break(self) -> None:
        self._boundary.note_break(OUT_OF_PASS)
        self._go_below_loop()

    def save_after_loader_error(self) -> None:
        """Call it while that error is being handled."""
        if self._boundary.checkpoint and self._position.undo_failed_fetch():
            self._boundary.save_before_raising()
        self._shutdown.errors.note_harmless("the loader", sys.exception())

    def _go_below_loop(self) -> None:
        self._is_below_loop = True
        self._boundary.jobs.epoch_end.__enter__()
