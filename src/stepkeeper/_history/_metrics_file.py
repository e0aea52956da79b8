"""metrics.jsonl: one line of strict JSON per step, in rising order of step.

An editor may have saved it since, with other line ends, blanks or a byte-order mark. It reads the same.
"""

import bisect
import codecs
import itertools
import json
import math
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from stepkeeper._base import log, sync
from stepkeeper._frameworks import Number

Row = dict[str, Any]  # "step", "wall_time", then the metrics

RESERVED = frozenset({"step", "wall_time"})

_WHOLE_LINE = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{ *"step" *: *([0-9]+) *,[^\0]*\}\s*')
_START = b'{"step":0,"wall_time":'
_CHUNK_BYTES = 1 << 18
_PROBE_BYTES = 1 << 13
_SPELLINGS = ("NaN", "Infinity", "-Infinity")

_strict = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def spelled(values: dict[str, Number]) -> dict[str, Number | str]:
    """JSON has no NaN or infinity. Python's `float` and JavaScript's `Number` both read these strings."""
    return {name: value if math.isfinite(value) else json.dumps(value) for name, value in values.items()}


def unspelled(values: dict[str, Any]) -> dict[str, Number]:
    """Undoes `spelled`. What an edit has left that is no number is passed over."""
    numbers = {name: float(value) if value in _SPELLINGS else value for name, value in values.items()}
    return {name: value for name, value in numbers.items() if isinstance(value, int | float)}


class MetricsFile:
    """A file of this name that another program began is left alone, or set aside once there is a row."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_ours = False
        self._torn_at: int | None = None  # where a write that failed began
        self._is_synced = True

    def cut(self, step: int) -> None:
        """Drop the rows from `step` on, and a torn last line. Any other line stays."""
        self._is_ours = is_our_metrics_file(self._path)
        if self._is_ours:
            with self._path.open("r+b") as file:
                end = _end_of_rows_before(file, step)
                kept = [line for line in _lines_from(file, end) if _outlives_cut(line, step)]
                file.seek(end)
                file.writelines(kept)
                file.truncate()
            self._is_synced = False

    def append(self, rows: list[Row]) -> None:
        data = "".join([_line(row) for row in rows]).encode()
        if not self._is_ours and self._path.exists():
            moved = self._path.rename(self._path.with_stem(f"other-{self._path.stem}-{time.time_ns():x}"))
            log.warning(f"another program wrote {self._path}; it is now {moved.name}")
        self._is_ours, self._is_synced = True, False
        with self._path.open("ab") as file:
            if self._torn_at is None or self._torn_at >= file.tell():
                self._torn_at = file.tell()
            else:
                file.truncate(self._torn_at)
            file.write(data if self._ends_a_line(self._torn_at) else b"\n" + data)
        self._torn_at = None

    def _ends_a_line(self, offset: int) -> bool:
        with self._path.open("rb") as file:
            file.seek(max(offset - 1, 0))
            return offset == 0 or file.read(1) in b"\r\n"

    def sync(self) -> None:
        if not self._is_synced:
            sync(self._path, self._path.parent)
            self._is_synced = True

    def first_rows_from(self, step: int, count: int) -> list[Row]:
        if not is_our_metrics_file(self._path):
            return []
        with self._path.open("rb") as file:
            lines = filter(bytes.strip, _lines_from(file, _end_of_rows_before(file, step)))
            return _parse(list(itertools.islice(lines, count)))


def is_our_metrics_file(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        head = file.read(_PROBE_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    # A power cut can leave a run of zeros. Single ones are UTF-16, which we could not append to.
    start = re.sub(rb"[0-9]+", b"0", head[:64].replace(b" ", b"").partition(b"\0\0")[0].rstrip(b"\0"))
    return start.startswith(_START) or _START.startswith(start)  # the first line may be torn too


def copy_rows_from(path: Path, step: int, target: Path) -> bool:
    """Durably. Return whether there were any."""
    if not is_our_metrics_file(path):
        return False
    with path.open("rb") as file:
        if file.seek(_end_of_rows_before(file, step)) == path.stat().st_size:
            return False
        with target.open("xb") as copy:
            shutil.copyfileobj(file, copy)
    sync(target, target.parent)
    return True


def read_blocks(path: Path, since: int = 0) -> Iterator[bytes]:
    """The lines of a file of any size from the step `since` on, some thousands at a time."""
    if is_our_metrics_file(path):
        with path.open("rb") as file:
            file.seek(_end_of_rows_before(file, since) if since else 0)
            yield from _blocks(file, _CHUNK_BYTES)


def parse_block(block: bytes) -> list[Row]:
    """Its whole rows."""
    return _parse(list(filter(bytes.strip, block.splitlines())))


def _line(row: Row) -> str:
    try:
        return _strict(row) + "\n"
    except ValueError:
        return _strict(spelled(row)) + "\n"


def _parse(lines: list[bytes]) -> list[Row]:
    try:
        rows = json.loads(b"[%s]" % b",".join(lines).removeprefix(codecs.BOM_UTF8))
    except ValueError:
        half = len(lines) // 2
        return _parse(lines[:half]) + _parse(lines[half:]) if half else []
    return [row for row in rows if type(row) is dict and type(row.get("step")) is int]


def _blocks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """From here on, cut only where a line ends: after LF, CRLF or CR alone."""
    rest = b""
    while data := file.read(max(size, len(rest))):
        data = rest + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r", -_PROBE_BYTES, -1)) + 1  # a last CR may be half a CRLF
        rest = data[end:]
        yield data[:end]
    yield rest


def _lines_from(file: BinaryIO, offset: int) -> Iterator[bytes]:
    file.seek(offset)
    return (line for block in _blocks(file, _PROBE_BYTES) for line in block.splitlines(keepends=True))


def _outlives_cut(line: bytes, step: int) -> bool:
    """For a line past the last row before `step`. An edit may have left an earlier row or a note there."""
    if row := _WHOLE_LINE.fullmatch(line):
        return int(row[1]) < step
    if rows := _parse([line]):
        return bool(rows[0]["step"] < step)
    start = line.removeprefix(codecs.BOM_UTF8).strip()[: len(b'{"step"')]
    is_torn = b"\0" in line or (b'{"step"'.startswith(start) and b"}" not in line)
    return not is_torn


def _end_of_rows_before(file: BinaryIO, step: int) -> int:
    def next_row(offset: int) -> tuple[int, int]:
        """The step of the first whole row that begins at `offset` or later, and where its line ends."""
        end = max(offset - 1, 0)
        for number, line in enumerate(_lines_from(file, end)):
            end += len(line)
            if (number or not offset) and (row := _WHOLE_LINE.fullmatch(line)):
                return int(row[1]), end
        return step, end

    size = file.seek(0, os.SEEK_END)
    after_its_start = bisect.bisect_left(range(size), step, key=lambda offset: next_row(offset)[0])
    return next_row(after_its_start - 1)[1] if after_its_start else 0
