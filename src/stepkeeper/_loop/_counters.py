"""How far training is, and when it must next stop at a boundary."""

import contextlib
from collections.abc import Iterator
from time import monotonic_ns

NEVER = 2**62


class StepCounters:
    """Between two steps the driver compares two numbers, and does nothing more unless one is reached."""

    __slots__ = ("due_step", "epoch", "step", "total_steps", "waited_until_ns", "wake_ns")

    def __init__(self) -> None:
        self.step = 0
        self.epoch = 0
        self.total_steps: int | None = None  # as far as it can be known
        self.due_step = 0  # the driver crosses a boundary at this step,
        self.wake_ns = 0  # or at the first one after this time
        self.waited_until_ns = 0

    @property
    def boundaries(self) -> int:
        """How many steps and epochs have ended. The ranks name a boundary by this number."""
        return self.step + self.epoch

    def resume(self, step: int, epoch: int) -> None:
        self.step, self.epoch = step, epoch

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for our own write or for other ranks, which the watchdog must not take for a stall."""
        self.waited_until_ns = NEVER
        try:
            yield
        finally:
            self.waited_until_ns = monotonic_ns()

    def alert(self) -> None:
        """Make the driver cross the next boundary. Safe from any thread and in a signal handler."""
        self.wake_ns = 0
