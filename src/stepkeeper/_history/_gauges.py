"""How fast a run is going, and how busy its GPU is."""

import contextlib
import functools
from collections import deque
from typing import NamedTuple

from stepkeeper.stats import GpuLoad, GpuMemory

_RATE_WINDOW_SECS = 30.0

_LEAST_SAMPLES = 4


class Rate:
    """Steps per second of wall time, lately. Steps before a resume and its start-up play no part."""

    def __init__(self) -> None:
        self._changes: deque[tuple[float, int]] = deque()

    def note(self, now: float, step: int) -> float | None:
        changes = self._changes
        if not changes or step != changes[-1][1]:
            changes.append((now, step))
        while len(changes) > 5 and changes[1][0] < now - _RATE_WINDOW_SECS:
            changes.popleft()
        (start, first_step), (end, last_step) = changes[0], changes[-1]
        if last_step <= first_step or end <= start:
            return None
        # A step that is overdue slows the rate; one that is merely under way does not.
        usual_secs = (end - start) / (len(changes) - 1)
        return (last_step - first_step) / (max(end, now - usual_secs) - start)


class GpuUse(NamedTuple):
    name: str
    busy: float  # the share of the time in which a kernel ran
    peak_bytes: int


class GpuWatch:
    def __init__(self, memory: GpuMemory, first_step: int) -> None:
        self._memory = memory
        self._first_step = self._step = first_step
        self._total, self._count = 0.0, 0
        self.use: GpuUse | None = None

    def sample(self, step: int) -> None:
        index = self._memory.index
        if index is None or step == self._first_step or not (load := _load_of(index)):
            return
        # Samples count once a step ends after them, which leaves out whatever follows the loop.
        if step != self._step and self._count >= _LEAST_SAMPLES:
            self.use = GpuUse(load.name, self._total / self._count, self._memory.peak_bytes)
        self._step = step
        if (busy := load.read()) is not None:
            self._total, self._count = self._total + busy, self._count + 1


@functools.cache
def _load_of(index: int) -> GpuLoad | None:
    with contextlib.suppress(OSError):
        return GpuLoad(index)
    return None
