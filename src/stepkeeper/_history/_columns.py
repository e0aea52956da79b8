"""A run's metrics as arrays, for a reader of them all. A dict for each row would take most of the time."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from ._folder import RunFolder
from ._metrics_file import RESERVED, Row, parse_block
from ._segments import read_segment_blocks

# With more names than this, most rows lack most of them, and dicts are the quicker.
_MOST_FIELDS = 256
# Stands for a metric that a row lacks: a NaN whose bits no text gives.
_ABSENT_BITS = 0x7FF8_0000_0000_0001
_ABSENT = np.uint64(_ABSENT_BITS).view(np.float64).item()

Column = tuple[NDArray[np.int64], NDArray[np.float64]]  # steps, and a metric's value at each


class Columns(NamedTuple):
    """Some thousands of rows."""

    names: list[str]
    column: Callable[[str], Column]  # raises ValueError, TypeError or OverflowError for what is no number


def read_columns(folder: RunFolder) -> Iterator[Columns]:
    """Rows are read as dicts until their names are known, and again wherever one has a surprise."""
    names: dict[str, None] = {}
    decoder = None
    for block, below in read_segment_blocks(folder):
        try:
            records = decoder.decode_lines(block) if decoder else None
        except msgspec.DecodeError, UnicodeError:
            records = None
        if records is not None:
            yield _of_records(records, list(names), below)
            continue
        rows = [row for row in parse_block(block) if row["step"] < below]
        shapes = dict.fromkeys(map(tuple, rows))
        found = dict.fromkeys(name for shape in shapes for name in shape if name not in RESERVED)
        yield _of_rows(rows, list(found))
        if not (decoder and found.keys() <= names.keys()) and len(names) <= _MOST_FIELDS:
            names |= found
            decoder = _decoder_for(list(names))


def _decoder_for(names: list[str]) -> msgspec.json.Decoder[Any] | None:
    fields = [(_field(at), float, msgspec.field(default=_ABSENT, name=name)) for at, name in enumerate(names)]
    try:
        record = msgspec.defstruct(
            "Record", [("step", int), ("wall_time", float), *fields], forbid_unknown_fields=True, gc=False
        )
    except ValueError:  # a name has a quote in it, say
        return None
    # Not strict, so that "NaN" and "Infinity" are read as numbers.
    return msgspec.json.Decoder(record, strict=False) if len(names) <= _MOST_FIELDS else None


def _field(number: int) -> str:
    return f"metric_{number}"


def _of_records(records: list[Any], names: list[str], below: float) -> Columns:
    def array(field: str, dtype: type) -> NDArray[Any]:
        return np.fromiter(map(operator.attrgetter(field), records), dtype, len(records))

    def column(name: str) -> Column:
        values = array(_field(names.index(name)), np.float64)
        counts = (values.view(np.uint64) != _ABSENT_BITS) & (steps < below)
        return (steps, values) if counts.all() else (steps[counts], values[counts])

    steps = array("step", np.int64)
    return Columns(names, column)


def _of_rows(rows: list[Row], names: list[str]) -> Columns:
    def column(name: str) -> Column:
        having = [row for row in rows if name in row]
        steps = np.fromiter([row["step"] for row in having], np.int64)
        return steps, np.fromiter([row[name] for row in having], np.float64)

    return Columns(names, column)
