"""The bytes that torch's GPU allocator holds, read between steps."""

from contextlib import suppress
from time import monotonic_ns

from stepkeeper.stats._series import Series
from stepkeeper.stats.gpu import _cuda

# With cold caches a reading takes a good tenth of a millisecond, so steps quicker than this share one.
READING_NS = 250_000_000


class GpuMemory:
    def __init__(self, series: Series) -> None:
        self._series = series
        self._step = self._time = 0
        self._stride = 1
        self.index: int | None = None  # of the GPU that training runs on
        self.peak_bytes = 0

    def read(self, step: int) -> int | None:
        """Note the memory for the steps up to `step`. Return how many more may pass, if there is a limit."""
        if not _cuda.loaded():
            return None
        if step > self._step:
            now = monotonic_ns()
            fitting = READING_NS * (step - self._step) // max(now - self._time, 1)
            # It grows slowly, since a host that runs ahead of its GPU makes a few steps look quick.
            self._stride = min(fitting + 1, 2 * self._stride)
            self._step, self._time = step, now
            with suppress(Exception):  # recording never raises into the user's loop
                if (index := _cuda.training_gpu()) is not None:
                    nbytes, peak_bytes = _cuda.allocated_bytes(index)
                    self.index, self.peak_bytes = index, max(self.peak_bytes, peak_bytes)
                    self._series.name_allocator(f"cuda:{index}")
                    self._series.note_memory(nbytes, peak_bytes)
        return self._stride
