"""The collector: series by device and name, and the messages built from them."""

import functools
import inspect
import re
import time
from contextlib import suppress

from stepkeeper._base import LARGEST_COUNT, printable, storable, whole_number

from ._messages import RecentRecords, fill
from ._series import END, Series, series_lock
from ._span import Span
from ._summary import Summary
from .gpu import GpuSpan, read_gpu_clocks
from .schema_pb2 import DeviceStepStats, StepStats

CPU = "/device:CPU:0"

# Past this many pairs of device and name, new names share the row OTHER.
MAX_NAMES = 1_000
MAX_NAME_LENGTH = 500
OTHER = "(other)"


def as_name(value: object) -> str:
    try:
        text = str(value)
    except Exception:  # recording never raises into the user's loop
        text = type(value).__name__
    return storable(text[:MAX_NAME_LENGTH])


def canonical_device(device: object) -> str:
    """TensorFlow's spelling of a device, given that or torch's."""
    text = printable(as_name(device))
    if match := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", text):
        return f"/device:{'CPU' if match[1] == 'cpu' else 'GPU'}:{match[2] or 0}"
    return text


class StepStatsCollector:
    """Records spans and ticks, per device, in bounded memory.

    Counts, totals and maxima cover everything recorded.

    Args:
        capacity: how many of the newest records of each device and name are kept one by one.
    """

    def __init__(self, capacity: int = 10_000) -> None:
        self._capacity = whole_number(capacity, "capacity", 0)
        self._series: dict[tuple[str, str], Series] = {}
        # The span last handed out, by the arguments as the caller spelled them.
        self._spans: dict[tuple[str, str], Span] = {}
        self._cpu_spans: dict[str, Span] = {}
        self._gpu_spans: dict[tuple[str, str], GpuSpan] = {}
        # Read once, so that a jump of the wall clock cannot reorder records.
        self._epoch_ns = time.time_ns() - time.monotonic_ns()

    def span(self, name: str, device: str = CPU) -> Span | GpuSpan:
        """A context manager and decorator that records the time spent inside it.

        Args:
            name: the row of the summary, and the title in a trace.
            device: in TensorFlow's spelling or torch's. On a GPU that torch is using, the span records the
                time which the GPU took for the work started inside it.
        """
        try:
            span = self._cpu_spans[name] if device is CPU else self._spans[device, name]
        except Exception:  # the first use, a GPU, or an argument that cannot be hashed
            return self._other_span(name, device)
        if span.start is None:
            span.start = 0
        elif device is CPU:
            span = self._cpu_spans[name] = Span(span.series)
        else:
            span = self._spans[device, name] = Span(span.series)
        return span

    def series(self, name: str, device: str = CPU) -> Series:
        """The series that a looper or a job records into. Internal to stepkeeper."""
        name, device = as_name(name), canonical_device(device)
        if (device, name) not in self._series and len(self._series) >= MAX_NAMES:
            name = OTHER
            if (device, name) not in self._series and len(self._series) >= 2 * MAX_NAMES:
                device = OTHER
        series = self._series.get((device, name))
        return series or self._series.setdefault((device, name), Series(device, name, self._capacity))

    def reroute_spans(self, old: Series, new: Series) -> None:
        """Have the spans that record into `old` record into `new`. Internal to stepkeeper."""
        for span in [*self._cpu_spans.values(), *self._spans.values()]:
            if span.series is old:
                span.series, span.readings = new, new.spans

    def devices(self) -> list[str]:
        """The devices that have records."""
        read_gpu_clocks()
        with series_lock:
            return sorted({series.device for series in self._folded()})

    def summary(self) -> Summary:
        """One row per device and name, the largest total first within a device."""
        read_gpu_clocks()
        with series_lock:
            rows = [series.row() for series in self._folded()]
        return Summary(sorted(rows, key=lambda row: (row.device, -row.total_secs)))

    def device_step_stats(self, device: str = CPU) -> DeviceStepStats:
        """The kept records of one device, in the order of their starts."""
        device = canonical_device(device)
        message = DeviceStepStats(device=device)
        fill(message, self._recent_records().get(device, []), self._epoch_ns)
        return message

    def step_stats(self) -> StepStats:
        """The kept records of every device."""
        return self.step_stats_within(LARGEST_COUNT)

    def step_stats_within(self, max_records: int) -> StepStats:
        """`step_stats`, cut to the newest `max_records`. Internal to stepkeeper."""
        message = StepStats()
        for device, recent in sorted(self._recent_records(max_records).items()):
            fill(message.dev_stats.add(device=device), recent, self._epoch_ns)
        return message

    def clear(self) -> None:
        """Forget everything recorded. Running loopers and open spans go on recording."""
        read_gpu_clocks()
        with series_lock:
            for series in self._folded():
                series.clear()

    def last_end_ns(self, thread_id: int) -> int:
        """When that thread last ended a record, on the monotonic clock. Internal to stepkeeper."""
        with series_lock:
            self._folded()
            return max((series.last_end_ns(thread_id) for series in list(self._series.values())), default=0)

    def _other_span(self, name: str, device: str) -> Span | GpuSpan:
        try:
            return self._gpu_spans[device, name]
        except Exception:
            return self._first_span(name, device)

    def _first_span(self, name: str, device: str) -> Span | GpuSpan:
        if inspect.isroutine(name):
            raise TypeError(f'span takes a name, as in @stats.span("train"); got the function {name!r}')
        span = self._new_span(name, device)
        room = len(self._cpu_spans) + len(self._spans) + len(self._gpu_spans) < 4 * MAX_NAMES
        if room and isinstance(name, str) and len(name) <= MAX_NAME_LENGTH:
            with suppress(Exception):
                if isinstance(span, GpuSpan):
                    self._gpu_spans[device, name] = span
                elif device is CPU:
                    self._cpu_spans[name] = span
                else:
                    self._spans[device, name] = span
        return span

    def _new_span(self, name: str, device: str) -> Span | GpuSpan:
        gpu = re.fullmatch(r"/device:GPU:(0|[1-9][0-9]?)", canonical_device(device))
        if not gpu:
            return Span(self.series(name, device))
        series_on = functools.cache(lambda index: self.series(name, f"cuda:{index}"))
        return GpuSpan(series_on, None if as_name(device) == "cuda" else int(gpu[1]))

    def _folded(self) -> list[Series]:
        everything = list(self._series.values())
        for series in everything:
            series.fold()
        return [series for series in everything if series.count]

    def _recent_records(self, room: int = LARGEST_COUNT) -> dict[str, list[RecentRecords]]:
        """By device. Names have equal shares of `room`, and what a rare one leaves goes to the others."""
        read_gpu_clocks()
        with series_lock:
            recorded = self._folded()
        recent = {}
        # One at a time, so that no copy of all records exists before they are cut.
        for done, series in enumerate(sorted(recorded, key=lambda series: series.count)):
            with series_lock:
                records, count = series.newest_with_memory(), series.count
            share = max(room // (len(recorded) - done), 1)
            if records.shape[1] > share:
                records = records[:, records[END].argsort(kind="stable")[-share:]]
            room -= records.shape[1]
            recent[series] = RecentRecords(series, records, dropped=count - records.shape[1])
        devices = {series.device for series in recorded}
        return {device: [recent[each] for each in recorded if each.device == device] for device in devices}
