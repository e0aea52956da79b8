"""Finding an array among the files of all ranks."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from stepkeeper._frameworks import FoundMeshes, Offsets, Part, Shape, Shard, read_whole

from ._files import CheckpointFiles
from ._manifest import File, Manifest
from ._tensor_file import read_file

_ReadFile = Callable[[File], dict[str, NDArray[Any]]]


class _Listing(NamedTuple):
    """An array in a file."""

    file: File
    row: Any

    def is_held_by(self, ranks: set[int]) -> bool:
        return self.file.ranks is None or not ranks.isdisjoint(self.file.ranks)


class StoredArray:
    __slots__ = ("_read_file", "dtype", "key", "listings", "meshes", "shape", "shard")

    def __init__(
        self, read: _ReadFile, listings: list[_Listing], shard: Shard | None, meshes: FoundMeshes | None
    ) -> None:
        """`listings` has its shards, with this rank's last."""
        self._read_file, self.listings, row = read, listings, listings[-1].row
        self.key: str = row[0]
        self.dtype: str = row[1]
        self.shape: Shape = tuple(row[3] if len(row) > 3 else row[2])
        self.shard, self.meshes = shard, meshes

    @property
    def is_sharded(self) -> bool:
        return len(self.listings[-1].row) > 3

    def whole(self) -> NDArray[Any]:
        if self.is_sharded:
            return read_whole(self.shards(), self.dtype, self.shape)
        return self._read_from(self.listings[-1].file)

    def shards(self) -> list[Part]:
        return [
            Part(offsets_in(row), tuple(row[2]), functools.partial(self._read_from, file))
            for file, row in self.listings
        ]

    def files(self) -> set[int]:
        """Equal for two arrays of the same key if their contents are, since those are stored once."""
        return {id(each.file) for each in self.listings}

    def _read_from(self, file: File) -> NDArray[Any]:
        return self._read_file(file)[self.key]


class ArrayIndex:
    def __init__(self, files: CheckpointFiles, manifest: Manifest, team_size: int, wants_whole: bool) -> None:
        self._found_meshes: FoundMeshes | None = None if wants_whole else {}
        self._manifest, self._team_size = manifest, team_size
        self._read_file = functools.cache(functools.partial(read_file, files))
        self._found: dict[tuple[str, str, int], StoredArray] = {}  # tied arrays must be one object

    def array(self, name: str, key: str, rank: int) -> StoredArray:
        """As that rank saved it. Raises KeyError if it did not."""
        if (name, key, rank) not in self._found:
            self._found[name, key, rank] = self._find(name, key, rank)
        return self._found[name, key, rank]

    def _find(self, name: str, key: str, rank: int) -> StoredArray:
        listings = self._listings.get((name, key), [])
        own = next((each for each in listings if each.file.ranks is None or rank in each.file.ranks), None)
        if own is None:
            raise KeyError((name, key))
        if len(own.row) == 3:
            return StoredArray(self._read_file, [own], None, self._found_meshes)
        # Each stage of a pipeline has an optimizer whose first moment has the same key.
        meshes = self._meshes.get((name, key), [])
        mesh = next((ranks for ranks in meshes if rank in ranks), meshes[0] if meshes else None)
        others = [
            each
            for each in listings
            if each is not own
            and (each.row[1], each.row[3:4]) == (own.row[1], own.row[3:4])
            and (mesh is None or each.is_held_by(mesh))
        ]
        shard = None
        if self._team_size == self._manifest.ranks:
            shard = Shard(tuple(own.row[3]), offsets_in(own.row), tuple(sorted(mesh)) if mesh else None)
        return StoredArray(self._read_file, [*others, own], shard, self._found_meshes)

    @functools.cached_property
    def _listings(self) -> dict[tuple[str, str], list[_Listing]]:
        listings = defaultdict(list)
        for file in self._manifest.files:
            for row in file.arrays:
                listings[file.name, row[0]].append(_Listing(file, row))
        return listings

    @functools.cached_property
    def _meshes(self) -> dict[tuple[str, str], list[set[int]]]:
        meshes = defaultdict(list)
        for mesh in self._manifest.meshes:
            ranks = set(mesh.ranks)
            for key in mesh.keys:
                meshes[mesh.name, key].append(ranks)
        return meshes


def offsets_in(row: Any) -> Offsets:
    if len(row) == 3:
        return (0,) * len(row[2])
    return tuple(at if isinstance(at, int) else tuple(map(tuple, at)) for at in row[4])
