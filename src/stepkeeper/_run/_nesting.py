"""A run that is opened inside a step of another, as a probe or one trial of a search is.

The outer run can save only once its step has ended, so what is meant for both must not end that step.
"""

import threading
import time

from stepkeeper._loop import CheckpointJob, Request, RunContext

# An outer run saves after a step in which an inner one took this long, so the next can stop at once.
LONG_SECS = 10.0


_open: dict[Nesting, threading.Thread] = {}


class Nesting:
    """The place of one run among those that are open on its thread."""

    def __init__(self, context: RunContext) -> None:
        thread = threading.current_thread()
        self.outer = [each for each, owner in _open.copy().items() if owner is thread]
        self.context, self._began = context, time.monotonic()
        self._checkpoint: CheckpointJob | None = None
        _open[self] = thread

    def note_training(self, checkpoint: CheckpointJob | None) -> None:
        self._checkpoint = checkpoint

    def must_run_on(self) -> bool:
        """Whether ending early would cost an outer run steps. Safe in a signal handler."""
        return any(each.has_unsaved_steps() for each in self.outer)

    def outer_ctrl_c_count(self) -> int:
        return max((each.context.stop.interrupts.handled for each in self.outer), default=0)

    def has_unsaved_steps(self) -> bool:
        checkpoint = self._checkpoint
        if not checkpoint or checkpoint.held.is_open or self.context.stop.interrupts.handled > 1:
            return False
        return self.context.counters.step > checkpoint.saver.written_step

    def save_after_step(self) -> None:
        if self._checkpoint and not self._checkpoint.held.is_open:
            self.context.request(Request.SAVE)

    def close(self) -> None:
        _open.pop(self, None)
        if time.monotonic() - self._began >= LONG_SECS:
            for each in self.outer:
                each.save_after_step()
