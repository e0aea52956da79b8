"""All that is decided about a Ctrl-C. The first stops in good order, and a second waits for nothing.

One arrives in four ways: at our signal handler, as a raw KeyboardInterrupt on any line, as a cancellation
of asyncio's main task, or in a finalizer, where Python prints it and carries on. Freeing a thread runs a
finalizer, so the last can happen in any program that starts threads.
"""

import signal
import sys
from collections.abc import Callable, Iterable

from stepkeeper._base import add_notes, on_main_thread, release_locks_left_by

from . import _errors
from ._reasons import StopReason, StopRequest

_SECOND = "_stepkeeper_second_interrupt"


def second_interrupt() -> KeyboardInterrupt:
    """One that every coordinator knows for a second, also those that did not see the first."""
    interrupt = KeyboardInterrupt()
    vars(interrupt)[_SECOND] = True
    return interrupt


def interrupt_in(error: BaseException | None) -> KeyboardInterrupt | None:
    """The Ctrl-C that `error` is, or that a task group has wrapped in it."""
    while isinstance(error, BaseExceptionGroup) and _errors.consists_of(error, (KeyboardInterrupt,)):
        error = error.exceptions[0]
    return error if isinstance(error, KeyboardInterrupt) else None


class Interrupts:
    """The Ctrl-Cs of one stop. Each `note_` method requests the stop, and returns whether to quit at once."""

    def __init__(self, request: StopRequest) -> None:
        self.handled = 0  # how many have reached our signal handler
        self.first_raised: KeyboardInterrupt | None = None
        self._request = request
        self._deferred: KeyboardInterrupt | None = None  # raised once `join` has waited
        self._raised_twice = False
        self._runner: object = None

    @property
    def twice(self) -> bool:
        return self._raised_twice or self.handled > 1 or self.seen_by_asyncio > 1

    @property
    def seen_by_asyncio(self) -> int:
        return getattr(self._runner, "_interrupt_count", 0)

    def watch_asyncio(self) -> None:
        """Find `asyncio.run` by its handler, which it takes down before a second Ctrl-C reaches a task."""
        handler = getattr(signal.getsignal(signal.SIGINT), "func", None)
        self._runner = getattr(handler, "__self__", self._runner)

    def count_earlier(self, count: int) -> None:
        """Count as handled here the `count` that another coordinator has handled."""
        self.handled = max(self.handled, count)

    def note_handled(self) -> bool:
        self.handled += 1
        self._request_stop()
        return self.handled > 1

    def note_raised(self, interrupt: KeyboardInterrupt) -> bool:
        release_locks_left_by(interrupt)  # or the threads that are to be joined could never end
        self.first_raised = self.first_raised or interrupt
        if interrupt is not self.first_raised or self.twice:
            vars(interrupt)[_SECOND] = True  # the coordinators further out must know it for a second too
        self._raised_twice = is_second = _SECOND in vars(interrupt)
        self._request_stop()
        return is_second

    def note_in_join(self, interrupt: KeyboardInterrupt) -> bool:
        """A first one lets `join` go on waiting, and is raised afterwards."""
        is_second = self.note_raised(interrupt)
        self._deferred = None if is_second else interrupt
        return is_second

    def note_reported(self, error: BaseException) -> bool:
        """Only on the main thread is a KeyboardInterrupt a Ctrl-C. Any other error is left alone."""
        return isinstance(error, KeyboardInterrupt) and on_main_thread() and self.note_raised(error)

    def note_dropped(self, interrupt: KeyboardInterrupt) -> bool:
        self._deferred = interrupt
        return self.note_raised(interrupt)

    def note_cancellation(self) -> bool:
        """Requests the stop only if asyncio cancelled for a Ctrl-C."""
        if self.seen_by_asyncio:
            self._request_stop()
        return self.twice

    def has_skipped_join(self, interrupt: KeyboardInterrupt) -> bool:
        """Whether this is a first Ctrl-C that came while leaving a block, but not while `join` waited."""
        return interrupt is not self.first_raised and not self.note_raised(interrupt)

    def raise_deferred(self, notes: Iterable[str]) -> None:
        if (interrupt := self._deferred) and on_main_thread():
            self._deferred = None
            add_notes(interrupt, notes)
            raise interrupt

    def _request_stop(self) -> None:
        self._request.add(StopReason.for_signal(signal.SIGINT))


_listeners: dict[int, Callable[[KeyboardInterrupt], None]] = {}  # by id: a key may be unhashable


class _UnraisableHook:
    def __init__(self) -> None:
        self.previous = sys.unraisablehook

    def __call__(self, dropped: sys.UnraisableHookArgs) -> None:
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            for listener in _listeners.copy().values():
                listener(dropped.exc_value)
        self.previous(dropped)


def watch_finalizers(key: object, listener: Callable[[KeyboardInterrupt], None]) -> None:
    # Ctrl-C interrupts only the main thread.
    if on_main_thread():
        if not isinstance(sys.unraisablehook, _UnraisableHook):
            sys.unraisablehook = _UnraisableHook()
        _listeners[id(key)] = listener


def unwatch_finalizers(key: object) -> None:
    # A hook that the user has installed since stays.
    is_last = _listeners.pop(id(key), None) and not _listeners
    if is_last and isinstance(hook := sys.unraisablehook, _UnraisableHook):
        sys.unraisablehook = hook.previous
