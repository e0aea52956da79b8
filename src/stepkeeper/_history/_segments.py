"""The metrics of a run in a bucket, where no object can be appended to: a series of small files.

A segment is named for its attempt and its first step, and outdates all earlier rows from that step on.
So nothing that a replaced writer still sends can change what the series says.
"""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stepkeeper._base import sync

from ._folder import RunFolder
from ._metrics_file import MetricsFile, Row, parse_block, read_blocks

_NAME = re.compile(r"attempt-([0-9]+)-from-([0-9]+)\.jsonl")
# An empty file: metrics.jsonl has all that the segments up to this attempt had.
_JOINED = "joined-attempt-"


class _Segment(NamedTuple):
    attempt: int
    first_step: int
    path: Path
    below: float = math.inf  # its rows count up to this step


def read_metrics(folder: RunFolder, since: int = 0) -> Iterator[list[Row]]:
    """The rows of a run of any kind from the step `since` on, some thousands at a time."""
    return itertools.starmap(_rows_below, read_segment_blocks(folder, since))


def read_segment_blocks(folder: RunFolder, since: int = 0) -> Iterator[tuple[bytes, float]]:
    """`read_metrics` as text. Each block comes with the step from which its rows are outdated."""
    segments = [each for each in _valid_segments(folder) if each.below > since]
    folder.fetch(*(each.path for each in segments))
    for segment in segments:
        for block in read_blocks(segment.path, since):
            yield block, segment.below


def join_segments(folder: RunFolder, since: int) -> None:
    """Have metrics.jsonl hold the rows from step `since` on. In a folder, it then holds all of them."""
    if not (everything := _all_segments(folder)) and not folder.is_remote:
        return
    needed = [each for each in _valid_segments(folder) if each.below > since or not folder.is_remote]
    folder.fetch(*(each.path for each in needed))
    file = MetricsFile(folder.metrics)
    for segment in needed:
        if segment.path != folder.metrics:
            file.cut(segment.first_step)
            for block in read_blocks(segment.path):
                if rows := _rows_below(block, segment.below):
                    file.append(rows)
    if not folder.is_remote:
        file.sync()
        # The segments may come back, from a bucket that this folder is synced with.
        (folder.stats / f"{_JOINED}{everything[-1].attempt}").touch()
        sync(folder.stats)
        for segment in everything:
            segment.path.unlink()
        if not any(folder.segments.iterdir()):
            folder.segments.rmdir()


def attempts_with_segments(folder: RunFolder) -> set[int]:
    return {each.attempt for each in _all_segments(folder)}


class SegmentWriter:
    """A log that begins a new file whenever the last has reached the folder's `piece_bytes`."""

    def __init__(self, folder: RunFolder, attempt: int) -> None:
        self._folder, self._attempt = folder, attempt

    def cut(self, step: int) -> None:
        """The new segment's name would do. The rest is for those who read the files with their own tools."""
        self._begin(step)
        valid = {each.path: each for each in _valid_segments(self._folder)}
        for segment in _all_segments(self._folder):
            if segment.path not in valid:
                self._folder.remove(segment.path)
            elif valid[segment.path].below == step and segment.path.exists():
                MetricsFile(segment.path).cut(step)

    def append(self, rows: list[Row]) -> None:
        if self._path.stat().st_size >= self._folder.piece_bytes:
            self._begin(rows[0]["step"])
        self._file.append(rows)

    def sync(self) -> None:
        """The folder sends the files."""

    def _begin(self, step: int) -> None:
        self._folder.segments.mkdir(exist_ok=True)
        path = self._folder.segments / f"attempt-{self._attempt:06d}-from-{step:012d}.jsonl"
        path.touch()
        self._path, self._file = path, MetricsFile(path)
        self._file.cut(step)


def _all_segments(folder: RunFolder) -> list[_Segment]:
    named = ((_NAME.fullmatch(path.name), path) for path in folder.files_in(folder.segments))
    return sorted(_Segment(int(match[1]), int(match[2]), path) for match, path in named if match)


def _valid_segments(folder: RunFolder) -> list[_Segment]:
    """Those with rows that count, in order. The first may be metrics.jsonl."""
    markers = (path.name.removeprefix(_JOINED) for path in folder.stats.glob(f"{_JOINED}*"))
    joined = max((int(number) for number in markers if number.isdecimal()), default=0)
    later = [each for each in _all_segments(folder) if each.attempt > joined]
    valid, below = [], math.inf
    for segment in reversed([_Segment(0, 0, folder.metrics), *later]):
        if segment.first_step < below:
            valid.append(segment._replace(below=below))
            below = segment.first_step
    return valid[::-1]


def _rows_below(block: bytes, below: float) -> list[Row]:
    return [row for row in parse_block(block) if row["step"] < below]
