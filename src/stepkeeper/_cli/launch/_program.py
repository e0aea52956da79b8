"""The launcher's side of one start of the program."""

import os
import signal

from stepkeeper._base import Latch
from stepkeeper._starter import Channel
from stepkeeper.coordinator import StopReason

from ._holder import Holder
from ._template import Template

_STATUS_SECS = 5.0


class Program:
    def __init__(self, template: Template) -> None:
        self.warden, wardens_end = Channel.pair()
        self.imports, programs_end = Channel.pair()
        template.start_program([wardens_end.fileno(), programs_end.fileno()])
        wardens_end.close()
        programs_end.close()
        self.pid: int | None = None
        self.status = -signal.SIGKILL.value  # unless its warden lives to tell
        self.has_ended = Latch()
        self.is_discarded = False  # its imports were not the right ones
        self.was_quit = False  # from a debugger
        self.holders: list[Holder] = []

    def send_signal(self, signum: int) -> None:
        """Safe in a signal handler."""
        self.warden.send(signum)

    def discard(self) -> None:
        self.is_discarded = True
        self.send_signal(signal.SIGKILL)

    def note_quitting(self) -> None:
        self.was_quit = True

    def hear_warden(self) -> bool:
        """Return False once it has gone."""
        match self.warden.receive():
            case "started", pid:
                self.pid = pid
            case "ended", status:
                self.status = status
                if status < 0 and not self.is_discarded and os.isatty(2):
                    os.write(2, b"\n")  # past any progress bar
                self.has_ended.set()
            case None:
                self.has_ended.set()
                return False
        return True

    def cause_of_death(self, pid: int) -> str:
        """Of the program's own process or one below it, whose status only its parent learns."""
        # A process that replaces itself with another program hangs up, and lives on.
        if pid != self.pid or not self.has_ended.wait(_STATUS_SECS):
            return "a signal or an abrupt exit"
        return (
            name_of_signal(-self.status) if self.status < 0 else f"an abrupt exit with status {self.status}"
        )

    def close(self) -> None:
        self.warden.close()
        self.imports.close()


def name_of_signal(signum: int) -> str:
    return StopReason.for_signal(signum).detail
