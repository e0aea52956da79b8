"""Where one tensor lies in another, so that a restored variable can be that view again."""

from collections.abc import Hashable
from typing import Any

import torch

from stepkeeper._frameworks._adapter import Window


def memory_of(tensor: Any) -> Hashable:
    if not _is_plain(tensor):
        return id(tensor)
    return tensor.device, tensor.untyped_storage().data_ptr()


def window_of(view: Any, whole: Any) -> Window | None:
    if not (_is_plain(view) and _is_plain(whole)):
        return None
    window = [view.storage_offset() - whole.storage_offset(), *view.stride()]
    return window if _fits(view, window, whole) else None


def through_window(whole: Any, window: Window, like: Any) -> Any:
    if not (_is_plain(whole) and _fits(like, window, whole)):
        return None
    offset, *strides = window
    return whole.as_strided(like.shape, strides, whole.storage_offset() + offset)


def _is_plain(tensor: Any) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) is torch.Tensor and is_dense and not tensor.requires_grad and tensor.numel() > 0


def _fits(view: Any, window: Window, whole: Any) -> bool:
    offset, *strides = window
    if not whole.is_contiguous() or view.dtype != whole.dtype or view.ndim != len(strides):
        return False
    last = offset + sum((size - 1) * stride for size, stride in zip(view.shape, strides, strict=True))
    return bool(offset >= 0 and last < whole.numel())
