"""How far training is, and when it must next look up."""

import contextlib
from collections.abc import Iterator
from time import monotonic_ns

NEVER = 2**62


class StepCounters:
    """Between two steps the driver compares two numbers, and does nothing more unless one is reached."""

    __slots__ = ("alarm_ns", "due_step", "epoch", "has_looped", "step", "waited_until_ns")

    def __init__(self) -> None:
        self.step = 0
        self.epoch = 0
        self.has_looped = False  # in a loop of ours, as opposed to calling `end_step`
        self.due_step = 0
        self.alarm_ns = 0
        self.waited_until_ns = 0

    @property
    def boundaries(self) -> int:
        return self.step + self.epoch

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for our own write or for other ranks, which the watchdog must not take for a stall."""
        self.waited_until_ns = NEVER
        try:
            yield
        finally:
            self.waited_until_ns = monotonic_ns()

    def alert(self) -> None:
        """Make the driver look up at the next boundary. Safe from any thread and in a signal handler."""
        self.alarm_ns = 0
