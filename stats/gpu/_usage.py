"""How much of a GPU is in use: the bytes that torch has allocated, and the time in which kernels run."""

import ctypes
from contextlib import suppress
from time import monotonic_ns

from stepkeeper.stats._series import Series

from . import _cuda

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


class GpuLoad:
    """Raises OSError where NVIDIA's management library is missing."""

    def __init__(self, index: int) -> None:
        properties = _cuda.running().get_device_properties(index)
        self.name: str = properties.name
        self._nvml, self._handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        self._nvml.nvmlInit_v2()
        # By UUID, since the library numbers the GPUs without regard to CUDA_VISIBLE_DEVICES.
        self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}".encode(), ctypes.byref(self._handle))

    def read(self) -> float | None:
        """The share of the last fraction of a second, or None if this GPU does not tell."""
        percents = (ctypes.c_uint * 2)()  # kernels, memory
        if not self._handle or self._nvml.nvmlDeviceGetUtilizationRates(self._handle, percents):
            return None
        return int(percents[0]) / 100
