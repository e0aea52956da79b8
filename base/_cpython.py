"""The adapter for CPython: what it can do only through private names. private_apis.txt lists them."""

import inspect
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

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


def fork_safe_lock() -> "threading.RLock":
    """A reentrant lock, for a module's whole life, that a forked child finds free."""
    lock = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


def this_thread_has(lock: "threading.RLock") -> bool:
    return bool(lock._is_owned())  # type: ignore[attr-defined]


def set_variable(frame: FrameType, name: str, value: object) -> None:
    """Assign to a variable of a running function."""
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        import ctypes

        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    variables_of(frame)


def variables_of(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13 the frame keeps this dict, and so the values in it that the function goes on to drop.
    # It is emptied unless the program has it too, from `locals()`, or a debugger does.
    is_only_ours = sys.getrefcount(variables) <= 3 and not frame.f_trace
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and is_only_ours:
        for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *frame.f_code.co_freevars):
            variables.pop(name, None)
    return copy
