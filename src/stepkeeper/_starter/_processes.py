"""Making sure, on Linux, that no process outlives the one that answers for it."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Container

FORWARDED_SIGNALS = frozenset(
    {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
)
# What a program leaves running has this long to tidy up, as multiprocessing's resource tracker does.
GRACE_SECS = 2.0
_POLL_SECS = 0.005

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def children() -> set[int]:
    found, me = set(), os.getpid()
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == me:
                found.add(int(name))
    return found


def end_children(spared: Container[int | None] = ()) -> None:
    """Return once all are gone, with the orphans that they leave."""
    deadline = time.monotonic() + GRACE_SECS
    warned: set[int] = set()
    beyond_reach: set[int] = set()
    while left := [pid for pid in children() - beyond_reach if pid not in spared]:
        for pid in left:
            try:
                if os.waitpid(pid, os.WNOHANG)[0]:
                    continue
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in warned:
                    warned.add(pid)
                    os.kill(pid, signal.SIGTERM)
            except ChildProcessError, PermissionError:  # of another namespace, or another user
                beyond_reach.add(pid)
        time.sleep(_POLL_SECS)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
