"""Percentiles over any number of durations, in fixed memory."""

import math

import numpy as np
from numpy.typing import NDArray

# A float32's exponent and first five mantissa bits make 32 buckets per doubling, so the middle
# of a bucket is within 1.6% of anything in it.
_SHIFT = 18
_ONE_NANOSECOND = 127 << 5
_BUCKETS = 64 << 5

Counts = NDArray[np.int64]


def empty() -> Counts:
    return np.zeros(_BUCKETS, np.int64)


def of(durations: NDArray[np.int64]) -> Counts:
    """How many of these nanoseconds fall into each bucket."""
    buckets = np.maximum(durations.astype(np.float32), 1).view(np.int32) >> _SHIFT
    return np.bincount(buckets - _ONE_NANOSECOND, minlength=_BUCKETS)


def quantile(counts: Counts, fraction: float) -> float:
    below = counts.cumsum()
    bucket = int(below.searchsorted(math.ceil(fraction * below[-1]))) + _ONE_NANOSECOND
    middle = (bucket << _SHIFT) + (1 << _SHIFT) // 2
    return float(np.int32(middle).view(np.float32))
