"""Tensors as places in memory, so that a restored variable can be the view that it was."""

from collections.abc import Sequence
from typing import Any

import torch

from stepkeeper._frameworks._placement import Placement


def placement(tensor: Any) -> Placement | None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_conj() or tensor.is_neg():
        return None
    try:
        address, strides = tensor.data_ptr(), tensor.stride()
    except RuntimeError:  # a sparse or a nested one, say
        return None
    if not address or not tensor.numel() or tensor.is_quantized:
        return None
    size = tensor.element_size()
    return Placement(str(tensor.device), address, tensor.shape, [each * size for each in strides], size)


def raw_bytes(tensor: Any) -> Any:
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def view_of_bytes(raw: Any, offset: int, strides: Sequence[int], like: Any) -> Any:
    if like.requires_grad:
        return None
    size = like.element_size()
    rest = torch.as_tensor(raw[offset:], device=like.device)
    try:
        elements = rest[: len(rest) // size * size].view(like.dtype)
    except RuntimeError:  # the offset is no multiple of the size
        return None
    return elements.as_strided(like.shape, [each // size for each in strides])
