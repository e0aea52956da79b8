"""Turning kept records into messages.

The numbers are laid out in protobuf's wire format with numpy, and parsed in one call. Adding each record
through protobuf's own API holds the GIL three times as long, as benchmarks/bench_stats.py shows.
"""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepkeeper._base import printable, storable

from ._series import BYTES, DUE, END, FAILED, MISSED, PEAK_BYTES, START, THREAD, Records, Series
from ._threads import thread_name
from .schema_pb2 import DeviceStepStats, NodeExecStats

_NOTES = re.compile(r"(?:dropped=(\d{1,20})(?:, )?)?(error(?:, )?)?(?:missed=(\d{1,20}))?\)")

_LENGTH_DELIMITED = 2


def label(name: str, dropped: int = 0, failed: bool = False, missed: int = 0) -> str:
    """`name = name(notes)`: TensorFlow's Timeline takes the middle part for the slice's title."""
    parts = []
    if dropped:
        parts.append(f"dropped={dropped}")
    if failed:
        parts.append("error")
    if missed:
        parts.append(f"missed={missed}")
    return f"{_label_start(name)}{', '.join(parts)})"


def notes(name: str, text: str) -> tuple[int, bool, int] | None:
    """The `dropped`, `failed` and `missed` that `label` was given, or None for another program's label."""
    head = _label_start(name)
    match = text.startswith(head) and _NOTES.fullmatch(text, len(head))
    return (int(match[1] or 0), bool(match[2]), int(match[3] or 0)) if match else None


def _label_start(name: str) -> str:
    return f"{printable(name)} = {printable(name)}("


class RecentRecords(NamedTuple):
    series: Series
    records: Records
    dropped: int


def fill(message: DeviceStepStats, recent: list[RecentRecords], epoch_ns: int) -> None:
    """Add the records to `message` in the order of their starts, an enclosing one first."""
    recent = [part for part in recent if part.records.size]
    if not recent:
        return
    records = np.concatenate([part.records for part in recent], axis=1)
    owners = np.repeat(np.arange(len(recent)), [part.records.shape[1] for part in recent])
    order = np.lexsort((-records[END], records[START]))
    records, owners = records[:, order], owners[order]

    numbers = _encode(_number_fields(records, epoch_ns))
    heads = np.array([_head(part.series.name, numbers.itemsize) for part in recent], object)
    pieces = np.stack([heads[owners], numbers.astype(object)], axis=1)
    message.MergeFromString(b"".join(pieces.ravel().tolist()))

    # The oldest kept record of a name says how many went before it.
    dropped = np.zeros_like(owners)
    dropped[np.unique(owners, return_index=True)[1]] = [part.dropped for part in recent]
    details = np.vstack([dropped, records[[FAILED, MISSED, BYTES, PEAK_BYTES]]])
    for index in np.flatnonzero(details.any(axis=0)).tolist():
        _add_details(message.node_stats[index], recent[owners[index]].series, *details[:, index].tolist())
    for thread in np.unique(records[THREAD]).tolist():
        message.thread_names[thread] = storable(thread_name(thread))


def _number_fields(records: Records, epoch_ns: int) -> dict[int, NDArray[np.int64]]:
    start, end = records[START] + epoch_ns, records[END] + epoch_ns
    scheduled = np.where(records[DUE], records[DUE] + epoch_ns, start)
    # Both ends are rounded, not the duration, so that nested records stay nested.
    micros, nanos = end // 1000 - start // 1000, end - start
    return {
        NodeExecStats.THREAD_ID_FIELD_NUMBER: records[THREAD],
        NodeExecStats.ALL_START_MICROS_FIELD_NUMBER: start // 1000,
        NodeExecStats.ALL_START_NANOS_FIELD_NUMBER: start,
        NodeExecStats.OP_END_REL_MICROS_FIELD_NUMBER: micros,
        NodeExecStats.OP_END_REL_NANOS_FIELD_NUMBER: nanos,
        NodeExecStats.ALL_END_REL_MICROS_FIELD_NUMBER: micros,
        NodeExecStats.ALL_END_REL_NANOS_FIELD_NUMBER: nanos,
        NodeExecStats.SCHEDULED_MICROS_FIELD_NUMBER: scheduled // 1000,
        NodeExecStats.SCHEDULED_NANOS_FIELD_NUMBER: scheduled,
    }


def _encode(fields: dict[int, NDArray[np.int64]]) -> NDArray[np.void]:
    """Each record's fields as bytes. A varint may be padded, so all records get one length."""
    columns: list[NDArray[Any]] = []
    for number, signed in fields.items():
        values = signed.astype(np.uint64)
        columns += [np.full(len(values), byte, np.uint8) for byte in _varint(number << 3)]
        for _ in _varint(int(values.max())):
            columns.append(values.astype(np.uint8) | 0x80)
            values >>= np.uint64(7)
        columns[-1] &= 0x7F
    return np.ascontiguousarray(np.array(columns).T).view(f"V{len(columns)}").ravel()


def _head(name: str, numbers_size: int) -> bytes:
    """What goes before a record's numbers: its tag and length as a `node_stats`, and its texts."""
    texts = NodeExecStats(node_name=name, timeline_label=label(name)).SerializeToString()
    tag = DeviceStepStats.NODE_STATS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED
    return _varint(tag) + _varint(len(texts) + numbers_size) + texts


def _varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _add_details(
    node: NodeExecStats, series: Series, dropped: int, failed: int, missed: int, nbytes: int, peak_bytes: int
) -> None:
    node.timeline_label = label(series.name, dropped, bool(failed), missed)
    if nbytes or peak_bytes:
        memory = node.memory.add(allocator_name=series.allocator, peak_bytes=max(nbytes, peak_bytes))
        memory.total_bytes = memory.live_bytes = memory.allocator_bytes_in_use = nbytes
