"""Why a coordinator stopped, and what that calls for."""

import signal
from dataclasses import dataclass
from typing import Literal

Kind = Literal["requested", "time_limit", "command", "signal", "stalled", "error"]

_SEVERITY = {"requested": 0, "time_limit": 0, "command": 1, "signal": 2, "stalled": 3, "error": 4}

# The statuses of a run that ends early with no signal. 75, EX_TEMPFAIL, asks to be started again.
# `stepkeeper stop` gives the status of Ctrl-C, since a person asked.
EARLY_END_STATUS = {"time_limit": 75, "command": 128 + signal.SIGINT}


class OutOfRangeError(Exception):
    """The input has run out. Raised in a looper, it stops the coordinator cleanly."""


class Preempted(SystemExit):
    """The program was told to end early. Left uncaught, it exits quietly with the status `code`."""

    def __init__(self, code: int, detail: str = "") -> None:
        super().__init__(code)
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.detail} (status {self.code})"


@dataclass(frozen=True)
class StopReason:
    """What stopped a coordinator. For a signal, `detail` is its name and `signum` its number."""

    kind: Kind
    detail: str = ""
    signum: int | None = None

    @staticmethod
    def for_signal(signum: int) -> "StopReason":
        names = {member.value: member.name for member in signal.Signals}
        return StopReason("signal", names.get(signum, f"signal {signum}"), int(signum))

    @property
    def severity(self) -> int:
        return _SEVERITY[self.kind]

    def interruption(self) -> BaseException | None:
        """What a program that this signal stopped must raise, so that it never exits with status 0."""
        if self.signum is None:
            return None
        if self.signum == signal.SIGINT:
            return KeyboardInterrupt()
        return Preempted(128 + self.signum, self.detail)


REQUESTED = StopReason("requested")
