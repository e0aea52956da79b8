"""Counting Ctrl-Cs. The first stops in good order, and a second waits for nothing."""

import signal

_SECOND = "_stepkeeper_second_interrupt"


def second_interrupt() -> KeyboardInterrupt:
    """One that every coordinator knows for a second, also those that did not see the first."""
    interrupt = KeyboardInterrupt()
    vars(interrupt)[_SECOND] = True
    return interrupt


class Interrupts:
    """The Ctrl-Cs of one stop. Each reaches our handler, or is raised, or cancels asyncio's main task."""

    def __init__(self) -> None:
        self.handled = 0
        self.first_raised: KeyboardInterrupt | None = None
        self.deferred: KeyboardInterrupt | None = None  # until `join` has waited
        self._raised_twice = False
        self._runner: object = None

    @property
    def twice(self) -> bool:
        return self._raised_twice or self.handled > 1 or self.seen_by_asyncio > 1

    @property
    def seen_by_asyncio(self) -> int:
        return getattr(self._runner, "_interrupt_count", 0)

    def watch_asyncio(self) -> None:
        """Find `asyncio.run` by its handler, which it takes down before a second Ctrl-C reaches a task."""
        handler = getattr(signal.getsignal(signal.SIGINT), "func", None)
        self._runner = getattr(handler, "__self__", self._runner)

    def note_raised(self, interrupt: KeyboardInterrupt) -> bool:
        """Return whether it is a second one."""
        self.first_raised = self.first_raised or interrupt
        if interrupt is not self.first_raised or self.twice:
            vars(interrupt)[_SECOND] = True  # for the coordinators further out
        self._raised_twice = _SECOND in vars(interrupt)
        return self._raised_twice
