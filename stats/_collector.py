"""The collector: series by device and name, and the messages built from them."""

import re
import time

import numpy as np

from stepkeeper.stats._series import END, START, THREAD, Records, Series, lock
from stepkeeper.stats._span import Span
from stepkeeper.stats._summary import Summary
from stepkeeper.stats._text import storable
from stepkeeper.stats._threads import thread_name
from stepkeeper.stats.schema_pb2 import DeviceStepStats, StepStats

CPU = "/device:CPU:0"

# Past this many pairs of device and name, new names share the row OTHER.
MAX_NAMES = 1_000
MAX_NAME_LENGTH = 500
OTHER = "(other)"


def canonical_device(device: object) -> str:
    """TensorFlow's spelling of a device, given that or torch's."""
    text = storable(str(device)[:MAX_NAME_LENGTH])
    if match := re.fullmatch(r"(cpu|cuda)(?::(\d+))?", text):
        return f"/device:{'CPU' if match[1] == 'cpu' else 'GPU'}:{match[2] or 0}"
    return text


class StepStatsCollector:
    """Records spans and ticks, per device, in bounded memory.

    Counts, totals and maxima cover everything recorded. Only the newest `capacity` records of each
    device and name are kept one by one.
    """

    def __init__(self, capacity: int = 10_000) -> None:
        if not isinstance(capacity, int) or capacity < 0:
            raise ValueError(f"capacity must be a whole number of records, 0 or more; got {capacity!r}")
        self._capacity = capacity
        self._series: dict[tuple[str, str], Series] = {}
        self._on_cpu: dict[str, Series] = {}
        # Read once, so that a jump of the wall clock cannot reorder records.
        self._epoch_ns = time.time_ns() - time.monotonic_ns()

    def span(self, name: str, device: str = CPU) -> Span:
        """A context manager and decorator that records the time spent inside it."""
        span = Span()
        span.start = 0
        try:
            span.series = self._on_cpu[name] if device is CPU else self._series[device, name]
        except (KeyError, TypeError):
            span.series = self.series(name, device)
        return span

    def series(self, name: str, device: str = CPU) -> Series:
        """The series that a looper or a job records into. Internal to stepkeeper."""
        name, device = storable(str(name)[:MAX_NAME_LENGTH]), canonical_device(device)
        if (device, name) not in self._series and len(self._series) >= MAX_NAMES:
            name = OTHER
            if (device, name) not in self._series and len(self._series) >= 2 * MAX_NAMES:
                device = OTHER
        series = self._series.get((device, name))
        if series is None:
            series = self._series.setdefault((device, name), Series(device, name, self._capacity))
            if device == CPU:
                self._on_cpu[name] = series
        return series

    def devices(self) -> list[str]:
        """The devices that have records."""
        with lock:
            return sorted({series.device for series in self._folded()})

    def summary(self) -> Summary:
        """One row per device and name, the largest total first within a device."""
        with lock:
            rows = [series.row() for series in self._folded()]
        return Summary(sorted(rows, key=lambda row: (row.device, -row.total_secs)))

    def device_step_stats(self, device: str = CPU) -> DeviceStepStats:
        """The kept records of one device, in the order of their starts."""
        device = canonical_device(device)
        message = DeviceStepStats(device=device)
        self._fill(message, self._kept().get(device, []))
        return message

    def step_stats(self) -> StepStats:
        """The kept records of every device."""
        message = StepStats()
        for device, kept in sorted(self._kept().items()):
            self._fill(message.dev_stats.add(device=device), kept)
        return message

    def clear(self) -> None:
        """Forget everything recorded. Running loopers and open spans go on recording."""
        with lock:
            for series in self._folded():
                series.clear()

    def last_end_ns(self, thread_id: int) -> int:
        """When that thread last ended a record, on the monotonic clock. Internal to stepkeeper."""
        with lock:
            return max((series.last_end_ns(thread_id) for series in self._folded()), default=0)

    def _folded(self) -> list[Series]:
        everything = list(self._series.values())
        for series in everything:
            series.fold()
        return [series for series in everything if series.count]

    def _kept(self) -> dict[str, list[tuple[Series, Records, int]]]:
        """Per device: each series, its kept records, and how many older ones it has dropped."""
        kept: dict[str, list[tuple[Series, Records, int]]] = {}
        with lock:
            for series in self._folded():
                records = series.newest()
                kept.setdefault(series.device, []).append((series, records, series.count - records.shape[1]))
        return kept

    def _fill(self, message: DeviceStepStats, kept: list[tuple[Series, Records, int]]) -> None:
        if not kept:
            return
        records = np.concatenate([records for _, records, _ in kept], axis=1)
        owners = [series for series, records, _ in kept for _ in range(records.shape[1])]
        # The schema has no field for this, so the oldest kept record of a name says it in its label.
        notes = {series: [f"dropped={dropped}"] for series, _, dropped in kept if dropped}
        order = np.lexsort((-records[END], records[START]))
        for index, record in zip(order.tolist(), records[:, order].T.tolist(), strict=True):
            self._add_node(message, owners[index], record, notes.pop(owners[index], []))
        for thread in np.unique(records[THREAD]).tolist():
            message.thread_names[thread] = storable(thread_name(thread))

    def _add_node(
        self, message: DeviceStepStats, series: Series, record: list[int], notes: list[str]
    ) -> None:
        start, end, thread, due, failed, missed, nbytes, peak_bytes = record
        if failed:
            notes.append("error")
        if missed:
            notes.append(f"missed={missed}")
        duration = end - start
        scheduled = (due or start) + self._epoch_ns
        start += self._epoch_ns
        # Both ends are rounded, not the duration, so that nested records stay nested.
        micros = (start + duration) // 1000 - start // 1000
        node = message.node_stats.add(
            node_name=series.name,
            # TensorFlow's Timeline shows the middle part as the slice's title.
            timeline_label=f"{series.name} = {series.name}({', '.join(notes)})",
            thread_id=thread,
            all_start_micros=start // 1000,
            all_start_nanos=start,
            op_end_rel_micros=micros,
            op_end_rel_nanos=duration,
            all_end_rel_micros=micros,
            all_end_rel_nanos=duration,
            scheduled_micros=scheduled // 1000,
            scheduled_nanos=scheduled,
        )
        if nbytes or peak_bytes:
            node.memory.add(
                allocator_name=series.allocator,
                total_bytes=nbytes,
                live_bytes=nbytes,
                allocator_bytes_in_use=nbytes,
                peak_bytes=max(nbytes, peak_bytes),
            )
