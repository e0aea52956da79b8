"""Threads that can be started and waited for while a Ctrl-C may land on any line."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from ._latch import Latch
from ._left_locks import release_locks_left_by

CORES = os.process_cpu_count() or 1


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

    def start(self) -> None:
        try:
            super().start()
        except KeyboardInterrupt as interrupt:
            release_locks_left_by(interrupt)
            raise


def in_parallel[T, R](
    function: Callable[[T], R], items: Sequence[T], threads: int = min(CORES, 8)
) -> list[R]:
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
    for helper in helpers:
        if helper.is_alive():
            helper.join()


def lock_that_forks_wait_for() -> threading.RLock:
    """A reentrant lock, so that a child never inherits what it guards half done."""
    lock = threading.RLock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
