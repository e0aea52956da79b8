"""A line that stays at the bottom of the terminal while other output scrolls above it.

rich's `Live` does this too, but takes twenty times as long for each `print`, and misses the log handlers.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from stepkeeper._base import cpython

_ERASE = "\r\x1b[K"

_lock = cpython.fork_safe_lock()


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
    except ValueError, AttributeError:
        return False


class Screen:
    """Until `close`, stdout, stderr and the log handlers that hold them erase the line before they write.

    Other ranks and forked children share the terminal. They draw nothing, and erase in the same way.
    """

    def __init__(self) -> None:
        self._stream = sys.stderr
        self._line = ""
        self._pid = os.getpid()
        self._is_mid_line = False  # someone's unfinished line is where ours would go
        self._is_open = True
        streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        shown = [name for name, stream in streams.items() if is_terminal(stream) or stream is self._stream]
        self._detours = {name: _Detour(streams[name], self) for name in shown}
        for name, detour in self._detours.items():
            _reroute(name, detour.stream, detour)

    @property
    def width(self) -> int:
        with contextlib.suppress(OSError, ValueError):
            return os.get_terminal_size(self._stream.fileno()).columns or 80
        return 80

    def show(self, line: str) -> None:
        with _lock:
            self._line = line
            self._draw()

    def close(self) -> None:
        """Leave the line standing, and hand the streams back."""
        with _lock:
            if self._is_open and self._line and not self._is_mid_line:
                self._put("\n")
            self._is_open = False
        for name, detour in self._detours.items():
            _reroute(name, detour, detour.stream)
            with contextlib.suppress(OSError, ValueError):
                detour.flush()

    def write_above(self, stream: TextIO, text: str) -> None:
        with _lock:
            # Erasing and writing are one call, or another process could draw in between.
            stream.write(_ERASE + text if self._is_open and not self._is_mid_line else text)
            stream.flush()
            self._is_mid_line = not (text.endswith("\n") or text == "\r")  # how a passing tqdm bar leaves
            self._draw()

    def _draw(self) -> None:
        if self._is_open and self._line and not self._is_mid_line and os.getpid() == self._pid:
            self._put(f"\r{self._line}\x1b[K")

    def _put(self, text: str) -> None:
        # The terminal may have hung up, or a signal handler may be printing inside a write.
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            self._stream.write(text)
            self._stream.flush()


class _Detour:
    def __init__(self, stream: TextIO, screen: Screen) -> None:
        self.stream, self._screen = stream, screen
        self._unwritten = ""

    def write(self, text: str) -> int:
        with _lock:
            self._unwritten += text
            # Another process would erase half a line, and `print` writes its newline separately.
            if "\n" in text or "\r" in text:
                self.flush()
        return len(text)

    def flush(self) -> None:
        with _lock:
            text, self._unwritten = self._unwritten, ""
            if text:
                self._screen.write_above(self.stream, text)
            self.stream.flush()

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _reroute(name: str, old: Any, new: Any) -> None:
    if getattr(sys, name) is old:
        setattr(sys, name, new)
    for logger in [logging.root, *list(logging.root.manager.loggerDict.values())]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.stream = new
