"""The calling thread's id, and the names of the threads that have recorded."""

import os
import threading
import weakref
from collections import ChainMap

# The names of the newest this many threads are kept, and of up to as many before them.
MAX_THREAD_NAMES = 10_000

_live: weakref.WeakValueDictionary[int, threading.Thread] = weakref.WeakValueDictionary()
_names: ChainMap[int, str] = ChainMap()


class _NativeId:
    """Read on a thread's first record only, because that costs a system call."""

    def __get__(self, local: object, owner: type | None = None) -> int:
        vars(local)["id"] = thread_id = threading.get_native_id()
        _live[thread_id] = thread = threading.current_thread()
        _names[thread_id] = thread.name
        if len(newest := _names.maps[0]) >= MAX_THREAD_NAMES:
            _names.maps = [{}, newest]
        return thread_id


class _Current(threading.local):
    # Not set in __init__: a signal handler or a finalizer that records could find it half run.
    id = _NativeId()


current = _Current()


def thread_name(thread_id: int) -> str:
    thread = _live.get(thread_id)
    return thread.name if thread else _names.get(thread_id, f"thread {thread_id}")


os.register_at_fork(after_in_child=lambda: vars(current).clear())
