"""The parent of one attempt's program. It passes signals on, and ends all that the program leaves.

It is a process apart from the launcher so that, if either is killed, the other clears up.
"""

import contextlib
import os
import select
import signal
import threading
import traceback
from collections.abc import Collection

from ._channel import Channel
from ._processes import FORWARDED_SIGNALS, adopt_orphans, die_with_parent, end_children

# A signal that is sent to each process of a job in turn reaches the last this much later than the first.
_SPREAD_SECS = 0.05
# After this long, a signal that the launcher has not spoken of was not sent to the whole job.
_STALE_SECS = 1.0


def fork_program(launcher: Channel) -> None:
    """Returns only in the program's process. The forwarded signals are blocked, and stay so."""
    adopt_orphans()
    warden = os.getpid()
    if (program := os.fork()) == 0:
        die_with_parent()
        if os.getppid() != warden:
            os._exit(1)
        launcher.close()
        return
    try:
        _watch(launcher, program)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _watch(launcher: Channel, program: int) -> None:
    _forget(FORWARDED_SIGNALS)  # these came before there was a program to get them
    launcher.send(("started", program))
    has_ended = threading.Event()
    threading.Thread(target=_obey, args=(launcher, program, has_ended), daemon=True).start()
    while (ended := os.wait())[0] != program:
        pass
    has_ended.set()
    launcher.send(("ended", os.waitstatus_to_exitcode(ended[1])))
    end_children()


def _obey(launcher: Channel, program: int, has_ended: threading.Event) -> None:
    """A signal that has reached this process has reached its whole group, and must not come twice."""
    signum: int | None = 0
    while signum is not None:
        pending = signal.sigpending()
        if not select.select([launcher], [], [], _STALE_SECS)[0]:
            _forget(pending & FORWARDED_SIGNALS)
            continue
        signum = launcher.receive()
        came_here = signum in FORWARDED_SIGNALS and signal.sigtimedwait([signum], _SPREAD_SECS)
        with contextlib.suppress(ProcessLookupError):
            has_arrived = came_here and os.getpgid(program) == os.getpgrp()
            if not has_arrived and not has_ended.is_set():
                os.kill(program, signum or signal.SIGKILL)


def _forget(signals: Collection[int]) -> None:
    while signals and signal.sigtimedwait(signals, 0):
        pass
