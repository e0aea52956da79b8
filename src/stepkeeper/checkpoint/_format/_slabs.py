"""Reading a stored array a few rows at a time, verified, however many files its shards lie in."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepkeeper._frameworks import DTYPES, Bytes, Part, nbytes_of, read_region

from ._arrays import StoredArray, offsets_in
from ._files import CHUNK_BYTES, CheckpointFiles
from ._manifest import File
from ._tensor_file import read_chunks

SLAB_BYTES = 16 << 20


class SlabReader:
    def __init__(self, files: CheckpointFiles) -> None:
        self._files = files
        self._starts = functools.cache(_starts_in)
        # By file, the number and the bytes of the chunk that the last read ended in, and the next begins in.
        self._last: dict[File, tuple[int, Bytes]] = {}

    def slabs(self, array: StoredArray) -> Iterator[NDArray[Any]]:
        """Their bytes make up the whole array's. Raises LookupError if shards are missing."""
        file = array.listings[-1].file
        if not array.is_sharded:
            start = self._starts(file)[array.key]
            end = start + nbytes_of(array.dtype, array.shape)
            yield from (
                self._read(file, at, min(at + SLAB_BYTES, end)) for at in range(start, end, SLAB_BYTES)
            )
        elif not array.shape:
            holders = [each for each in array.listings if not each.row[2]]  # a rank outside the mesh has none
            yield self._rows(*holders[-1], 0, 1)
        elif math.prod(array.shape):
            yield from self._joined(array)

    def _joined(self, array: StoredArray) -> Iterator[NDArray[Any]]:
        length, rest = array.shape[0], array.shape[1:]
        count = max(SLAB_BYTES // nbytes_of(array.dtype, rest), 1)
        for first in range(0, length, count):
            rows = range(first, min(first + count, length))
            parts = [part for file, row in array.listings for part in self._parts_within(rows, file, row)]
            shape = (len(rows), *rest)
            yield read_region(parts, array.dtype, shape, (0,) * len(shape), shape)

    def _parts_within(self, rows: range, file: File, row: Any) -> Iterator[Part]:
        """What a shard has of these rows of the whole array, placed as if they were all of it."""
        if not math.prod(row[2]):
            return
        first_axis, *other_axes = offsets_in(row)
        before = 0
        for start, length in [(first_axis, row[2][0])] if isinstance(first_axis, int) else first_axis:
            low, high = max(start, rows.start), min(start + length, rows.stop)
            if low < high:
                read = functools.partial(self._rows, file, row, before + low - start, high - low)
                yield Part((low - rows.start, *other_axes), (high - low, *row[2][1:]), read)
            before += length

    def _rows(self, file: File, row: Any, first: int, count: int) -> NDArray[Any]:
        key, dtype, (_, *rest) = row[0], row[1], row[2] or [1]
        row_bytes = nbytes_of(dtype, tuple(rest))
        start = self._starts(file)[key] + first * row_bytes
        data = self._read(file, start, start + count * row_bytes)
        return np.ndarray((count, *rest), DTYPES[dtype].carrier, data)

    def _read(self, file: File, start: int, end: int) -> Bytes:
        first, last = start // CHUNK_BYTES, (end - 1) // CHUNK_BYTES
        number, kept = self._last.get(file, (-1, None))
        if kept is not None and number == first == last:
            return kept[start % CHUNK_BYTES :][: end - start]
        data = np.empty(min((last + 1) * CHUNK_BYTES, file.size) - first * CHUNK_BYTES, np.uint8)
        known = 0
        if kept is not None and number == first:
            data[:CHUNK_BYTES], known = kept, 1
        read_chunks(self._files, file, first + known, data[known * CHUNK_BYTES :])
        self._last[file] = last, data[(last - first) * CHUNK_BYTES :].copy()
        for stale in list(itertools.islice(self._last, max(len(self._last) - SLAB_BYTES // CHUNK_BYTES, 0))):
            del self._last[stale]
        return data[start % CHUNK_BYTES :][: end - start]


def _starts_in(file: File) -> dict[str, int]:
    return {row[0]: start for row, (start, _) in zip(file.arrays, file.spans(), strict=True)}
