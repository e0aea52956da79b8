"""The metrics again, for TensorBoard.

Its `EventFileWriter` would import TensorFlow where that is installed, and cannot make a file durable.
Its `RecordWriter` is slow to import, and works its checksums out in Python. So only its messages are used.
"""

import bisect
import os
import re
import struct
import time
from array import array
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from stepkeeper._base import import_lock, log, storable, sync

from ._folder import RunFolder
from ._metrics_file import RESERVED, Row

# A record is its length and a checksum of that, the event, and another checksum.
_HEAD_BYTES, _TAIL_BYTES = 12, 4


def own_files(folder: RunFolder) -> list[Path]:
    return [
        path for path in folder.files_in(folder.tensorboard) if path.match("events.out.tfevents.*.stepkeeper")
    ]


class EventFile:
    def __init__(self, run: RunFolder) -> None:
        self._run, self._folder = run, run.tensorboard
        self._path: Path | None = None
        self._size = 0
        self._first_step = 0
        self._is_usable = True

    def cut(self, step: int) -> None:
        """Remove the steps from `step` on: TensorBoard's default loader ignores a request to purge them."""
        self._first_step = step
        if not ((paths := own_files(self._run)) and (protos := self._import())):
            return
        for path in reversed(paths):
            self._run.fetch(path)
            if path.exists() and _cut_file(path, step, protos):
                break  # the older ones were cut when this one began
            self._run.remove(path)
        self.append([])

    def append(self, rows: list[Row]) -> None:
        if not (self._is_usable and (protos := self._import())):
            return
        if rows and self._size >= self._run.piece_bytes:
            self._path, self._size, self._first_step = None, 0, rows[0]["step"]
        events = [*(() if self._size else self._opening(protos)), *(_event(protos, row) for row in rows)]
        data = b"".join(_record(event.SerializeToString()) for event in events)
        self._path = self._path or self._new_path()
        self._folder.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            if file.tell() > self._size:
                file.truncate(self._size)  # what a failed write left
            file.write(data)
        self._size += len(data)

    def sync(self) -> None:
        if self._path and self._path.exists():
            sync(self._path, self._folder)

    def _import(self) -> Any:
        try:
            with import_lock:
                from tensorboard.compat.proto import event_pb2
        except Exception as error:
            self._is_usable = False
            if not (isinstance(error, ImportError) and (error.name or "").startswith("tensorboard")):
                log.warning("tensorboard cannot be imported, so it gets no metrics", error=error)
            return None
        return event_pb2

    def _opening(self, protos: Any) -> list[Any]:
        # TensorBoard's Python loader purges at every START but the first, so the first file needs one too.
        start = protos.SessionLog(status=protos.SessionLog.START)
        version = protos.Event(wall_time=time.time(), file_version="brain.Event:2")
        return [version, protos.Event(wall_time=time.time(), step=self._first_step, session_log=start)]

    def _new_path(self) -> Path:
        # Files are read in the order of their names, so ours sorts last whatever this machine's clock says.
        found = (
            re.match(r"events\.out\.tfevents\.([0-9]+)", path.name)
            for path in self._run.files_in(self._folder)
        )
        stamp = max([int(time.time()), *(int(match[1]) + 1 for match in found if match)])
        return self._folder / f"events.out.tfevents.{stamp:010d}.stepkeeper"


def _record(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as the TFRecord format asks."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _cut_file(path: Path, step: int, protos: Any) -> bool:
    """Keep the whole events before `step`. Return whether there is any besides the file's version."""

    def step_at(index: int) -> int:
        file.seek(starts[index] + _HEAD_BYTES)
        data = file.read(starts[index + 1] - starts[index] - _HEAD_BYTES - _TAIL_BYTES)
        try:
            return int(protos.Event.FromString(data).step)
        except DecodeError:
            return step

    with path.open("r+b") as file:
        starts, size = array("q", [0]), file.seek(0, os.SEEK_END)
        while True:
            file.seek(starts[-1])
            length = int.from_bytes(file.read(8), "little")
            if not length or (end := starts[-1] + _HEAD_BYTES + length + _TAIL_BYTES) > size:
                break
            starts.append(end)
        count = bisect.bisect_left(range(len(starts) - 1), step, key=step_at)
        file.truncate(starts[count])
    sync(path)
    return count > 1


def _event(protos: Any, row: Row) -> Any:
    event = protos.Event(step=row["step"], wall_time=row["wall_time"])
    for name, value in row.items():
        if name not in RESERVED:
            event.summary.value.add(tag=storable(name), simple_value=value)
    return event
