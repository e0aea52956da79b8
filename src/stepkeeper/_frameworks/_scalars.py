"""Logged values: copied on the training thread without waiting for a device, and read later on another."""

import functools
import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stepkeeper.stats.gpu import _cuda

Number = float | int


class Pending:
    """A private copy of a value that a device may still be computing."""

    __slots__ = ("_copy",)

    def __init__(self, copy: Any) -> None:
        self._copy = copy

    def read(self) -> Number:
        """Wait for the value. Any thread may call this, and more than once."""
        return _plain(self._copy.item())

    def __float__(self) -> float:
        return float(self.read())


class _PendingOnGpu(Pending):
    """Read on a stream of its own, which waits for this value alone and is no part of a graph capture."""

    __slots__ = ("_ready",)

    def __init__(self, tensor: Any) -> None:
        if _cuda.is_capturing():
            raise RuntimeError("a tensor has no value while a CUDA graph is captured; log it after a replay")
        super().__init__(tensor.detach().clone())
        cuda = _cuda.running()
        self._ready = cuda.current_stream(tensor.get_device()).record_event(cuda.Event(blocking=True))

    def read(self) -> Number:
        gpu = self._copy.get_device()
        with _cuda.beside_captures(gpu), _reading_stream(gpu):
            self._ready.synchronize()
            return super().read()


def _reading_stream(gpu: int) -> Any:
    return _cuda.running().stream(_cuda.private_stream(gpu, "scalars"))


Captured = Number | Pending


def capture(name: str, value: Any) -> Captured:
    """The value as it is now, with no tie to its memory or to an autograd graph."""
    try:
        return _capturer(type(value))(value)  # type: ignore[arg-type]
    except _NotAScalar as error:
        raise TypeError(
            f"the metric {name!r} must be a real number, or an array or tensor that holds one; got {error}"
        ) from None


def read(captured: Captured) -> Number:
    return captured.read() if isinstance(captured, Pending) else captured


class _NotAScalar(Exception):
    pass


@functools.lru_cache(maxsize=256)
def _capturer(kind: type) -> Callable[[Any], Captured]:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch and issubclass(kind, torch.Tensor):
        return _from_torch
    if jax and issubclass(kind, jax.Array):
        return _from_jax
    if issubclass(kind, np.ndarray | np.generic):
        return _from_numpy
    return _from_other


def _plain(value: Any) -> Number:
    if type(value) is float:
        return value
    if isinstance(value, int):
        # Readers of JSON lose or refuse longer ones.
        return int(value) if -(2**63) <= value < 2**63 else float(value)
    if isinstance(value, numbers.Real) or (hasattr(value, "__float__") and not np.iscomplexobj(value)):
        return float(value)
    raise _NotAScalar(f"{value!r:.80}")


def _from_other(value: Any) -> Number:
    if hasattr(value, "__array__"):
        return _from_numpy(np.asarray(value))
    return _plain(value)


def _from_numpy(array: Any) -> Number:
    if array.size != 1:
        raise _NotAScalar(f"one of shape {array.shape}")
    return _plain(array.item())


def _from_torch(tensor: Any) -> Captured:
    if tensor.numel() != 1:
        raise _NotAScalar(f"one of shape {tuple(tensor.shape)}")
    if tensor.is_cpu:
        return _plain(tensor.item())
    if tensor.is_meta or tensor.is_complex():
        raise _NotAScalar(f"{tensor.dtype} on {tensor.device}")
    return _PendingOnGpu(tensor) if tensor.is_cuda and _cuda.running() else Pending(tensor.detach().clone())


def _from_jax(array: Any) -> Captured:
    if array.size != 1 or array.dtype.kind == "c":
        raise _NotAScalar(f"{array.dtype} of shape {array.shape}")
    # Copied although it cannot change: a later step may donate its buffer.
    return Pending(array.copy())
