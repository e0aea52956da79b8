"""Interpreter exit: loopers get a bounded time to end their tick, and no error passes for success."""

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable

from stepkeeper._base import Latch, Thread, cpython, exit_now, format_error

from . import _errors
from ._members import Member
from ._reasons import EXIT_STATUS

EXIT_GRACE_SECS = 10.0

# Each running looper thread, and a call that asks it to stop and says whether to wait for it.
running_loopers: dict[Member, Callable[[], bool]] = {}

_armed_in_child = False
_threads_have_ended = Latch()


def arm_exit() -> None:
    """Have `finish` run in a multiprocessing child too, which leaves without calling `atexit`."""
    global _armed_in_child
    util = sys.modules.get("multiprocessing.util")
    if util and not _armed_in_child and sys.modules["multiprocessing"].parent_process():
        _armed_in_child = True
        util.Finalize(None, finish, exitpriority=100)


def report_at_exit(error: BaseException) -> None:
    """Have the exit print `error` and fail, unless it is claimed before then."""
    _errors.unclaimed[id(error)] = error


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
        cpython.call_when_exit_begins(is_exiting.set)


def finish() -> None:
    _threads_have_ended.set()
    loopers = running_loopers.copy()
    running_loopers.clear()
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
        for text in map(format_error, errors):
            print(f"stepkeeper: nobody joined the coordinator for this error:\n{text}", file=sys.stderr)


def _fail_the_exit() -> None:
    """Make the status a failure's, once all else that an exit does has been done."""
    if _armed_in_child:
        sys.modules["multiprocessing.util"].Finalize(None, _leave_child, exitpriority=-100)
    else:
        cpython.fail_the_exit(EXIT_STATUS["error"])


def _leave_child() -> None:
    """The rest of a multiprocessing child's exit, which never reaches the C library's handlers."""
    if (error := sys.exception()) is not None and not _errors.exits_well(error):
        return  # the child is failing already, and has yet to print why
    try:
        cpython.wait_for_threads_at_exit()
    finally:
        exit_now(EXIT_STATUS["error"])


def _forget_parent() -> None:
    global _armed_in_child
    _armed_in_child = False
    running_loopers.clear()
    _errors.unclaimed.clear()


atexit.register(finish)
# Exit handlers run newest first, and ours must precede those that close what a tick uses.
cpython.call_when_exit_begins(atexit.register, finish)
os.register_at_fork(after_in_child=_forget_parent)
