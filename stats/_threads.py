"""The calling thread's id, and the names of the threads that have recorded."""

import os
import threading
import weakref

# Names of ended threads are kept up to this many, the oldest dropped first.
MAX_THREAD_NAMES = 16_384

_live: weakref.WeakValueDictionary[int, threading.Thread] = weakref.WeakValueDictionary()
_names: dict[int, str] = {}


class _Current(threading.local):
    """Caches the native id, which costs a system call to read."""

    def __init__(self) -> None:
        thread = threading.current_thread()
        self.id = threading.get_native_id()
        _live[self.id] = thread
        _names.pop(self.id, None)
        _names[self.id] = thread.name
        if len(_names) > MAX_THREAD_NAMES:
            for oldest in list(_names)[: MAX_THREAD_NAMES // 4]:
                _names.pop(oldest, None)


current = _Current()


def thread_name(thread_id: int) -> str:
    thread = _live.get(thread_id)
    return thread.name if thread else _names.get(thread_id, f"thread {thread_id}")


os.register_at_fork(after_in_child=lambda: _Current.__init__(current))
