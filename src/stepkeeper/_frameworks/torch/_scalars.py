"""Logged tensors, read without making the training thread wait for a device."""

from typing import Any

import torch

from stepkeeper._frameworks._scalars import Captured, NotAScalarError, Number, Pending, plain_number
from stepkeeper.stats import cuda


def capture_tensor(tensor: Any) -> Captured:
    if tensor.numel() != 1:
        raise NotAScalarError(f"one of shape {tuple(tensor.shape)}")
    if tensor.is_cpu:
        return plain_number(tensor.item())
    if tensor.is_meta or tensor.is_complex():
        raise NotAScalarError(f"{tensor.dtype} on {tensor.device}")
    if tensor.is_cuda and cuda.running():
        return _PendingOnGpu(tensor)
    return Pending(tensor.detach().clone())


class _PendingOnGpu(Pending):
    """Read on a stream of its own, which waits for this value alone and is no part of a graph capture."""

    __slots__ = ("_ready",)

    def __init__(self, tensor: Any) -> None:
        if cuda.is_capturing():
            raise RuntimeError("a tensor has no value while a CUDA graph is captured; log it after a replay")
        super().__init__(tensor.detach().clone())
        self._ready = torch.cuda.current_stream(tensor.get_device()).record_event(
            torch.cuda.Event(blocking=True)
        )

    def read(self) -> Number:
        gpu = self._copy.get_device()
        with cuda.beside_captures(gpu), _reading_stream(gpu):
            self._ready.synchronize()
            return super().read()


def _reading_stream(gpu: int) -> Any:
    return torch.cuda.stream(cuda.private_stream(gpu, "scalars"))
