"""One checkpoint, as one rank sees it."""

import functools
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from stepkeeper._frameworks import DTYPES, Shape
from stepkeeper.stats import DataType, StringTensorInfoMap, TensorInfo, TensorShapeProto

from ._files import CheckpointFiles
from ._manifest import File, read_manifest
from ._tensor_file import read_file, verify_file

_ReadFile = Callable[[File], dict[str, NDArray[Any]]]


class Reader:
    """Reads and verifies each file when an array of it is first asked for.

    A rank that the checkpoint does not have sees it as one that it does.
    """

    def __init__(self, files: CheckpointFiles, rank: int = 0) -> None:
        self._files, self.location = files, files.location
        self.manifest = read_manifest(files)
        self.rank = rank % self.manifest.ranks
        self.trees = {each.name: each.tree for each in self.manifest.state if self._is_mine(each.ranks)}
        self._read_file = functools.cache(functools.partial(read_file, files))

    def array(self, name: str, key: str) -> "StoredArray":
        return self._arrays[name, key]

    def arrays_by_label(self) -> dict[str, "StoredArray"]:
        """A label is the array's name in the state, and its key in the safetensors file."""
        labelled: dict[str, StoredArray] = {}
        for (name, key), array in self._arrays.items():
            tree = self.trees.get(name)
            is_bare = name not in self.trees or (key == name and type(tree) is dict and "key" in tree)
            label = key if is_bare else f"{name}/{key}"
            while label in labelled:
                label += "#"
            labelled[label] = array
        return labelled

    def signature(self) -> StringTensorInfoMap:
        signature = StringTensorInfoMap()
        for label, array in self.arrays_by_label().items():
            shape = TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in array.shape])
            dtype = DataType.Value(DTYPES[array.dtype].proto)
            signature[label] = TensorInfo(name=array.key, dtype=dtype, tensor_shape=shape)
        return signature

    def verify(self) -> None:
        """Check every checksum of every rank's files, and that plain safetensors opens each."""
        for file in self.manifest.files:
            verify_file(self._files, file)

    def names_that_differ(self) -> list[str]:
        """The names whose values, shards aside, were not the same on all ranks."""
        names = {each.name for each in self.manifest.state}
        differing = {each.name for each in self.manifest.state if each.ranks is not None}
        for file in self.manifest.files:
            if file.ranks is not None:
                # In the pool of bare arrays, each key is a name.
                keys = {key for key, _, _, *shard in file.arrays if not shard}
                differing.update([file.name] if keys and file.name in names else keys)
        return sorted(differing)

    def _is_mine(self, ranks: list[int] | None) -> bool:
        return ranks is None or self.rank in ranks

    @functools.cached_property
    def _arrays(self) -> dict[tuple[str, str], "StoredArray"]:
        arrays: dict[tuple[str, str], StoredArray] = {}
        shards: dict[tuple[str, str], list[tuple[File, Any]]] = {}
        for file in self.manifest.files:
            mine = self._is_mine(file.ranks)
            for row in file.arrays:
                parts = shards.setdefault((file.name, row[0]), []) if len(row) > 3 else []
                parts.append((file, row))
                if mine:
                    arrays[file.name, row[0]] = StoredArray(self._read_file, file, row, parts)
        return arrays


class StoredArray:
    __slots__ = ("_file", "_parts", "_read_file", "dtype", "key", "shape")

    def __init__(self, read: _ReadFile, file: File, row: Any, parts: list[tuple[File, Any]]) -> None:
        self._read_file, self._file, self.key, self._parts = read, file, row[0], parts
        self.dtype: str = row[1]
        self.shape: Shape = tuple(row[3] if len(row) > 3 else row[2])

    def whole(self) -> NDArray[Any]:
        return self._read_from(self._file)

    def _read_from(self, file: File) -> NDArray[Any]:
        return self._read_file(file)[self.key]

    def shards(self) -> list[tuple[Shape, Shape, Callable[[], NDArray[Any]]]]:
        # This rank's own comes last, and so wins over another rank's at the same place.
        parts = sorted(self._parts, key=lambda part: part[0] is self._file)
        shards: list[tuple[Shape, Shape, Callable[[], NDArray[Any]]]] = []
        for file, row in parts:
            offsets = tuple(row[4]) if len(row) > 3 else (0,) * len(self.shape)
            shards.append((offsets, tuple(row[2]), functools.partial(self._read_from, file)))
        return shards
