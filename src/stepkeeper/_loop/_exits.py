"""How each of a run's loops was left early, and what that says of the state."""

import logging
import threading
from types import FrameType

from stepkeeper._base import log
from stepkeeper._loop._caller import (
    Leaving,
    Stack,
    break_tells_of_itself,
    catcher_between,
    name_of_loop,
    place_of,
    stack_of,
)
from stepkeeper._loop._counters import StepCounters
from stepkeeper._loop._shutdown import Shutdown


class LoopExit:
    """Of one loop. Its `for` statement tells of `break` or an error at once; it may be closed much later."""

    def __init__(self, counters: StepCounters, shutdown: Shutdown) -> None:
        self._counters, self._shutdown = counters, shutdown
        self._thread = threading.current_thread()
        self.begun_in: Stack = {}
        self._leaving: Leaving | None = None
        self._left_at_step = 0

    @property
    def name(self) -> str:
        return name_of_loop(self.begun_in) if self.begun_in else ""

    def can_be_resumed_after(self, epochs: "LoopExit | None") -> bool:
        """Whether a resume that left this loop at once would go on as the program does after its `break`."""
        if not self.begun_in or (epochs and not epochs.begun_in):
            return False
        return not break_tells_of_itself(self.begun_in, epochs.begun_in if epochs else None)

    def note_beginning(self, puller: FrameType | None) -> None:
        self.begun_in = stack_of(puller)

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
            log(
                logging.WARNING,
                f"the loop at {place} was left early inside a `try`, which is taken for an error. If it was "
                "a `break`, put enumerate, zip or the like in the `for` statement itself, not in a variable",
            )
        return False
