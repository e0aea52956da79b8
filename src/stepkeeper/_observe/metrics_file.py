"""metrics.jsonl: one line of strict JSON per step, in rising order of step."""

import bisect
import itertools
import json
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from stepkeeper._scalars import Number
from stepkeeper.checkpoint._directory import sync
from stepkeeper.coordinator._log import log

Row = dict[str, Any]  # "step", "wall_time", then the metrics

RESERVED = frozenset({"step", "wall_time"})

_WHOLE_LINE = re.compile(rb'\{"step": ([0-9]+), [^\0]*\}\r?\n')
_START = b'{"step": 0, "wall_time": '
_CHUNK_BYTES = 4 << 20

_strict = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def spelled(values: dict[str, Number]) -> dict[str, Number | str]:
    """JSON has no NaN or infinity. Python's `float` and JavaScript's `Number` both read these strings."""
    return {name: value if math.isfinite(value) else json.dumps(value) for name, value in values.items()}


class MetricsFile:
    """A file of this name that another program began is left alone, or set aside once there is a row."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_ours = False
        self._torn_at: int | None = None  # where a write that failed began
        self._is_synced = True

    def cut(self, step: int) -> None:
        """Drop the rows from `step` on, and a torn last line."""
        self._is_ours = is_ours(self._path)
        if self._is_ours:
            with self._path.open("r+b") as file:
                file.truncate(_end_of_rows_before(file, step))
            self._is_synced = False

    def append(self, rows: list[Row]) -> None:
        data = "".join([_line(row) for row in rows]).encode()
        if not self._is_ours and self._path.exists():
            aside = self._path.rename(self._path.with_stem(f"other-{self._path.stem}-{time.time_ns():x}"))
            log(logging.WARNING, f"another program wrote {self._path}; it is now {aside.name}")
        self._is_ours, self._is_synced = True, False
        with self._path.open("ab") as file:
            if self._torn_at is None or self._torn_at >= file.tell():
                self._torn_at = file.tell()
            else:
                file.truncate(self._torn_at)
            file.write(data)
        self._torn_at = None

    def sync(self) -> None:
        if not self._is_synced:
            sync(self._path, self._path.parent)
            self._is_synced = True

    def first_rows_from(self, step: int, count: int) -> list[Row]:
        if not is_ours(self._path):
            return []
        with self._path.open("rb") as file:
            file.seek(_end_of_rows_before(file, step))
            return _parse(list(itertools.islice(file, count)))


def is_ours(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        start = re.sub(rb"[0-9]+", b"0", file.read(64).partition(b"\0")[0])
    return start.startswith(_START) or _START.startswith(start)  # the first line may be torn too


def copy_rows_from(path: Path, step: int, target: Path) -> bool:
    """Durably. Return whether there were any."""
    if not is_ours(path):
        return False
    with path.open("rb") as file:
        if file.seek(_end_of_rows_before(file, step)) == path.stat().st_size:
            return False
        with target.open("xb") as copy:
            shutil.copyfileobj(file, copy)
    sync(target, target.parent)
    return True


def read_rows(path: Path) -> Iterator[list[Row]]:
    """The whole rows of a file of any size, some thousands at a time."""
    if is_ours(path):
        with path.open("rb") as file:
            while lines := file.readlines(_CHUNK_BYTES):
                yield _parse(lines)


def _line(row: Row) -> str:
    try:
        return _strict(row) + "\n"
    except ValueError:
        return _strict(spelled(row)) + "\n"


def _parse(lines: list[bytes]) -> list[Row]:
    try:
        rows = json.loads(b"[%s]" % b",".join(lines))
    except ValueError:
        half = len(lines) // 2
        return _parse(lines[:half]) + _parse(lines[half:]) if half else []
    return [row for row in rows if type(row) is dict and type(row.get("step")) is int]


def _end_of_rows_before(file: BinaryIO, step: int) -> int:
    def step_of_next_row(offset: int) -> int:
        file.seek(max(offset - 1, 0))
        if offset:
            file.readline()
        rows = filter(None, map(_WHOLE_LINE.fullmatch, iter(file.readline, b"")))
        return next((int(row[1]) for row in rows), step)

    after_its_start = bisect.bisect_left(range(file.seek(0, os.SEEK_END)), step, key=step_of_next_row)
    if after_its_start:
        step_of_next_row(after_its_start - 1)
    return file.tell() if after_its_start else 0
