"""Percentiles over any number of durations, in fixed memory."""

import math

import numpy as np
from numpy.typing import NDArray

# A float32's exponent and first five mantissa bits make 32 buckets per doubling, so the middle
# of a bucket is within 1.6% of anything in it.
_SHIFT = 18
_ONE_NANOSECOND = 127 << 5
_BUCKETS = 64 << 5


class Histogram:
    """Counts of durations in nanoseconds."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BUCKETS, np.int64)

    def add(self, durations: NDArray[np.int64]) -> None:
        buckets = np.maximum(durations.astype(np.float32), 1).view(np.int32) >> _SHIFT
        self._counts += np.bincount(buckets - _ONE_NANOSECOND, minlength=_BUCKETS)

    def quantile(self, fraction: float) -> float:
        below = self._counts.cumsum()
        bucket = int(below.searchsorted(math.ceil(fraction * below[-1]))) + _ONE_NANOSECOND
        return float(np.int32(bucket << _SHIFT | 1 << _SHIFT - 1).view(np.float32))
