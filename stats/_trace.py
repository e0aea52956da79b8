"""`StepStats` as a Chrome trace, the JSON that Perfetto opens."""

import heapq
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._messages import notes
from .schema_pb2 import DeviceStepStats, StepStats

Column = NDArray[np.int64]

# Times in a damaged file are cut to this, so that a start plus a duration fits in 64 bits.
_MAX_NS = 2**62 - 1
# Records are read and formatted this many at a time, while they are in the processor's cache.
_CHUNK = 2048

_kind = attrgetter("node_name", "timeline_label")


def to_trace(step_stats: StepStats) -> bytes:
    """A process per device, a track per thread, and more tracks for records that overlap without nesting."""
    devices = [_Device(device) for device in step_stats.dev_stats if device.node_stats]
    # Viewers read times as doubles, which cannot hold the nanoseconds of a Unix time.
    base = min((int(device.start.min()) for device in devices), default=0)
    ids = itertools.count(1)  # one sequence: Perfetto takes a thread with a process's id for its main one
    events = b",\n".join([event for device in devices for event in device.events(base, ids)])
    return b'{"displayTimeUnit":"ns","baseTimeNanoseconds":%d,"traceEvents":[\n%s\n]}\n' % (base, events)


class _Device:
    """One device's records as columns, sorted by thread and start, an enclosing record first."""

    def __init__(self, message: DeviceStepStats) -> None:
        self._message = message
        # Each distinct name and label is numbered, so that its text is escaped once.
        self._kinds: dict[tuple[str, str], int] = defaultdict(itertools.count().__next__)
        nodes = message.node_stats
        columns = np.hstack([self._read(nodes[at : at + _CHUNK]) for at in range(0, len(nodes), _CHUNK)])
        _, thread, start, duration = columns
        self.kind, self.thread, self.start, self.duration = columns[:, np.lexsort((-duration, start, thread))]

    def events(self, base: int, ids: Iterator[int]) -> Iterator[bytes]:
        pid = next(ids)
        yield _json(ph="M", name="process_name", pid=pid, args={"name": self._message.device})
        yield from self._dropped_notices(pid, base)
        templates = np.array([_template(name, label, pid) for name, label in self._kinds], object)
        start, tid = self.start - base, np.empty_like(self.start)
        for rows, name in self._tracks():
            tid[rows] = track = next(ids)
            yield _json(ph="M", name="thread_name", pid=pid, tid=track, args={"name": name})
        numbers = np.stack([tid, *divmod(start, 1000), *divmod(self.duration, 1000)], axis=1)
        for at in range(0, len(numbers), _CHUNK):
            template = b",\n".join(templates[self.kind[at : at + _CHUNK]].tolist())
            yield template % tuple(numbers[at : at + _CHUNK].ravel().tolist())

    def _read(self, nodes: list[Any]) -> Column:
        def column(field: str) -> Column:
            return np.fromiter(map(attrgetter(field), nodes), np.int64, len(nodes))

        kind = np.fromiter(map(self._kinds.__getitem__, map(_kind, nodes)), np.int64, len(nodes))
        times = np.array([column("all_start_nanos"), column("all_end_rel_nanos")])
        if not times[0].all():  # older versions of TensorFlow, and its GPU tracer, write only micros
            micros = np.array([column("all_start_micros"), column("all_end_rel_micros")])
            times = np.where(times[0], times, micros.clip(0, _MAX_NS // 1000) * 1000)
        return np.vstack([kind, column("thread_id"), times.clip(0, _MAX_NS)])

    def _tracks(self) -> Iterator[tuple[NDArray[np.intp], str]]:
        """The rows and the name of each track."""
        for thread, rows in _groups(self.thread):
            name = self._message.thread_names.get(thread) or f"thread {thread}"
            start = self.start[rows]
            for lane, part in _groups(_lanes(start, start + self.duration[rows])):
                yield rows[part], f"{name} ({lane + 1})" if lane else name

    def _dropped_notices(self, pid: int, base: int) -> Iterator[bytes]:
        for (name, label), kind in self._kinds.items():
            if (found := notes(name, label)) and (dropped := found[0]):
                first = int(self.start[self.kind == kind].min())
                text = f"{name}: {dropped:,} older {'record was' if dropped == 1 else 'records were'} dropped"
                yield _json(ph="i", s="p", name=text, pid=pid, ts=(first - base) / 1000)


def _groups(keys: Column) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Each distinct key, with the positions that hold it."""
    order = keys.argsort(kind="stable")
    for rows in np.split(order, np.diff(keys[order]).nonzero()[0] + 1):
        yield int(keys[rows[0]]), rows


def _lanes(starts: Column, ends: Column) -> Column:
    """A lane for each sorted record, such that no two in one lane partly overlap: Perfetto drops those."""
    lanes = np.zeros_like(starts)
    if (starts[1:] >= ends[:-1]).all():
        return lanes
    limit = 2 * _MAX_NS + 1  # the end of the innermost record that is open in lane 0
    outer_limits: list[int] = []
    extra: list[tuple[int, int]] = []  # a heap of the other lanes, by when they are free
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        while limit <= start:
            limit = outer_limits.pop()
        if end <= limit:
            outer_limits.append(limit)
            limit = end
        else:
            lane = len(extra) + 1
            if extra and extra[0][0] <= start:
                lane = heapq.heappop(extra)[1]
            lanes[index] = lane
            heapq.heappush(extra, (end, lane))
    return lanes


def _template(name: str, label: str, pid: int) -> bytes:
    """The event for a record, with its track, start and duration left to fill in."""
    args: dict[str, object] = {"label": label}
    if found := notes(name, label):
        args = dict(zip(("older_dropped", "error", "missed"), found, strict=True))
    args = {key: value for key, value in args.items() if value}
    fixed = _json(ph="X", name=name, pid=pid, **({"args": args} if args else {}))
    return fixed[:-1].replace(b"%", b"%%") + b',"tid":%d,"ts":%d.%03d,"dur":%d.%03d}'


def _json(**event: object) -> bytes:
    return json.dumps(event, separators=(",", ":"), ensure_ascii=False).encode()
