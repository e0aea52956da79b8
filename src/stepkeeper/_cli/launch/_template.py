"""The launcher's side of the template: the process that has a program's imports done, and is forked."""

import contextlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from stepkeeper import _starter
from stepkeeper._base import Background
from stepkeeper._starter import FORWARDED_SIGNALS, Channel

from ._import_plan import ImportPlan, Message

_STARTER = Path(_starter.__file__).with_name("__main__.py")


class Template:
    """It follows the first attempt, one import behind. A cold start is a fork of one that has done none."""

    def __init__(
        self, flags: Sequence[str], arguments: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        """`flags` are the interpreter's."""
        self._flags, self._arguments, self._environment = flags, arguments, environment
        self._unstable: set[str] = set()
        self._plan = ImportPlan(environment, self._unstable)
        self._is_warm = self._is_checked = False  # of the attempt that was started last
        self._sender = Background("stepkeeper-template")
        self.pid: int | None = None
        self.channel: Channel | None = None
        self.remark = ""  # why the next start is not wholly warm

    def start_program(self, descriptors: Sequence[int]) -> None:
        if self._plan.messages and self._plan.on_entry is None:
            self.start_afresh("the program has not entered a run yet")
        if self.channel is None:
            self._spawn()
        self._is_warm, self._is_checked = bool(self._plan.imports), False
        self._send("start", descriptors)

    def note(self, message: Message) -> None:
        """The program has imported a library, or a file of its own."""
        if self.channel and self._plan.add(message):
            self._send(message)

    def accepts(self, environment: dict[str, int]) -> bool:
        """Whether the attempt, which enters a run with these variables, would have imported the same."""
        if self._is_checked:
            return True
        self._is_checked = True
        if not self._is_warm or self._plan.on_entry is None:
            self._plan.note_entry(environment)
            return True
        if differing := self._plan.differences(environment):
            self.start_afresh(f"the program has given {min(differing)} another value")
            if differing <= self._unstable:  # leaving out the imports after it has not helped
                self._plan.end()
            self._unstable |= differing
        return not differing

    def note_end(self) -> None:
        """Its channel has something to read, which is always its last word."""
        match self.channel and self.channel.receive():
            case "unfit", name, flaw:
                self._plan.end_before(name)
                self.remark = f"{name} is imported anew, with all that follows it, since {flaw}"
                self._spawn()
            case "edited", file:
                self.start_afresh(f"{file} has changed")
            case _:
                self.start_afresh("the process that held the imports has ended")

    def close(self) -> None:
        if self.channel and self.pid:
            os.kill(self.pid, signal.SIGKILL)  # nothing else waits for it, so the pid is still its own
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.pid, 0)
            self._sender.submit(self.channel.close)
        self.channel = self.pid = None

    def start_afresh(self, why: str) -> None:
        self.close()
        self._plan = ImportPlan(self._environment, self._unstable)
        self.remark = f"this is a cold start, since {why}"

    def _spawn(self) -> None:
        self.close()
        self.channel, theirs = Channel.pair()
        os.set_inheritable(theirs.fileno(), True)
        command = [sys.executable, *self._flags, str(_STARTER), str(theirs.fileno()), *self._arguments]
        self.pid = os.posix_spawn(sys.executable, command, self._environment, setsigmask=FORWARDED_SIGNALS)
        theirs.close()
        for message in self._plan.messages:
            self._send(message)

    def _send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """In the background, since a template that is busy with an import reads nothing."""
        channel, copies = self.channel, list(map(os.dup, descriptors))

        def send() -> None:
            if channel:
                channel.send(message, copies)
            for copy in copies:
                os.close(copy)

        self._sender.submit(send)
