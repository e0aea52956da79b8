"""Threads that can be started and waited for while a Ctrl-C may land on any line."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from stepkeeper._base._latch import Latch

_POLL_SECS = 0.005


class Thread(threading.Thread):
    """A thread whose `start` waits on a latch.

    The standard one waits on an `Event`, whose lock a KeyboardInterrupt can leave in the wrong state:
    the interrupt then turns into "RuntimeError: release unlocked lock", or the new thread hangs.
    """

    def __init__(self, target: Callable[[], object] | None = None, *, name: str, daemon: bool = True) -> None:
        super().__init__(target=target, name=name, daemon=daemon)
        self._started = _LatchEvent()


class _LatchEvent:
    """As much of `threading.Event` as `threading.Thread` uses."""

    def __init__(self) -> None:
        self._latch = Latch()
        self.set, self.wait = self._latch.set, self._latch.wait

    def is_set(self) -> bool:
        return self._latch.is_set

    def _at_fork_reinit(self) -> None:
        pass


def is_alive(thread: Any) -> bool:
    """Whether a thread or process is running, asked in a way that cannot mark it as ended."""
    if _may_be_mismarked(thread):
        return bool(thread._started.is_set() and thread in threading.enumerate())
    return bool(thread.is_alive())


def wait_out(thread: Any) -> None:
    """`thread.join()`, also for one that is wrongly marked as ended."""
    thread.join()
    while _may_be_mismarked(thread) and is_alive(thread):
        time.sleep(_POLL_SECS)


def _may_be_mismarked(thread: object) -> bool:
    """Before Python 3.13, a Ctrl-C in a thread's own `is_alive` or `join` marks it as ended for good."""
    # Not the main thread, which stays listed after its end.
    is_plain = isinstance(thread, threading.Thread) and thread is not threading.main_thread()
    return is_plain and sys.version_info < (3, 13)
