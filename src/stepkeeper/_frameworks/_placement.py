"""Where an array lies in memory, whichever library it belongs to."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Placement(NamedTuple):
    """Of an array that is not empty. All sizes but the shape are in bytes."""

    device: str
    address: int  # of the first element
    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int

    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def is_dense(self) -> bool:
        """Whether the elements fill the bytes from `address` on, in any order of the axes."""
        filled = self.itemsize
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != filled:
                return False
            filled *= size
        return True

    def span(self) -> range:
        """The addresses from its lowest byte to its highest."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        below = sum(reach for reach in reaches if reach < 0)
        above = sum(reach for reach in reaches if reach > 0)
        return range(self.address + below, self.address + above + self.itemsize)

    def contains(self, other: Placement) -> bool:
        end = self.address + self.nbytes()
        if other.device != self.device or not self.address <= other.address < end or not self.is_dense():
            return False
        span = other.span()
        return self.address <= span.start and span.stop <= end
