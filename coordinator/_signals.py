"""Signals as an actor: one handler per signal, shared by every coordinator that listens for it."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from stepkeeper._base import log, on_main_thread

from ._ctrl_c import second_interrupt
from ._reasons import StopReason

_DEFAULT_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1")
DEFAULT_SIGNALS = tuple(getattr(signal, name) for name in _DEFAULT_NAMES if hasattr(signal, name))


class Listener:
    """Calls `on_signal` for the signals that it listens to, until it is closed.

    `on_signal` returns whether this is a second Ctrl-C.
    """

    def __init__(self, on_signal: Callable[[int], bool]) -> None:
        self.on_signal = on_signal
        self.signals: set[int] = set()

    def listen(self, signals: Iterable[int]) -> None:
        signals = [_catchable(signum) for signum in signals]
        if not on_main_thread():
            log.warning("signals will not stop this coordinator: only the main thread can handle them")
            return
        _listeners[self] = None
        for signum in signals:
            previous = signal.getsignal(signum)
            # Ignored stays ignored, as under nohup. None is a handler from C, which we could not put back.
            if previous is signal.SIG_IGN or previous is None:
                continue
            self.signals.add(signum)
            if not isinstance(previous, _Handler):
                _ever_handled.add(signum)
                signal.signal(signum, _Handler(previous))

    def close(self) -> None:
        _listeners.pop(self, None)
        if self.signals and on_main_thread():
            for signum in self.signals:
                if not _listening_to(signum):
                    _restore(signum)


class DeferredSignals(Listener):
    """Notes the signals of `listener` until it is closed itself. Not Ctrl-C, which must still get out."""

    def __init__(self, listener: Listener | None) -> None:
        super().__init__(self._note)
        self.interruption: BaseException | None = None  # what the first of them calls for
        self.signals = listener.signals - {signal.SIGINT} if listener else set()
        _listeners[self] = None

    def _note(self, signum: int) -> bool:
        self.interruption = self.interruption or StopReason.for_signal(signum).interruption()
        return False


class _Handler:
    """Knows what it replaced, so that it still does right if a user's handler chains to it or restores it."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        listeners = _listening_to(signum)
        verdicts = [listener.on_signal(signum) for listener in listeners]
        if any(verdicts):
            raise second_interrupt()
        if not listeners:
            # Our listener closed off the main thread, or a later handler chains to us: pass the signal on.
            _restore(signum)
            if callable(self.previous):
                self.previous(signum, frame)
            elif signal.getsignal(signum) is signal.SIG_DFL:
                signal.raise_signal(signum)


_listeners: dict[Listener, None] = {}
_ever_handled: set[int] = set()
_fork_masks: dict[int, set[int]] = {}


def _catchable(signum: int) -> int:
    if not isinstance(signum, int) or isinstance(signum, bool):
        raise TypeError(f"a signal must be a number, such as signal.SIGTERM; got {signum!r}")
    if signum not in signal.valid_signals() or signum in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError(f"{signum!r} is not a signal that a program can handle")
    return signum


def _listening_to(signum: int) -> list[Listener]:
    return [listener for listener in _listeners.copy() if signum in listener.signals]


def _restore(signum: int) -> None:
    # A handler that the user has installed since stays.
    if isinstance(handler := signal.getsignal(signum), _Handler):
        signal.signal(signum, handler.previous)


def _block_for_fork() -> None:
    # A signal to the new child could otherwise find our handler, and be swallowed by it.
    if _ever_handled:
        _fork_masks[threading.get_ident()] = set(signal.pthread_sigmask(signal.SIG_BLOCK, _ever_handled))


def _unblock() -> None:
    mask = _fork_masks.pop(threading.get_ident(), None)
    if mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset_in_child() -> None:
    _listeners.clear()
    for signum in _ever_handled:
        _restore(signum)
    _unblock()


os.register_at_fork(before=_block_for_fork, after_in_parent=_unblock, after_in_child=_reset_in_child)
