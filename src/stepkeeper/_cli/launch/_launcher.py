"""The launcher's loop: start the program, serve its runs, and decide what follows its end."""

import contextlib
import os
import re
import resource
import select
import signal
import socket
import sys
import time
import uuid
from collections.abc import Sequence
from typing import Any, NoReturn

from stepkeeper._base import exit_now, log
from stepkeeper._run import LAUNCHER_VARIABLE
from stepkeeper._starter import FORWARDED_SIGNALS, Channel, adopt_orphans, children, end_children

from ._holder import Holder
from ._program import Program, name_of_signal
from ._restarts import Restarts
from ._template import Template

# After one of these the program is not started again, however it ends. It may use the other two for itself.
_STOP_SIGNALS = FORWARDED_SIGNALS - {signal.SIGUSR1, signal.SIGUSR2}
_POLL_SECS = 0.1
# A restart waits this long for the template to catch up with the program's imports.
IMPORTS_SECS = 120.0
_LAST_WORDS_SECS = 1.0
# A template may end for each import that it finds unfit, and once for an edit.
_MOST_TRIES = 10


class Launcher:
    def __init__(self, arguments: Sequence[str], max_restarts: int) -> None:
        """`arguments` are what would follow `python`."""
        address = f"stepkeeper-{uuid.uuid4().hex}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{address}")
        self._listener.listen()
        self._template = Template(_interpreter_flags(), arguments, {**os.environ, LAUNCHER_VARIABLE: address})
        # One rank cannot be started again by itself.
        self._restarts = Restarts(0 if "TORCHELASTIC_RUN_ID" in os.environ else max_restarts)
        self._inherited = children()  # such as a `tee` that the shell has started for our output
        self._program: Program | None = None
        self._holders: list[Holder] = []
        self._signals: list[int] = []
        self._unsent: list[int] = []
        self._woken, self._waker = socket.socketpair()

    def run(self) -> int:
        """Return the program's last status, which is negative for a signal."""
        adopt_orphans()
        self._take_signals()
        try:
            while program := self._start():
                self._see_through(program)
                if not self._starts_again(program):
                    return program.status
            return -self._stop_signal
        finally:
            self._template.close()
            end_children(self._inherited)
            self._await_rescues()

    @property
    def _stop_signal(self) -> int:
        """The first that has come, or 0."""
        return next((each for each in self._signals if each in _STOP_SIGNALS), 0)

    def _take_signals(self) -> None:
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for signum in FORWARDED_SIGNALS:
            if signal.getsignal(signum) is not signal.SIG_IGN:  # as under nohup, and then for the program too
                signal.signal(signum, self._note_signal)

    def _note_signal(self, signum: int, frame: object) -> None:
        self._signals.append(signum)
        self._unsent.append(signum)
        self._forward_signals()

    def _forward_signals(self) -> None:
        with contextlib.suppress(IndexError):
            while program := self._program:
                program.send_signal(self._unsent.pop(0))

    def _start(self) -> Program | None:
        """None if a signal to stop comes first."""
        for _ in range(_MOST_TRIES):
            program, deadline = Program(self._template), time.monotonic() + IMPORTS_SECS
            while not select.select([program.warden], [], [], _POLL_SECS)[0] and time.monotonic() < deadline:
                if self._stop_signal:
                    return None
            if time.monotonic() >= deadline:
                self._template.start_afresh("an import has not ended")
            elif program.hear_warden():
                return program
            else:
                self._template.note_end()
            program.close()
        raise OSError(f"{sys.executable} keeps ending before it has started the program")

    def _see_through(self, program: Program) -> None:
        self._program = program
        self._forward_signals()
        if self._template.remark and self._restarts.count:
            log.warning(self._template.remark)
            self._template.remark = ""
        try:
            self._serve(program)
        finally:
            self._program = None
            program.close()
        end_children({*self._inherited, self._template.pid})
        for holder in program.holders:
            holder.has_gone.wait(_LAST_WORDS_SECS)

    def _serve(self, program: Program) -> None:
        """Until its warden has gone. Imports come first, since a run is judged by those before it."""
        imports: Channel | None = program.imports
        while True:
            sources: list[Any] = [
                imports,
                self._listener,
                self._template.channel,
                self._woken,
                program.warden,
            ]
            sources = list(filter(None, sources))
            source = min(select.select(sources, [], [], None)[0], key=sources.index)
            if source is program.imports:
                if (message := program.imports.receive()) is None:
                    imports = None
                elif message == "quit":
                    program.note_quitting()
                elif self._restarts.most and not program.is_discarded:
                    self._template.note(message)
            elif source is self._listener:
                self._admit(program, Channel(self._listener.accept()[0]))
            elif source is self._template.channel:
                self._template.note_end()
            elif source is self._woken:
                self._woken.recv(4096)
                self._reap_orphans()
            elif not program.hear_warden():
                return

    def _admit(self, program: Program, channel: Channel) -> None:
        _, user = channel.peer()
        hello, descriptors = channel.receive_with_descriptors() if user == os.geteuid() else (None, [])
        if hello is None:
            return channel.close()
        holder = Holder(channel, hello, descriptors, program.cause_of_death)
        if program.is_discarded or not self._template.accepts(hello.environment):
            program.discard()
            return holder.start(None, [])
        self._holders = [each for each in self._holders if not each.is_done.is_set]
        holder.start(self._restarts.welcome(hello), self._holders.copy())
        self._holders.append(holder)
        program.holders.append(holder)

    def _reap_orphans(self) -> None:
        """As process 1 must."""
        for pid in children() - {self._template.pid}:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)

    def _starts_again(self, program: Program) -> bool:
        if self._stop_signal:
            return False
        if program.is_discarded:
            return True
        if not self._restarts.most or not self._restarts.has_crashed(program) or _has_lost_its_reader():
            return False
        status, restarts = program.status, self._restarts
        how = f"was killed by {name_of_signal(-status)}" if status < 0 else f"failed with status {status}"
        steps = [each.step for each in program.holders if each.entered]
        news = f"the program {how}" + (f" at step {steps[-1]:,}" if steps else "")
        if any(
            each.pid == program.pid and each.entered and each.entered.ranks > 1 for each in program.holders
        ):
            log.warning(f"{news}; it is one of several ranks, so it is not started again")
            return False
        if not restarts.take_one():
            log.error(f"{news}; giving up, since it gets no further (--max-restarts is {restarts.most})")
            return False
        tries = f" (try {restarts.count} of {restarts.most} to get further)" if restarts.count > 1 else ""
        log.warning(f"{news}; starting it again{tries}")
        return True

    def _await_rescues(self) -> None:
        for holder in self._holders:
            while not holder.is_done.wait(_POLL_SECS):
                if self._signals.count(signal.SIGINT) > 1:  # a second Ctrl-C quits without saving
                    return


def _has_lost_its_reader() -> bool:
    """As when the output is piped to `head`."""
    poll = select.poll()
    poll.register(1, 0)
    return any(events & select.POLLERR for _, events in poll.poll(0))


def _interpreter_flags() -> list[str]:
    """Such as the -u that torchrun gives."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if flags and re.fullmatch("-[a-zA-Z]*m", flags[-1]):  # as in `python -um stepkeeper`
        flags[-1] = flags[-1].removesuffix("m")
    return [flag for flag in flags if flag != "-"]


def exit_with(status: int) -> NoReturn:
    """End as the program did, since a shell or torchrun tells a signal from a status."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the program's
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    exit_now(128 - status if status < 0 else status)  # process 1 cannot kill itself
