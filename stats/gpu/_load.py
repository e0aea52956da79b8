"""How much of the time a GPU runs kernels, as its driver samples that. Events cannot show the gaps.

NVIDIA's `pynvml` wraps these same three calls in ctypes. It would be a dependency and save no line.
"""

import ctypes

from stepkeeper.stats.gpu import _cuda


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
