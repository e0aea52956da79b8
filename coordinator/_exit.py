"""Interpreter exit: loopers get a bounded time to end their tick, and no error passes for success."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from stepkeeper._base._latch import Latch
from stepkeeper._base._threads import Thread
from stepkeeper.coordinator import _errors
from stepkeeper.coordinator._members import Member

EXIT_GRACE_SECS = 10.0

# Each running looper thread, and a call that asks it to stop and says whether to wait for it.
running: dict[Member, Callable[[], bool]] = {}

_armed_in_child = False
_threads_have_ended = Latch()


def arm() -> None:
    """Have `finish` run in a multiprocessing child too, which leaves without calling `atexit`."""
    global _armed_in_child
    util = sys.modules.get("multiprocessing.util")
    if util and not _armed_in_child and sys.modules["multiprocessing"].parent_process():
        _armed_in_child = True
        util.Finalize(None, finish, exitpriority=100)


def outrun_stuck_threads(status: int) -> None:
    """Work that was left unfinished may sit in a pool, whose threads Python joins for ever as it exits."""

    def watch() -> None:
        is_exiting.wait()
        if not _threads_have_ended.wait(EXIT_GRACE_SECS):
            print("stepkeeper: exiting while threads are still running", file=sys.stderr)
            exit_now(status)

    is_exiting = Latch()
    with contextlib.suppress(RuntimeError):  # the exit has begun already
        Thread(watch, name="stepkeeper-exit").start()
        threading._register_atexit(is_exiting.set)  # type: ignore[attr-defined]


def finish() -> None:
    _threads_have_ended.set()
    loopers = running.copy()
    running.clear()
    try:
        awaited = [member for member, ask_to_stop in loopers.items() if ask_to_stop()]
        deadline = time.monotonic() + EXIT_GRACE_SECS
        for member in awaited:
            if not member.ended.wait(deadline - member.waited_secs - time.monotonic()):
                print(f"stepkeeper: exiting while {member.whereabouts()}", file=sys.stderr)
    finally:
        errors = [_errors.unclaimed.pop(key) for key in list(_errors.unclaimed)]
        if any(map(_errors.fails_the_exit, errors)):
            _fail_the_exit()
        for text in map(_errors.format_error, errors):
            print(f"stepkeeper: nobody joined the coordinator for this error:\n{text}", file=sys.stderr)


def _fail_the_exit() -> None:
    """Make the status 1, once all else that an exit does has been done. Python has no call for that."""
    if _armed_in_child:
        sys.modules["multiprocessing.util"].Finalize(None, _leave_child, exitpriority=-100)
        return
    import ctypes

    # The C library calls this after Python has run every exit handler and flushed every file.
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)


def _leave_child() -> None:
    """The rest of a multiprocessing child's exit, which never reaches the C library's handlers."""
    if (error := sys.exception()) is not None and not _errors.exits_well(error):
        return  # the child is failing already, and has yet to print why
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    finally:
        exit_now(1)


def exit_now(status: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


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
