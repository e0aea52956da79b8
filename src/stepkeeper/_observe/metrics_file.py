"""metrics.jsonl: one line of strict JSON per step, in rising order of step."""

import bisect
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from stepkeeper._scalars import Number
from stepkeeper.checkpoint._directory import sync

Row = dict[str, Any]  # "step", "wall_time", then the metrics

RESERVED = frozenset({"step", "wall_time"})

_WHOLE_LINE = re.compile(rb'\{"step": ([0-9]+), [^\0]*\}\r?\n')
_CHUNK_BYTES = 4 << 20

_strict = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def spelled(values: dict[str, Number]) -> dict[str, Number | str]:
    """JSON has no NaN or infinity. Python's `float` and JavaScript's `Number` both read these strings."""
    return {name: value if math.isfinite(value) else json.dumps(value) for name, value in values.items()}


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0  # of the lines that are known to be whole
        self._synced_size = 0

    def cut(self, step: int) -> None:
        """Drop the rows from `step` on, and a torn last line."""
        if self._path.exists():
            with self._path.open("r+b") as file:
                self._size = file.truncate(_end_of_rows_before(file, step))

    def append(self, rows: list[Row]) -> None:
        data = "".join([_line(row) for row in rows]).encode()
        with self._path.open("ab") as file:
            if file.tell() > self._size:
                file.truncate(self._size)  # what a failed write left
            self._size = min(self._size, file.tell())
            file.write(data)
        self._size += len(data)

    def sync(self) -> None:
        if self._size != self._synced_size and self._path.exists():
            sync(self._path, self._path.parent)
            self._synced_size = self._size

    def first_rows_from(self, step: int, count: int) -> list[Row]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(_end_of_rows_before(file, step))
            return _parse([file.readline() for _ in range(count)])


def read_rows(path: Path) -> Iterator[list[Row]]:
    """The whole rows of a file of any size, some thousands at a time."""
    if path.exists():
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
