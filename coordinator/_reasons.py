"""Why a coordinator stopped, and what that calls for."""

import signal
from dataclasses import dataclass
from typing import Literal

from stepkeeper._base import Latch

Kind = Literal["requested", "time_limit", "command", "signal", "stalled", "error"]

_SEVERITY = {"requested": 0, "time_limit": 0, "command": 1, "signal": 2, "stalled": 3, "error": 4}

# Every exit status, besides 128 plus the number of a signal.
EXIT_STATUS = {
    "error": 1,
    "time_limit": 75,  # EX_TEMPFAIL, which asks to be started again
    "stalled": 124,  # as timeout(1) exits
    "command": 128 + signal.SIGINT,  # as for Ctrl-C, since a person asked
}
# The kinds that raise `Preempted` with no signal, by their status.
EARLY_ENDS: dict[object, str] = {EXIT_STATUS[kind]: kind for kind in ("time_limit", "command")}


class OutOfRangeError(Exception):
    """The input has run out. Raised in a looper, it stops the coordinator cleanly."""


class RankError(RuntimeError):
    """Another rank failed, fell silent or disagreed with this one."""


class Preempted(SystemExit):
    """The program was told to end early. Left uncaught, it exits quietly with the status `code`.

    Args:
        code: 128 plus a signal's number, 75 for the time limit, or 130 for `stepkeeper stop`.
        detail: the cause in words, such as "SIGTERM".
    """

    def __init__(self, code: int, detail: str = "") -> None:
        super().__init__(code)
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.detail} (status {self.code})"


@dataclass(frozen=True)
class StopReason:
    """What stopped a coordinator.

    Args:
        kind: "requested", "time_limit", "command", "signal", "stalled" or "error".
        detail: the cause in words. For a signal, its name.
        signum: the signal's number, or None for any other kind.
    """

    kind: Kind
    detail: str = ""
    signum: int | None = None

    @staticmethod
    def for_signal(signum: int) -> StopReason:
        names = {member.value: member.name for member in signal.Signals}
        return StopReason("signal", names.get(signum, f"signal {signum}"), int(signum))

    @property
    def severity(self) -> int:
        """Of several reasons to stop, the one with the highest counts."""
        return _SEVERITY[self.kind]

    def interruption(self) -> BaseException | None:
        """What a program that this signal stopped must raise, so that it never exits with status 0."""
        if self.signum is None:
            return None
        if self.signum == signal.SIGINT:
            return KeyboardInterrupt()
        return Preempted(128 + self.signum, self.detail)


REQUESTED = StopReason("requested")


class StopRequest(Latch):
    """A latch that knows why it was set. Adding a reason takes no lock and logs nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.reasons: dict[int, StopReason] = {}  # the first of each severity

    def add(self, reason: StopReason) -> None:
        self.reasons.setdefault(reason.severity, reason)
        self.set()
