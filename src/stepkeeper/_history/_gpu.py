"""How busy the training GPU has been, from the end of the first step to the end of the latest."""

import contextlib
import functools
from typing import NamedTuple

from stepkeeper.stats import GpuLoad, GpuMemory

_LEAST_SAMPLES = 4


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
