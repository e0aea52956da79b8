"""The span that times the work which its block puts on a GPU."""

import sys
from collections.abc import Callable
from time import monotonic_ns
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from stepkeeper._base import F, wrapped_in
from stepkeeper.stats._series import Series, series_lock
from stepkeeper.stats._span import pop_entry
from stepkeeper.stats._threads import current
from stepkeeper.stats.gpu import _cuda
from stepkeeper.stats.gpu._clock import Mark, clock_of


class _Entry(NamedTuple):
    series: Series
    start: int
    gpu: int = 0
    stream: Any = None
    mark: Mark | None = None


class GpuSpan:
    """Marks both ends of its block in the current stream; the record is made once the GPU has passed them.

    Where that GPU is not in use, the device is only a label, and the host's clock is read instead.
    """

    def __init__(self, series_on: Callable[[int], Series], index: int | None) -> None:
        self._series_on = series_on
        self._index = index  # None for whichever is current
        self._open: dict[FrameType, list[_Entry | None]] = {}

    def __enter__(self) -> None:
        entry: _Entry | None
        try:
            entry = self._begin()
        except Exception:  # recording never raises into the user's loop
            entry = _Entry(self._series_on(self._index or 0), monotonic_ns())
        with series_lock:
            self._open.setdefault(sys._getframe(1), []).append(entry)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        entry = pop_entry(self._open, sys._getframe(1))
        if entry is None:
            return
        failed = kind is not None and issubclass(kind, Exception)
        try:
            is_marked = _mark_end(entry, failed)
        except Exception:
            is_marked = False
        if not is_marked:
            entry.series.record(entry.start, monotonic_ns(), failed=failed)

    def __call__(self, function: F) -> F:
        return wrapped_in(lambda: self, function)

    def _begin(self) -> _Entry | None:
        index = self._index
        if index is None:
            index = cuda.current_device() if (cuda := _cuda.running()) else 0
        series, clock = self._series_on(index), clock_of(index)
        if clock is None:
            return _Entry(series, monotonic_ns())
        stream = clock.current_stream()
        return None if stream is None else _Entry(series, monotonic_ns(), index, stream, clock.mark(stream))


def _mark_end(entry: _Entry, failed: bool) -> bool:
    series, _, index, stream, start = entry
    thread = current.id
    if not (start and (clock := clock_of(index))) or clock.current_stream() is None:
        return False
    series.note_end(thread, monotonic_ns())
    return bool(clock.mark(stream, lambda end: series.record(start.time, end, failed=failed, thread=thread)))
