"""Loops that are left early: what that says of the state, and what a run remembers of a `break`."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from time import monotonic_ns
from types import FrameType

from stepkeeper._base import log

from ._caller import Leaving, Stack, break_tells_of_itself, catcher_between, name_of_loop, place_of, stack_of
from ._context import RunContext
from ._shutdown import Shutdown

# A snapshot names the loop that was left: this one, or an outermost one.
OUT_OF_PASS = "the pass"

# Ranks stop waiting for one another at a `break` once this many in a row were not seen by all.
_MOST_UNSEEN = 3


class Breaks:
    def __init__(self, left_loop: str | None, speaks: bool) -> None:
        self._speaks = speaks  # of several ranks, only one does
        self.left_loop = left_loop  # for the snapshot being taken, or from a checkpoint until obeyed
        self.after_loop_ns: int | None = None  # how long the code after the outermost loop took last time
        self._left_at: int | None = None
        self._unseen = 0

    @property
    def is_after_last_loop(self) -> bool:
        """Whether a `break` has left the outermost loop, and none has begun since."""
        return self._left_at is not None

    def is_seen_by_all(self, ask_ranks: Callable[[], bool]) -> bool:
        """A rank that keeps its loop in a variable, for a progress bar say, never sees a `break`."""
        is_seen = self._unseen < _MOST_UNSEEN and ask_ranks()
        self._unseen = 0 if is_seen else self._unseen + 1
        return is_seen

    @contextlib.contextmanager
    def having_left(self, loop: str | None) -> Iterator[None]:
        """A snapshot that is taken in this block says that a `break` has left `loop`."""
        self.left_loop = loop
        try:
            yield
        finally:
            self.left_loop = None

    def note_last_loop_left(self) -> None:
        self._left_at = monotonic_ns()

    def note_loop_running(self) -> None:
        if self._left_at is not None:
            self.after_loop_ns, self._left_at = monotonic_ns() - self._left_at, None

    def take(self, loop: str) -> bool:
        """Whether the checkpoint is of a `break` out of `loop`. Another outermost loop makes that void."""
        if self.left_loop is None or (self.left_loop == OUT_OF_PASS and loop != OUT_OF_PASS):
            return False
        left, self.left_loop = self.left_loop, None
        if loop != OUT_OF_PASS and self._speaks:
            goes_on = "with the code after it" if left == loop else "in another loop, which trains on"
            log.warning(f"the checkpoint was saved just after a `break`; the run goes on {goes_on}")
        return left == loop


class LoopExit:
    """Of one loop. Its `for` statement tells of `break` or an error at once; it may be closed much later."""

    def __init__(self, context: RunContext, shutdown: Shutdown, begun_in: Stack) -> None:
        self._counters, self._shutdown, self.begun_in = context.counters, shutdown, begun_in
        self._thread = threading.current_thread()
        self._leaving: Leaving | None = None
        self._left_at_step = 0

    @property
    def name(self) -> str:
        return name_of_loop(self.begun_in) if self.begun_in else ""

    def can_be_resumed_after(self, epochs: LoopExit | None) -> bool:
        """Whether a resume that left this loop at once would go on as the program does after its `break`."""
        if not self.begun_in or (epochs and not epochs.begun_in):
            return False
        return not break_tells_of_itself(self.begun_in, epochs.begun_in if epochs else None)

    def note_leaving(self, leaving: Leaving, is_in_step: bool) -> None:
        self._leaving, self._left_at_step = leaving, self._counters.step
        # What a boundary raises passes through the outer loop too, and finds the state whole.
        if leaving.by_error and self._shutdown.raised is None:
            where = f"step {self._counters.step:,}" if is_in_step else f"epoch {self._counters.epoch:,}"
            self._shutdown.errors.note_failure(where, is_step=is_in_step)
            self._counters.alert()

    def note_closing(self, closer: FrameType | None) -> bool:
        """Return whether `break` has left the loop at this very instant, so that the state has not moved on.

        A step that the closing cut short has been counted already.
        """
        leaving = self._leaving if self._counters.step - self._left_at_step <= 1 else None
        if leaving and leaving.by_break:
            return leaving.place == place_of(closer) and threading.current_thread() is self._thread
        is_unexplained = not self._shutdown.errors.is_torn and self._shutdown.raised is None
        if is_unexplained and (place := catcher_between(self.begun_in, stack_of(closer))):
            self._shutdown.errors.note_failure(f"the loop at {place}")
            log.warning(
                f"the loop at {place} was left early inside a `try`, which is taken for an error. If it was "
                "a `break`, put enumerate, zip or the like in the `for` statement itself, not in a variable",
            )
        return False
