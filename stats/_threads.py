"""The calling thread's id, and the names of the threads that have recorded."""

import os
import threading
import weakref

# Names of ended threads are kept up to this many, the oldest dropped first.
MAX_THREAD_NAMES = 16_384

_live: weakref.WeakValueDictionary[int, threading.Thread] = weakref.WeakValueDictionary()
_names: dict[int, str] = {}


class _NativeId:
    """Read on a thread's first record only, because that costs a system call."""

    def __get__(self, local: object, owner: type | None = None) -> int:
        vars(local)["id"] = thread_id = threading.get_native_id()
        _live[thread_id] = thread = threading.current_thread()
        _names.pop(thread_id, None)
        _names[thread_id] = thread.name
        if len(_names) > MAX_THREAD_NAMES:
            for oldest in list(_names)[: MAX_THREAD_NAMES // 4]:
                _names.pop(oldest, None)
        return thread_id


class _Current(threading.local):
    # Not set in __init__: a signal handler or a finalizer that records could find it half run.
    id = _NativeId()


current = _Current()


def thread_name(thread_id: int) -> str:
    thread = _live.get(thread_id)
    return thread.name if thread else _names.get(thread_id, f"thread {thread_id}")


os.register_at_fork(after_in_child=lambda: vars(current).clear())
