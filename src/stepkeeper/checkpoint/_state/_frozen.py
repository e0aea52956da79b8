"""One value in its stored form, in memory: it can be restored later, or go into another checkpoint."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stepkeeper._frameworks import FoundMeshes, Leaf, Part, Shard, Stored, adapter, aligned_array, read_whole


class Entry(NamedTuple):
    """One name of the state. The pool of a state's many bare arrays is one too, with no tree."""

    tree: Any
    leaves: list[Leaf]
    sources: list[Any]


class ArrayCopy:
    """A `Stored` array. Each read gives a new copy, since what is built from it may be changed."""

    def __init__(
        self,
        dtype: str,
        memory: NDArray[Any],
        shard: Shard | None = None,
        others: Sequence[Part] = (),
        meshes: FoundMeshes | None = None,
    ) -> None:
        """`others` are the other ranks' shards, which are read only if the array comes to be cut anew."""
        self.dtype, self.memory, self.shard, self._others = dtype, memory, shard, others
        self.shape = shard.whole if shard else memory.shape
        self.meshes = meshes

    @classmethod
    def of(cls, stored: Stored) -> ArrayCopy:
        """A shard stays one only among the same ranks. Other ranks' copies would not make up the whole."""
        if stored.shard is None:
            return cls(stored.dtype, stored.whole(), meshes=stored.meshes)
        *others, own = stored.shards()
        return cls(stored.dtype, own.read(), stored.shard, others, stored.meshes)

    def whole(self) -> NDArray[Any]:
        return read_whole(self.shards(), self.dtype, self.shape)

    def shards(self) -> list[Part]:
        offsets = self.shard.offsets if self.shard else (0,) * len(self.shape)
        others = [part._replace(read=functools.partial(_read_a_copy, part)) for part in self._others]
        return [*others, Part(offsets, self.memory.shape, functools.partial(_copy, self.memory))]


class StackRow(ArrayCopy):
    """One row of a stored stack, whose `memory` has been read."""

    def __init__(self, stack: Stored, number: int, memory: NDArray[Any]) -> None:
        super().__init__(stack.dtype, memory[number, ...])
        self.stack, self.number = stack, number

    def __hash__(self) -> int:
        return hash((self.stack, self.number))

    def __eq__(self, other: object) -> bool:
        return type(other) is StackRow and (other.stack, other.number) == (self.stack, self.number)


def _read_a_copy(part: Part) -> NDArray[Any]:
    return _copy(part.read())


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
        for key, each in self.arrays.items():
            entry.leaves.append(Leaf(key, each.dtype, each.memory.shape, each.shard, adapter("numpy")))
            entry.sources.append(each.memory)
        return entry
