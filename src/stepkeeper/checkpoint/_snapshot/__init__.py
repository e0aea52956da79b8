"""Copies in memory, which training can no longer change."""

from stepkeeper.checkpoint._snapshot._arena import Arena, Layout, Region, Snapshot, aligned_bytes
from stepkeeper.checkpoint._snapshot._not_finite import FINITE, NAN, scan, worst_values
from stepkeeper.checkpoint._snapshot._result_copy import ResultCopier
