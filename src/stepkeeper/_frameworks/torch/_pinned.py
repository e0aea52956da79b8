"""Page-locking memory of our own, so that a GPU can write to it while the host goes on.

torch's own pinned allocator would round the size up to a power of two, and never give it back.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepkeeper._base import in_parallel
from stepkeeper.stats import cuda

_PORTABLE = 1  # pinned for every GPU
_TOUCHED_AT_ONCE = 32 << 20


class Pinned:
    """Keeps `memory`, which must be whole pages that hold nothing yet, pinned for as long as it lives."""

    def __init__(self, memory: NDArray[np.uint8], gpu: int) -> None:
        self.size = len(memory)
        self.writes: list[tuple[int, Any]] = []  # the GPU and the closing event of each copy under way
        # The driver would fault the pages in on one core, and hold up other CUDA calls meanwhile.
        in_parallel(
            lambda at: memory[at : at + _TOUCHED_AT_ONCE : mmap.PAGESIZE].fill(0),
            range(0, len(memory), _TOUCHED_AT_ONCE),
        )
        # Not through torch: its next kernel would be blamed for a refusal.
        with cuda.beside_captures(gpu):
            refused = cuda.driver().cuMemHostRegister_v2(
                ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory)), _PORTABLE
            )
        self.is_pinned = not refused
        if self.is_pinned:
            weakref.finalize(self, _unpin, memory, gpu, self.writes, os.getpid()).atexit = False

    def wait(self) -> None:
        """Block until the GPUs have written what they were told to. Any thread may call this."""
        _wait_for(self.writes)


def _wait_for(writes: list[tuple[int, Any]]) -> None:
    for gpu, event in list(writes) if cuda.running() else ():
        with cuda.beside_captures(gpu):
            event.synchronize()


def _unpin(memory: NDArray[np.uint8], gpu: int, writes: list[tuple[int, Any]], owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(RuntimeError), cuda.beside_captures(gpu):  # a failed GPU writes no more
            _wait_for(writes)
            cuda.driver().cuMemHostUnregister(ctypes.c_void_p(memory.ctypes.data))
