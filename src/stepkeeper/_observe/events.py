"""The metrics again, for TensorBoard.

Its `EventFileWriter` would import TensorFlow where that is installed, and cannot make a file durable.
So the events go through its `RecordWriter`.
"""

import io
import logging
import re
import time
from pathlib import Path
from typing import Any

from stepkeeper._observe.metrics_file import RESERVED, Row
from stepkeeper.checkpoint._directory import sync
from stepkeeper.coordinator._log import _importing, log
from stepkeeper.stats._text import storable


class EventFile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None
        self._size = 0
        self._first_step = 0
        self._is_usable = True

    def cut(self, step: int) -> None:
        """Have TensorBoard forget the steps from `step` on."""
        self._first_step = step
        if any(self._folder.glob("*.stepkeeper")):
            self.append([])

    def append(self, rows: list[Row]) -> None:
        if not (self._is_usable and (modules := self._import())):
            return
        protos, record_writer = modules
        data = io.BytesIO()
        writer = record_writer(data)
        for event in [*(() if self._size else self._opening(protos)), *(_event(protos, row) for row in rows)]:
            writer.write(event.SerializeToString())
        self._path = self._path or self._new_path()
        self._folder.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            if file.tell() > self._size:
                file.truncate(self._size)  # what a failed write left
            file.write(data.getbuffer())
        self._size += data.tell()

    def sync(self) -> None:
        if self._path and self._path.exists():
            sync(self._path, self._folder)

    def _import(self) -> tuple[Any, Any] | None:
        try:
            with _importing:
                from tensorboard.compat.proto import event_pb2
                from tensorboard.summary.writer.record_writer import RecordWriter
        except Exception as error:
            self._is_usable = False
            if not (isinstance(error, ImportError) and (error.name or "").startswith("tensorboard")):
                log(logging.WARNING, "tensorboard cannot be imported, so it gets no metrics", error=error)
            return None
        return event_pb2, RecordWriter

    def _opening(self, protos: Any) -> list[Any]:
        # TensorBoard purges at every START but the first, so the first file needs one too.
        start = protos.SessionLog(status=protos.SessionLog.START)
        return [
            protos.Event(wall_time=time.time(), file_version="brain.Event:2"),
            protos.Event(wall_time=time.time(), step=self._first_step, session_log=start),
        ]

    def _new_path(self) -> Path:
        # Files are read in the order of their names, so ours sorts last whatever this machine's clock says.
        found = (re.match(r"events\.out\.tfevents\.([0-9]+)", path.name) for path in self._folder.glob("*"))
        stamp = max([int(time.time()), *(int(match[1]) + 1 for match in found if match)])
        return self._folder / f"events.out.tfevents.{stamp:010d}.stepkeeper"


def _event(protos: Any, row: Row) -> Any:
    event = protos.Event(step=row["step"], wall_time=row["wall_time"])
    for name, value in row.items():
        if name not in RESERVED:
            event.summary.value.add(tag=storable(name), simple_value=value)
    return event
