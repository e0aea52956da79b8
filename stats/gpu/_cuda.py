"""What stepkeeper asks of CUDA. Nothing here imports torch, starts CUDA or gives a GPU a context."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

_CAPTURE_MODE_RELAXED = 2

# torch hands out streams from a pool per priority, in turn. Programs use 0 and -1, so ours stay ours.
_UNUSED_PRIORITY = -2


def loaded() -> Any:
    """`torch.cuda`, if the program has imported a build of torch for CUDA; otherwise None."""
    torch: Any = sys.modules.get("torch")
    return getattr(torch, "cuda", None) if getattr(getattr(torch, "version", None), "cuda", None) else None


def running() -> Any:
    """`torch.cuda`, if the program has initialised it in this very process; otherwise None."""
    cuda = loaded()
    return cuda if hasattr(cuda, "is_initialized") and cuda.is_initialized() else None


def is_used(index: int) -> bool:
    """Whether the program has put work on that GPU. Asked only while CUDA is running."""
    return bool(index < running().device_count() and sys.modules["torch"]._C._cuda_hasPrimaryContext(index))


def is_capturing() -> bool:
    """Whether this thread's work is going into a CUDA graph. Asked only while CUDA is running."""
    cuda = running()
    # Asking would give the current GPU a context, which it lacks if the program works on another.
    return is_used(cuda.current_device()) and cuda.is_current_stream_capturing()


def stream_handle(index: int) -> int:
    """Of the calling thread's current stream on that GPU: 0 for the default stream."""
    handle: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(index)
    return handle


def training_gpu() -> int | None:
    """The calling thread's current GPU or, if the program does not use that one, the first that it does."""
    if cuda := running():
        return next(filter(is_used, (cuda.current_device(), *range(cuda.device_count()))), None)
    return None


def allocated_bytes(index: int) -> tuple[int, int]:
    """torch's `memory_allocated` and `max_memory_allocated`, without flattening all its statistics twice."""
    counts = sys.modules["torch"]._C._cuda_memoryStats(index)["allocated_bytes"]["all"]
    return counts["current"], counts["peak"]


@functools.cache
def private_stream(index: int, purpose: str) -> Any:
    return running().Stream(index, priority=_UNUSED_PRIORITY)


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@contextlib.contextmanager
def beside_captures(index: int) -> Iterator[None]:
    """Let this thread ask about that GPU's events even while the program captures a CUDA graph.

    By default such a call, from any thread, fails and ruins the capture.
    """
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        with running().device(index):
            yield
    finally:
        driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
