"""One checkpoint, as one rank sees it."""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from stepkeeper._frameworks import DTYPES, Node
from stepkeeper.stats import DataType, StringTensorInfoMap, TensorInfo, TensorShapeProto

from ._arrays import ArrayIndex, StoredArray
from ._files import CheckpointFiles
from ._manifest import File, read_manifest
from ._tensor_file import verify_file


class Reader:
    """Reads and verifies each file when an array of it is first asked for.

    A rank that the checkpoint does not have sees it as one that it does.
    """

    def __init__(
        self, files: CheckpointFiles, rank: int = 0, team_size: int = 1, wants_whole: bool = True
    ) -> None:
        self.files, self.location = files, files.location
        self.manifest = read_manifest(files)
        self.rank = rank % self.manifest.ranks
        self._index = ArrayIndex(files, self.manifest, team_size, wants_whole)

    def as_rank(self, rank: int) -> Reader:
        other = copy.copy(self)
        other.rank = rank
        vars(other).pop("trees", None)
        return other

    @functools.cached_property
    def trees(self) -> dict[str, Any]:
        return {
            each.name: each.tree for each in self.manifest.state if not each.ranks or self.rank in each.ranks
        }

    @property
    def nbytes(self) -> int:
        """Of the files that hold this rank's arrays."""
        return sum(file.size for file in self._own_files())

    def array(self, name: str, key: str) -> StoredArray:
        return self._index.array(name, key, self.rank)

    def spread_over(self, name: str, node: Node) -> Iterator[tuple[Reader, Node]]:
        """The other ranks' nodes of a dict that is spread, each with the checkpoint as that rank has it."""
        for each in self.manifest.state:
            for other in _spread_nodes(each.tree) if each.name == name and each.ranks else ():
                if other is not node and (other["spread"], other["among"]) == (node["spread"], node["among"]):
                    yield self.as_rank((each.ranks or [])[0]), other

    def roles(self, without: str) -> list[list[int]]:
        """The saved ranks, grouped by the keys and shapes of their arrays, as a pipeline's stages are.

        The arrays of the name `without` do not count.
        """
        outlines = [0] * self.manifest.ranks
        for file in self.manifest.files:
            if file.name != without:
                shapes = ((row[0], *row[3 if len(row) > 3 else 2]) for row in file.arrays)
                outline = sum(hash((file.name, each)) for each in shapes)
                for rank in file.ranks or range(self.manifest.ranks):
                    outlines[rank] += outline
        roles = defaultdict(list)
        for rank, outline in enumerate(outlines):
            roles[outline].append(rank)
        return list(roles.values())

    def name_that_differs_by_mesh(self, ranks: list[int], without: str) -> str | None:
        """One under which these ranks have saved several sharded arrays with the same key."""
        seen: dict[tuple[str, str], set[int]] = {}
        for mesh in self.manifest.meshes:
            members = set(mesh.ranks).intersection(ranks) if mesh.name != without else set()
            for key in mesh.keys if members else ():
                files = self._index.array(mesh.name, key, min(members)).files()
                if seen.setdefault((mesh.name, key), files) != files:
                    return mesh.name
        return None

    def versions_of(self, name: str, ranks: list[int]) -> list[list[int]]:
        """These ranks, which have arrays of the same keys, grouped by their largest one of `name`."""
        own = [(math.prod(each.shape), key) for (of, key), each in self._own_arrays() if of == name]
        if not own:
            return []
        _, largest = max(own)
        versions = defaultdict(list)
        for rank in ranks:
            versions[frozenset(self._index.array(name, largest, rank).files())].append(rank)
        return list(versions.values())

    def arrays_by_label(self) -> dict[str, StoredArray]:
        """A label is the array's name in the state, and its key in the safetensors file."""
        labelled: dict[str, StoredArray] = {}
        for (name, key), array in self._own_arrays():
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
            verify_file(self.files, file)

    def names_that_differ(self) -> list[str]:
        """The names whose values were not the same on all ranks, shards and spread dicts aside."""
        names = {each.name for each in self.manifest.state}
        differing = {each.name for each in self.manifest.state if each.ranks is not None}
        for file in self.manifest.files:
            if file.ranks is not None:
                # In the pool of bare arrays, each key is a name.
                keys = {key for key, _, _, *shard in file.arrays if not shard}
                differing.update([file.name] if keys and file.name in names else keys)
        return sorted(name for name in differing if not any(_spread_nodes(self.trees.get(name))))

    def _own_files(self) -> list[File]:
        return [file for file in self.manifest.files if file.ranks is None or self.rank in file.ranks]

    def _own_arrays(self) -> Iterator[tuple[tuple[str, str], StoredArray]]:
        for file in self._own_files():
            for row in file.arrays:
                yield (file.name, row[0]), self.array(file.name, row[0])


def _spread_nodes(tree: Any) -> Iterator[Node]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if type(node) is dict and node.get("type") == "dict" and "spread" in node:
            yield node
        elif type(node) in (dict, list):
            pending.extend(node.values() if type(node) is dict else node)
