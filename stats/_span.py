"""The context manager and decorator behind `StepStatsCollector.span`."""

import sys
from collections.abc import Callable
from time import monotonic_ns
from types import FrameType
from typing import Any

from stepkeeper._base import wrapped_in

from ._series import BACKLOG, Series, series_lock
from ._threads import current


class Span:
    """Times a `with` block, or each call of a decorated function.

    Making an object would add a quarter to the cost of a span, so one that has ended is handed out again.
    """

    __slots__ = ("overlaps", "readings", "series", "start")

    def __init__(self, series: Series) -> None:
        self.series = series
        self.readings = series.spans
        self.start: int | None = 0  # 0 once handed out, the clock while open, None when free again
        self.overlaps: dict[FrameType, list[int]] = {}

    def __enter__(self) -> None:
        now = monotonic_ns()
        if self.start or self.overlaps:
            # This very object is open already, further up the stack or on another thread or task.
            with series_lock:
                self.overlaps.setdefault(sys._getframe(1), []).append(now)
        else:
            self.start = now

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        end = monotonic_ns()
        start = self.start
        if self.overlaps or not start:
            start = self._overlapping_start(sys._getframe(1)) or end
        else:
            self.start = None
        if kind is None:
            readings = self.readings
            readings += (start, end, current.id)
            if len(readings) > BACKLOG:
                self.series.fold()
        else:
            # Cancellation and interruption are not Exceptions, and are no fault of the block.
            self.series.record(start, end, failed=issubclass(kind, Exception))

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        if self.start == 0:
            self.start = None
        return wrapped_in(self._free_or_new, function)

    def _free_or_new(self) -> Span:
        if self.start is None:
            self.start = 0
            return self
        return Span(self.series)

    def _overlapping_start(self, frame: FrameType) -> int | None:
        with series_lock:
            if frame not in self.overlaps and (self.start or not self.overlaps):
                start, self.start = self.start, 0
                return start
            return pop_entry(self.overlaps, frame)


def pop_entry[T](entries: dict[FrameType, list[T]], frame: FrameType) -> T | None:
    """Take the entry that belongs to an exit from `frame`: a `with` block enters and exits in one frame."""
    with series_lock:
        if not entries:
            return None
        if frame not in entries:
            frame = next(reversed(entries))  # the span was entered by hand, or through an ExitStack
        own = entries[frame]
        if len(own) == 1:
            del entries[frame]
        return own.pop()
