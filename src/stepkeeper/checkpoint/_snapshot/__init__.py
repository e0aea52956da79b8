"""Copies in memory, which training can no longer change."""

from ._arena import Arena, Layout, Region, Snapshot, check_allocator
from ._not_finite import FINITE, NAN, scan, worst_values
from ._result_copy import ResultCopier
from ._shared import SharedMemory
from ._slots import BufferNotReadyError, Slots
