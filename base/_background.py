"""A thread that makes calls in the background, as for the writing of checkpoints."""

import os
import traceback
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from ._cpython import call_when_exit_begins
from ._threads import Thread

# The queue of each thread. Anything but a tuple on it ends the thread.
_queues: dict[SimpleQueue[Any], None] = {}
_is_exiting = False


class Background:
    """Makes calls on a thread that is kept, since starting one stalls the caller. Exit waits for them.

    Not a ThreadPoolExecutor: a Ctrl-C inside its `submit` can leave it locked, or hang the exit.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: Thread | None = None
        self._calls: SimpleQueue[Any] = SimpleQueue()

    def submit(self, call: Callable[[], None]) -> bool:
        """Return whether `call` is sure to be made: the interpreter may be exiting, or out of threads."""
        if _is_exiting:  # the exit would not wait for a thread that started now
            return False
        if self._thread is None:
            try:
                self._start()
            except RuntimeError:
                return False
        self._calls.put((call,))
        return not _is_exiting

    def close(self) -> None:
        thread, self._thread = self._thread, None
        self._calls.put(None)
        if thread:
            thread.join()

    def _start(self) -> None:
        self._calls.put(None)  # ends a thread whose start was interrupted
        self._calls = SimpleQueue()
        calls = self._calls
        owner = weakref.ref(self, calls.put)
        thread = Thread(lambda: _serve(calls, owner), name=self._name, daemon=False)
        thread.start()
        self._thread = thread


def _serve(calls: SimpleQueue[Any], owner: object) -> None:
    """`owner` is a weak reference, kept here so that it can end the thread."""
    _queues[calls] = None
    if _is_exiting:
        calls.put(None)
    while isinstance(item := calls.get(), tuple):
        try:
            item[0]()
        except BaseException:  # later calls must still be made
            traceback.print_exc()
        del item  # the last call would otherwise keep its owner alive
    del _queues[calls]


def _end_threads() -> None:
    global _is_exiting
    _is_exiting = True
    for calls in _queues.copy():
        calls.put(None)


# Not `atexit`, which comes too late, and in a multiprocessing child never.
if not call_when_exit_begins(_end_threads):
    _is_exiting = True
os.register_at_fork(after_in_child=_queues.clear)
