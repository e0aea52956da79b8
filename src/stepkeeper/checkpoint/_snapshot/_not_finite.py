"""Finding the arrays of a snapshot that hold NaN or infinity, at the speed of memory.

The bits are compared as integers, so one method serves every float format and needs no temporary arrays.
"""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepkeeper._frameworks import Bytes, named_dtype

from ._arena import Layout, Region

# The worst that an array holds.
FINITE, INFINITY, NAN = range(3)


class Format(NamedTuple):
    """A float format, by the bits of its values without their sign."""

    nbytes: int  # of one value, or of one part of a complex value
    infinity: int  # the least that is not finite
    nan: int  # the least that is NaN


def _ieee(nbytes: int, infinity: int) -> Format:
    return Format(nbytes, infinity, infinity + 1)


_FORMATS = {
    **dict.fromkeys(["float64", "complex128"], _ieee(8, 0x7FF0 << 48)),
    **dict.fromkeys(["float32", "complex64"], _ieee(4, 0x7F80 << 16)),
    **dict.fromkeys(["float16", "complex32"], _ieee(2, 0x7C00)),
    **dict.fromkeys(["bfloat16", "bcomplex32"], _ieee(2, 0x7F80)),
    "float8_e5m2": _ieee(1, 0x7C),
    "float8_e4m3": _ieee(1, 0x78),
    "float8_e3m4": _ieee(1, 0x70),
    "float8_e4m3fn": Format(1, 0x7F, 0x7F),
}


class _Run(NamedTuple):
    """Arrays of one element type that lie end to end."""

    element: str
    first: int  # the place of the first of them in the layout's order
    starts: NDArray[np.intp]  # in bytes, from the start of the region
    end: int


# The runs are cached, because grouping thousands of arrays would hold the GIL.
_runs: weakref.WeakKeyDictionary[Layout, list[_Run]] = weakref.WeakKeyDictionary()


def scan(region: Region) -> Iterator[tuple[str, str, int]]:
    """The key, the element type and the worst value of each array in `region` that is not all finite."""
    layout = region.layout
    if layout not in _runs:
        _runs[layout] = list(_runs_of(layout))
    for element, first, starts, end in _runs[layout]:
        worst = worst_values(region.memory[starts[0] : end], starts - starts[0], element)
        for index in np.flatnonzero(worst):
            leaf = layout.leaves[layout.order[first + index]]
            # A lone infinite number is a bound, such as the best loss before any was measured.
            is_single = leaf.shape == () or (leaf.dtype != element and len(leaf.shape) == 1)
            if worst[index] == NAN or not is_single:
                yield leaf.key, element, int(worst[index])


def worst_values(memory: Bytes, starts: NDArray[np.intp], element: str) -> NDArray[Any]:
    """The worst value of each array in `memory`. They begin at the bytes `starts`, and none is empty."""
    if element in _FORMATS:
        nbytes, infinity, nan = _FORMATS[element]
        sign = 1 << (8 * nbytes - 1)
        # As signed integers the greatest is the largest positive value, and as unsigned the largest negative.
        positive = np.maximum.reduceat(memory.view(f"i{nbytes}"), starts // nbytes)
        negative = np.maximum.reduceat(memory.view(f"u{nbytes}"), starts // nbytes)
        has_nan = (positive >= nan) | (negative >= negative.dtype.type(sign | nan))
        has_infinity = (positive >= infinity) | (negative >= negative.dtype.type(sign | infinity))
        return np.where(has_nan, NAN, has_infinity * INFINITY)
    if element.endswith("fnuz"):  # the one NaN has the bits of a negative zero
        return np.where(np.minimum.reduceat(memory.view(np.int8), starts) == -0x80, NAN, FINITE)
    if element.endswith("fnu"):  # no sign, and the one NaN has every bit set
        return np.where(np.maximum.reduceat(memory, starts) == 0xFF, NAN, FINITE)
    if element.isidentifier():  # integers, and the floats of under 8 bits, which are always finite
        return np.zeros(len(starts), int)
    dtype = named_dtype(element)
    return np.array([_worst_value(part.view(dtype)) for part in np.split(memory, starts[1:])])


def _worst_value(array: NDArray[Any]) -> int:
    """For the types that only numpy's own spelling names: long doubles, big-endian floats and records."""
    if array.dtype.names:
        return max(_worst_value(array[name]) for name in array.dtype.names)
    if array.dtype.kind not in "fc" or np.isfinite(array).all():
        return FINITE
    return NAN if np.isnan(array).any() else INFINITY


def _runs_of(layout: Layout) -> Iterator[_Run]:
    def element_at(place: int) -> str | None:
        start, end = layout.spans[layout.order[place]]
        return layout.leaves[layout.order[place]].element if end > start else None

    for element, group in itertools.groupby(range(len(layout.order)), element_at):
        if element:
            places = list(group)
            spans = [layout.spans[layout.order[place]] for place in places]
            yield _Run(element, places[0], np.array([start for start, _ in spans], np.intp), spans[-1][1])
