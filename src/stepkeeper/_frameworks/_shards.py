"""Arrays that are stored in shards, and reading any part of one from those."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._dtypes import DTYPES, aligned_array

Shape = tuple[int, ...]
# For each axis, where a shard starts. If it has gaps there, the start and length of each of its runs instead.
Offsets = tuple[int | tuple[tuple[int, int], ...], ...]


class Shard(NamedTuple):
    """Where one rank's part lies in a sharded array."""

    whole: Shape
    offsets: Offsets
    ranks: tuple[int, ...] | None = None  # that share this array, unless all do


class Part(NamedTuple):
    """A stored shard."""

    offsets: Offsets
    shape: Shape
    read: Callable[[], NDArray[Any]]


def offsets_of(axes: Sequence[Sequence[range]]) -> Offsets:
    """`axes` has the runs of indices that a shard holds along each."""
    offsets: list[Any] = []
    for runs in axes:
        if len(runs) > 1:
            offsets.append(tuple((run.start, len(run)) for run in runs))
        else:
            offsets.append(runs[0].start if runs else 0)
    return tuple(offsets)


def read_region(
    parts: Sequence[Part], dtype: str, whole: Shape, offsets: Offsets, shape: Shape
) -> NDArray[Any]:
    """Of parts that lie in the same place, the last counts. Raises LookupError if they leave gaps."""
    if not math.prod(shape):
        return np.empty(shape, DTYPES[dtype].carrier)
    by_place = {(part.offsets, part.shape): part for part in parts if math.prod(part.shape)}
    if exact := by_place.get((offsets, shape)):
        return exact.read()
    if not _make_up(list(by_place.values()), whole):
        # Release 0.1 stored only the first offset of a shard with gaps. The same layout can still take it.
        starts = tuple(runs[0].start for runs in _runs(offsets, shape))
        if same := by_place.get((starts, shape)):
            return same.read()
        raise LookupError(
            "its stored shards do not make up one whole array: resume on the ranks that saved it"
        )
    region, wanted = aligned_array(shape, DTYPES[dtype].carrier), _runs(offsets, shape)
    for part in by_place.values():
        overlaps = [
            list(_overlaps(*each)) for each in zip(wanted, _runs(part.offsets, part.shape), strict=True)
        ]
        if all(overlaps):
            stored = part.read()
            for box in itertools.product(*overlaps):
                region[tuple(to for to, _ in box)] = stored[tuple(source for _, source in box)]
    return region


def read_whole(parts: Sequence[Part], dtype: str, whole: Shape) -> NDArray[Any]:
    return read_region(parts, dtype, whole, (0,) * len(whole), whole)


def _runs(offsets: Offsets, shape: Shape) -> list[list[range]]:
    axes = [[(at, size)] if isinstance(at, int) else at for at, size in zip(offsets, shape, strict=True)]
    return [[range(start, start + length) for start, length in runs] for runs in axes]


def _make_up(parts: list[Part], whole: Shape) -> bool:
    """Whether they are the cells of a grid over the whole array, as every mesh cuts it."""
    if sum(math.prod(part.shape) for part in parts) != math.prod(whole):
        return False
    runs_by_part = [_runs(part.offsets, part.shape) for part in parts]
    for axis, size in enumerate(whole):
        edges = np.array(sorted({(run.start, run.stop) for runs in runs_by_part for run in runs[axis]}))
        if not np.array_equal([0, *edges[:, 1]], [*edges[:, 0], size]):
            return False
    return True


def _overlaps(wanted: list[range], stored: list[range]) -> Iterator[tuple[slice, slice]]:
    """The stretches that two rising lists of runs share, as places in the arrays that hold them."""
    at = stored_before = wanted_before = 0
    for want in wanted:
        while at < len(stored) and (have := stored[at]).start < want.stop:
            start, stop = max(want.start, have.start), min(want.stop, have.stop)
            if start < stop:
                to, source = wanted_before + start - want.start, stored_before + start - have.start
                yield slice(to, to + stop - start), slice(source, source + stop - start)
            if have.stop > want.stop:
                break
            at, stored_before = at + 1, stored_before + len(have)
        wanted_before += len(want)
