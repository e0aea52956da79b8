"""A thread for upkeep, which no stop request ends: it has to see a run through its last checkpoint."""

from collections.abc import Callable
from time import monotonic_ns

from stepkeeper._base import Latch, Thread

from ._schedule import Schedule


class Ticker:
    def __init__(self, name: str) -> None:
        self._name = name
        self._woken, self._over = Latch(), Latch()
        self._thread: Thread | None = None

    def start(self, schedule: Schedule, tick: Callable[[], None]) -> None:
        self._thread = Thread(lambda: self._run(schedule, tick), name=self._name)
        self._thread.start()

    def wake(self) -> None:
        """Tick now, out of turn."""
        self._woken.set()

    def cancel(self) -> None:
        """Tick no more. Safe in a finalizer."""
        self._over.set()

    def stop(self) -> None:
        """`cancel`, and wait for the tick under way."""
        self.cancel()
        if self._thread and self._thread.is_alive():
            self._thread.join()

    def _run(self, schedule: Schedule, tick: Callable[[], None]) -> None:
        while True:
            if self._woken.wait((schedule.due - monotonic_ns()) / 1e9, self._over):
                self._woken = Latch()
            if self._over.is_set:
                return
            tick()
            schedule.advance(monotonic_ns())
