"""Interpreter exit: loopers get a bounded time to end their tick, and no error goes unseen."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

from stepkeeper.coordinator import _errors
from stepkeeper.coordinator._members import Member

EXIT_GRACE_SECS = 10.0

# Each running looper thread, and a call that asks it to stop and says whether to wait for it.
running: dict[Member, Callable[[], bool]] = {}

_armed_in_child = False


def arm() -> None:
    """Have `finish` run in a multiprocessing child too, which leaves without calling `atexit`."""
    global _armed_in_child
    util = sys.modules.get("multiprocessing.util")
    if util and not _armed_in_child and sys.modules["multiprocessing"].parent_process():
        _armed_in_child = True
        util.Finalize(None, finish, exitpriority=100)


def finish() -> None:
    loopers = running.copy()
    running.clear()
    try:
        awaited = [member for member, ask_to_stop in loopers.items() if ask_to_stop()]
        deadline = time.monotonic() + EXIT_GRACE_SECS
        for member in awaited:
            if not member.ended.wait(deadline - member.waited_secs - time.monotonic()):
                print(f"stepkeeper: exiting while {member.whereabouts()}", file=sys.stderr)
    finally:
        for key in list(_errors.unclaimed):
            error = _errors.format_error(_errors.unclaimed.pop(key))
            print(f"stepkeeper: nobody joined the coordinator for this error:\n{error}", file=sys.stderr)


def _forget_parent() -> None:
    global _armed_in_child
    _armed_in_child = False
    running.clear()
    _errors.unclaimed.clear()


atexit.register(finish)
# Exit handlers run newest first, and ours must precede those that close what a tick uses. This hook, which
# concurrent.futures uses too, is called just before they begin.
with contextlib.suppress(RuntimeError):  # imported during the exit itself
    threading._register_atexit(atexit.register, finish)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_parent)
