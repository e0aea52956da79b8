"""A flag that is set once, from anywhere, and waited on by threads and tasks."""

import math
import threading
import time
from _thread import allocate_lock
from collections.abc import Callable

# A signal that lands on another thread does not wake a main thread that is blocked on a lock.
MAIN_THREAD_SLICE_SECS = 0.1

# Linux lets a timed wait run this much over, so we ask for that much less. One that ends early is repeated.
SLACK_SECS = 50e-6


class Latch:
    """Unlike `threading.Event`, it takes no lock, so a signal handler or a finalizer may set it.

    A waiter adds to `wakers` and then looks at `is_set` again; `set` does the two in the other order.
    So one of them always sees the other. A waker must not block, and may be called twice.
    """

    __slots__ = ("is_set", "wakers")

    def __init__(self, is_set: bool = False) -> None:
        self.is_set = is_set
        self.wakers: dict[object, Callable[[], object]] = {}

    def set(self) -> None:
        try:
            self.is_set = True
            self._wake()
        except KeyboardInterrupt:  # a Ctrl-C must not leave some waiters asleep
            self._wake()
            raise

    def call_when_set(self, waker: Callable[[], object]) -> None:
        """Call `waker` when the latch is set, or now if it is. The latch keeps it until `forget`."""
        self.wakers[waker] = waker
        if self.is_set:
            waker()

    def forget(self, waker: Callable[[], object]) -> None:
        self.wakers.pop(waker, None)

    def wait(self, timeout: float | None = None, other: Latch | None = None) -> bool:
        """Block until this latch or `other` is set, or `timeout` passes. Return whether this one is set."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        other = other or self
        if self.is_set or other.is_set:
            return self.is_set
        gate = allocate_lock()
        gate.acquire()
        try:
            self.wakers[gate] = other.wakers[gate] = gate.release
            longest = MAIN_THREAD_SLICE_SECS if on_main_thread() else 86_400.0
            while not (self.is_set or other.is_set) and (left := deadline - time.monotonic()) > 0:
                gate.acquire(True, min(left - SLACK_SECS if left > SLACK_SECS else left, longest))
        finally:
            self.wakers.pop(gate, None)
            other.wakers.pop(gate, None)
        return self.is_set

    def _wake(self) -> None:
        for wake in self.wakers.copy().values():
            try:  # noqa: SIM105 (contextlib.suppress would double the time to wake 64 threads)
                wake()
            except RuntimeError:
                pass  # its lock is released already, or its event loop has closed


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
