"""Whether a program that has ended is started again."""

import signal
from pathlib import Path

from stepkeeper._run import Hello, Welcome
from stepkeeper._starter import FORWARDED_SIGNALS
from stepkeeper.coordinator import EXIT_STATUS

from ._program import Program

# Someone wanted the program to end.
_STOP_STATUSES = {
    *(-signum for signum in (*FORWARDED_SIGNALS, signal.SIGPIPE)),
    *(128 + signum for signum in FORWARDED_SIGNALS),
    EXIT_STATUS["time_limit"],
}
_STOP_ENDINGS = ("signal", "time_limit", "command")
_CRASH_ENDINGS = (None, "error", "exit")


class Restarts:
    def __init__(self, most: int) -> None:
        self.most, self.count = most, 0
        self._furthest: dict[Path | None, int] = {}  # by run, the most steps that any attempt has finished
        self._deadlines: dict[Path | None, float | None] = {}  # of the runs that have crashed

    def welcome(self, hello: Hello) -> Welcome:
        return Welcome(hello.folder in self._deadlines, self._deadlines.get(hello.folder))

    def has_crashed(self, program: Program) -> bool:
        """Take note of how far it got. One that fails before any run was entered would only fail again."""
        holders = [each for each in program.holders if each.entered]
        for holder in holders:
            folder = holder.hello.folder
            if holder.step > self._furthest.get(folder, 0):
                self.count = 0
            self._furthest[folder] = max(holder.step, self._furthest.get(folder, 0))
            if holder.ending in _CRASH_ENDINGS:
                self._deadlines.setdefault(folder, holder.hello.deadline)
            else:
                self._deadlines.pop(folder, None)
        if program.status == 0 or program.status in _STOP_STATUSES:
            return False
        # When one rank fails, a launcher inside the program signals the others.
        endings = [each.ending for each in holders]
        if any(each in _STOP_ENDINGS for each in endings) and not any(
            each in (None, "error") for each in endings
        ):
            return False
        return program.status < 0 or bool(self._furthest)

    def take_one(self) -> bool:
        """Return False if none is left."""
        self.count += 1
        return self.count <= self.most
