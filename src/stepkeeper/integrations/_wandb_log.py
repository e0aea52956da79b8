"""Reading the logs of an offline W&B run. A kill takes the records that W&B had yet to write with it."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record

# After a header of its own, a log is LevelDB's: blocks, each with whole pieces of records.
_FILE_HEADER_BYTES, _BLOCK_BYTES = 7, 32 << 10
_PIECE = struct.Struct("<IHB")  # checksum, length, kind
_WHOLE, _FIRST, _LAST = 1, 2, 4


def next_step_after(logs: list[Path]) -> int:
    """The first step that none of them has. They are in the order in which they were written."""
    for log in reversed(logs):
        size, tail, first_block = log.stat().st_size, _BLOCK_BYTES, None
        while first_block != 0:
            first_block = max(size - tail, 0) // _BLOCK_BYTES
            if steps := [each.step.num for each in history_in(log, first_block)]:
                return int(steps[-1]) + 1
            tail *= 8
    return 0


def history_in(log: Path, first_block: int = 0) -> Iterator[Any]:
    record = None
    for kind, piece in _pieces(log, first_block):
        if kind in (_WHOLE, _FIRST):
            record = piece
        elif record is not None:
            record += piece
        if kind in (_WHOLE, _LAST) and record is not None:
            if (parsed := Record.FromString(record)).HasField("history"):
                yield parsed.history
            record = None


def _pieces(log: Path, first_block: int) -> Iterator[tuple[int, bytes]]:
    with log.open("rb") as file:
        file.seek(first_block * _BLOCK_BYTES)
        at = 0 if first_block else _FILE_HEADER_BYTES
        while block := file.read(_BLOCK_BYTES):
            while at + _PIECE.size <= len(block):
                _, length, kind = _PIECE.unpack_from(block, at)
                at += _PIECE.size + length
                if kind and at <= len(block):
                    yield kind, block[at - length : at]
            at = 0
