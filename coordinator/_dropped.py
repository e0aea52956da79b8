"""Hearing of a Ctrl-C that lands in a finalizer, where Python prints it and carries on.

Freeing a thread runs one, so this can happen in any program that starts threads.
"""

import sys
import threading
from collections.abc import Callable

_listeners: dict[int, Callable[[KeyboardInterrupt], None]] = {}  # by id: a key may be unhashable


class _Hook:
    def __init__(self) -> None:
        self.previous = sys.unraisablehook

    def __call__(self, dropped: "sys.UnraisableHookArgs") -> None:
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            for listener in _listeners.copy().values():
                listener(dropped.exc_value)
        self.previous(dropped)


def listen(key: object, listener: Callable[[KeyboardInterrupt], None]) -> None:
    # Ctrl-C interrupts only the main thread.
    if threading.current_thread() is threading.main_thread():
        if not isinstance(sys.unraisablehook, _Hook):
            sys.unraisablehook = _Hook()
        _listeners[id(key)] = listener


def close(key: object) -> None:
    # A hook that the user has installed since stays.
    if _listeners.pop(id(key), None) and not _listeners and isinstance(hook := sys.unraisablehook, _Hook):
        sys.unraisablehook = hook.previous
