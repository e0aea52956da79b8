"""The adapter for CPython: what it can do only through private names. private_apis.txt lists them."""

import os
import threading
from collections.abc import Callable

from ._private_apis import warn_of_missing_apis

warn_of_missing_apis()  # before the first use of one, which may be at import


def call_when_exit_begins(function: Callable[..., object], *args: object) -> bool:
    """Have `function` called before Python waits for its threads. Return False if it is too late."""
    try:
        threading._register_atexit(function, *args)  # type: ignore[attr-defined]
    except RuntimeError:
        return False
    return True


def wait_for_threads_at_exit() -> None:
    threading._shutdown()  # type: ignore[attr-defined]


def fail_the_exit(status: int) -> None:
    """Have the C library exit with `status`, once Python has run every exit handler and flushed."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(status), None)


def fork_safe_lock() -> threading.RLock:
    """A reentrant lock, for a module's whole life, that a forked child finds free."""
    lock = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


def this_thread_has(lock: threading.RLock) -> bool:
    return bool(lock._is_owned())  # type: ignore[attr-defined]
