"""Threads that can be started and waited for while a Ctrl-C may land on any line."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

from ._latch import Latch

_POLL_SECS = 0.005

T = TypeVar("T")
R = TypeVar("R")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Thread(threading.Thread):
    """A thread whose `start` waits on a latch.

    The standard one waits on an `Event`, whose lock a KeyboardInterrupt can leave in the wrong state:
    the interrupt then turns into "RuntimeError: release unlocked lock", or the new thread hangs.
    """

    def __init__(self, target: Callable[[], object] | None = None, *, name: str, daemon: bool = True) -> None:
        super().__init__(target=target, name=name, daemon=daemon)
        started = Latch()
        # As much of `threading.Event` as `threading.Thread` uses.
        self._started = SimpleNamespace(set=started.set, wait=started.wait, is_set=lambda: started.is_set)
        self._started._at_fork_reinit = lambda: None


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


def in_parallel(function: Callable[[T], R], items: Sequence[T], threads: int = min(CORES, 8)) -> list[R]:
    """`function` of each item, computed by the caller and a few short-lived threads.

    Not a ThreadPoolExecutor, which refuses work once the interpreter begins to exit: the last
    checkpoint may be written just then.
    """
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    indices = iter(range(len(items)))

    def work() -> None:
        try:
            for index in indices:
                if not errors:
                    results[index] = function(items[index])
        except BaseException as error:
            errors.append(error)

    helpers = [Thread(work, name="stepkeeper-io") for _ in range(min(threads, len(items)) - 1)]
    try:
        with contextlib.suppress(RuntimeError):  # no more threads to be had: the caller does the rest
            for helper in helpers:
                helper.start()
        work()
        _wait_for(helpers)
    except BaseException as error:  # Ctrl-C. No helper may go on writing into memory that is used again.
        errors.append(error)
        _wait_for(helpers)
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Exception))
    return results


def _wait_for(helpers: list[Thread]) -> None:
    for helper in filter(is_alive, helpers):
        wait_out(helper)


def lock_that_forks_wait_for() -> "threading.RLock":
    """A reentrant lock, so that a child never inherits what it guards half done."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
