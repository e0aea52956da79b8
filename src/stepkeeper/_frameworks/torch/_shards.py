"""DTensors. Each rank stores its part, and torch.distributed.checkpoint works out who reads which."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stepkeeper._frameworks._adapter import Shard, Stored
from stepkeeper._frameworks._dtypes import DTYPES


def is_sharded(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part(tensor: Any) -> tuple[Any, Shard]:
    if any(placement.is_partial() for placement in tensor.placements):
        raise TypeError("it is a DTensor with a reduction pending; redistribute it first")
    (chunk,) = tensor.__create_chunk_list__()
    return tensor.detach().to_local(), (tuple(tensor.shape), tuple(chunk.offsets))


def read(stored: Stored, like: Any, as_tensor: Callable[[NDArray[Any]], Any]) -> Any:
    """The stored array as a DTensor that is sharded as `like` is."""
    from torch.distributed.tensor import DTensor

    (chunk,) = like.__create_chunk_list__()
    local = as_tensor(_region(stored, chunk)).to(like.device)
    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())


def assemble(stored: Stored) -> NDArray[Any]:
    """The whole of an array that was stored in shards."""
    return _region(stored, _chunk((0,) * len(stored.shape), stored.shape))


def _chunk(offsets: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(shape))


def _region(stored: Stored, wanted: Any) -> NDArray[Any]:
    from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    shards = {offsets: (shape, reader) for offsets, shape, reader in stored.shards() if math.prod(shape)}
    shape, reader = shards.get(tuple(wanted.offsets), (None, None))
    if reader and shape == tuple(wanted.sizes):
        return reader()
    # A copy in memory has only this rank's shard, which may be empty.
    if math.prod(wanted.sizes) and sum(math.prod(shape) for shape, _ in shards.values()) != math.prod(
        stored.shape
    ):
        raise LookupError("the stored shards do not make up one whole tensor")
    chunks = [_chunk(offsets, shape) for offsets, (shape, _) in shards.items()]
    metadata = TensorStorageMetadata(TensorProperties(), torch.Size(stored.shape), chunks)
    region = np.empty(tuple(wanted.sizes), DTYPES[stored.dtype].carrier)
    for item in create_read_items_for_chunk_list("", metadata, [wanted]) if region.size else ():
        shard = shards[tuple(item.storage_index.offset)][1]()
        region[_box(item.dest_offsets, item.lengths)] = shard[_box(item.storage_offsets, item.lengths)]
    return region


def _box(offsets: Any, lengths: Any) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + length) for offset, length in zip(offsets, lengths, strict=True))
