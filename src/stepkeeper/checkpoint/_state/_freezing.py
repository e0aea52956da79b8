"""Copying one value into memory as a checkpoint would hold it, and restoring it from there."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from stepkeeper._frameworks import DTYPES, Adapter, FoundMeshes, Node, Stored, aligned_array, nbytes_of

from ._frozen import ArrayCopy, Entry, Frozen
from ._restore import restore_value


def nbytes_in(entry: Entry) -> int:
    return sum(nbytes_of(leaf.dtype, leaf.shape) for leaf in entry.leaves)


def freeze(entry: Entry, most_elements: float = math.inf) -> Frozen:
    """Copy the arrays of `entry`, other than those with more than `most_elements`."""
    arrays: dict[str, ArrayCopy] = {}
    meshes: FoundMeshes = {}
    copies: dict[Adapter, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for leaf, source in zip(entry.leaves, entry.sources, strict=True):
        shape = leaf.shard.whole if leaf.shard else leaf.shape
        if leaf.is_packed or math.prod(shape) <= most_elements:
            memory = aligned_array(leaf.shape, DTYPES[leaf.dtype].carrier)
            arrays[leaf.key] = ArrayCopy(leaf.dtype, memory, leaf.shard, meshes=meshes)
            sources, targets = copies[leaf.adapter]
            sources.append(source)
            targets.append(leaf.adapter.target(memory, leaf.dtype))
    for adapter, (sources, targets) in copies.items():
        adapter.copy(sources, targets)
    return Frozen(entry.tree, arrays)


def thaw(frozen: Frozen, name: str, live: Any, state: Mapping[str, Any], in_place: bool) -> Any:
    """The value again. It need not fit `live`, which is only a guide unless it is restored `in_place`."""
    return restore_value(_AsCheckpoint(name, frozen), name, live, state, in_place)


class _AsCheckpoint:
    location = "that the run resumed from"

    def __init__(self, name: str, frozen: Frozen) -> None:
        self.trees, self._arrays = {name: frozen.tree}, frozen.arrays

    def array(self, name: str, key: str) -> Stored | None:
        return self._arrays.get(key)

    def spread_over(self, name: str, node: Node) -> list[Any]:
        return []
