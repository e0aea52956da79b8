"""When a GPU reached given points in its streams, on the host's clock, found out without waiting for it.

A GPU tells only the time between two events. So once a second an anchor event goes into an idle stream,
where it fires at once, and the others are measured from the newest anchor.
"""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic_ns
from types import FrameType
from typing import Any, NamedTuple

from stepkeeper._base import cpython, wrapped_in
from stepkeeper.stats._series import Series, series_lock
from stepkeeper.stats._span import pop_entry
from stepkeeper.stats._threads import current

from . import _cuda

ANCHOR_NS = 10**9

# The two clocks are taken to drift apart by less than one part in this many.
_DRIFT = 10_000

# Marks are read once this many wait on a stream. At MAX_MARKS the GPU is stuck, and no more are made.
BATCH = 32
MAX_MARKS = 8192


@dataclass(slots=True)
class _Anchor:
    event: Any
    time: int  # never later than the truth, and raised as evidence comes in
    before: _Anchor | None


@dataclass(slots=True)
class Mark:
    """A point in a stream. `time` is when the host made it until it is read, and then when it was reached."""

    time: int
    event: Any
    anchor: _Anchor
    on_read: Callable[[int], object] | None


class GpuClock:
    def __init__(self, index: int, now: Callable[[], int] = monotonic_ns) -> None:
        self._index, self._now = index, now
        self._cuda = _cuda.running()
        self._idle_stream = _cuda.private_stream(index, "clock")
        self._spare_events: list[Any] = []
        self._marks: dict[int, deque[Mark]] = {}  # by stream, in the order in which it reaches them
        self._streams: dict[int, Any] = {}
        self._reached: dict[int, int] = {}
        self._lock = threading.RLock()
        self._is_reading = False
        self._anchor = self._new_anchor(None)

    def current_stream(self) -> Any:
        """The calling thread's, or None while its work goes into a CUDA graph instead of being done."""
        handle = _cuda.stream_handle(self._index)
        if handle and _cuda.is_capturing():  # the default stream cannot be captured
            return None
        if handle not in self._streams:
            self._streams[handle] = self._cuda.current_stream(self._index)
        return self._streams[handle]

    def mark(self, stream: Any, on_read: Callable[[int], object] | None = None) -> Mark | None:
        """Mark the end of the work in `stream` so far. None if too many marks are waiting."""
        marks = self._marks.setdefault(stream.cuda_stream, deque())
        if len(marks) >= BATCH and len(marks) % BATCH == 0:
            self.read(patience=0)
        if len(marks) >= MAX_MARKS:
            return None
        if self._now() - self._anchored > ANCHOR_NS:
            self._anchor = self._new_anchor(self._anchor)
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = self._cuda.Event(enable_timing=True)
        mark = Mark(self._now(), event, self._anchor, on_read)
        event.record(stream)
        marks.append(mark)
        return mark

    def read(self, patience: float = 1) -> None:
        """Read the marks that have been reached, waiting up to `patience` seconds for another reader."""
        if not self._lock.acquire(timeout=patience):
            return
        interrupted = self._is_reading  # by a signal handler or a finalizer that records
        try:
            self._is_reading = True
            if not interrupted and any(list(self._marks.values())):
                with _cuda.beside_captures(self._index):
                    for stream, marks in list(self._marks.items()):
                        self._read_stream(stream, marks)
        finally:
            self._is_reading = interrupted
            self._lock.release()

    def _read_stream(self, stream: int, marks: deque[Mark]) -> None:
        while marks and marks[0].event.query() and marks[0].anchor.event.query():
            mark = marks.popleft()
            anchor = mark.anchor
            self._carry_over(anchor)
            since = _nanoseconds(anchor.event, mark.event)
            anchor.time = max(anchor.time, mark.time - since)  # no event fires before it is made
            # A change of anchor must not reorder a stream, or nested spans would overlap in the trace.
            mark.time = self._reached[stream] = max(anchor.time + since, self._reached.get(stream, 0))
            self._spare_events.append(mark.event)
            if mark.on_read:
                mark.on_read(mark.time)

    def _carry_over(self, anchor: _Anchor) -> None:
        """An anchor that was held up fired later than it was made, which the one before it shows."""
        if before := anchor.before:
            since = _nanoseconds(before.event, anchor.event)
            anchor.time, anchor.before = max(anchor.time, before.time + since - since // _DRIFT), None

    def _new_anchor(self, before: _Anchor | None) -> _Anchor:
        event = self._cuda.Event(enable_timing=True)
        event.record(self._idle_stream)  # the first recording creates the event, which takes a while
        self._anchored = self._now()
        event.record(self._idle_stream)
        return _Anchor(event, self._anchored, before)


def _nanoseconds(first: Any, second: Any) -> int:
    return int(first.elapsed_time(second) * 1e6)


_clocks: dict[int, GpuClock] = {}
_inherited: list[GpuClock] = []


def clock_of(index: int) -> GpuClock | None:
    """None for a GPU that the program does not use."""
    if index not in _clocks and _cuda.running() and _cuda.is_used(index):
        _clocks.setdefault(index, GpuClock(index))
    return _clocks.get(index)


def read_gpu_clocks() -> None:
    # CUDA may block behind a stuck GPU, and the watchdog has to get at the series then.
    if cpython.this_thread_has(series_lock):
        return
    for clock in list(_clocks.values()):
        with contextlib.suppress(Exception):  # the GPU has failed, and the program's next call will say so
            clock.read()


def _leave_to_parent() -> None:
    """A forked child may not use its parent's events, not even to destroy them."""
    _inherited.extend(_clocks.values())
    _clocks.clear()


os.register_at_fork(after_in_child=_leave_to_parent)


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

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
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

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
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
