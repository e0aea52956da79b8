"""One value in its stored form, in memory: it can be restored later, or go into another checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stepkeeper._frameworks import Leaf, Shape, Stored, adapter, aligned_array

_Shards = list[tuple[Shape, Shape, Callable[[], NDArray[Any]]]]


class Entry(NamedTuple):
    """One name of the state. The pool of a state's many bare arrays is one too, with no tree."""

    tree: Any
    leaves: list[Leaf]
    sources: list[Any]


class ArrayCopy:
    """A `Stored` array. Each read gives a new copy, since what is built from it may be changed."""

    def __init__(
        self, dtype: str, shape: Shape, parts: list[tuple[Shape, NDArray[Any]]], is_sharded: bool
    ) -> None:
        """`parts` has each shard's offsets and memory, with this rank's last."""
        self.dtype, self.shape, self.parts, self.is_sharded = dtype, shape, parts, is_sharded

    @classmethod
    def of(cls, stored: Stored) -> "ArrayCopy":
        parts = [(offsets, read()) for offsets, _, read in stored.shards()]
        return cls(stored.dtype, stored.shape, parts, is_sharded=len(parts) > 1)

    def whole(self) -> NDArray[Any]:
        return _copy(self.parts[-1][1])

    def shards(self) -> _Shards:
        return [(at, memory.shape, lambda memory=memory: _copy(memory)) for at, memory in self.parts]  # type: ignore[misc]


def _copy(memory: NDArray[Any]) -> NDArray[Any]:
    copy = aligned_array(memory.shape, memory.dtype)
    copy[...] = memory
    return copy


class Frozen:
    """An array of the tree that `arrays` lacks was left out, and a restore keeps the live one."""

    def __init__(self, tree: Any, arrays: dict[str, ArrayCopy]) -> None:
        self.tree, self.arrays = tree, arrays

    def entry(self) -> Entry:
        entry = Entry(self.tree, [], [])
        for key, stored in self.arrays.items():
            offsets, memory = stored.parts[-1]
            shard = (stored.shape, offsets) if stored.is_sharded else None
            entry.leaves.append(Leaf(key, stored.dtype, memory.shape, shard, adapter("numpy")))
            entry.sources.append(memory)
        return entry
