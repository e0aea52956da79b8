"""Gathering the arrays that a walk of the state meets: each once, under a key in the file of one name."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepkeeper._base import storable
from stepkeeper._frameworks import Adapter, Described, Leaf, Node, adapter
from stepkeeper.checkpoint._errors import KeyPath, UnstorableError, spell

from ._frozen import Entry
from ._outlines import Encoding, Encodings, KeysAndValues, Outline
from ._stacks import STACK_COPIER, Rows, number_rows
from ._tables import Column


class _File:
    def __init__(self, name: str) -> None:
        self.name = name
        self.leaves: list[Leaf] = []
        self.sources: list[Any] = []
        self.keys = {"__metadata__"}  # safetensors keeps this one for itself

    def new_key(self, path: KeyPath) -> str:
        """A readable name in the safetensors file. The tree refers to it, so it need only be unique."""
        key = str(path[1]) if len(path) == 2 else "/".join(map(str, path[1:] or path))
        if not key.isascii():
            key = storable(key)
        if key in self.keys:
            key = f"{key}#{len(self.leaves)}"
            while key in self.keys:
                key += "#"
        self.keys.add(key)
        return key


class _Unstacked(NamedTuple):
    """A column of arrays, and its node, which is filled in when the walk has ended."""

    file: _File
    column: Column
    node: Node


class ArrayFiles:
    """A method that takes arrays puts them into the file that was begun last, and returns their node."""

    def __init__(self, last: Encodings | None) -> None:
        """`last` is what the last walk has left, and `finish` replaces it with what this one leaves."""
        self._last = last
        self._encodings: Encodings = {}
        self._files: list[_File] = []
        self._tied: dict[Hashable, tuple[str, str]] = {}  # the name and the key of each identity
        # Each array is kept, after its identity, so that no other can come to have its address.
        self._met: list[tuple[Hashable, Any]] = []
        self._unstacked: dict[tuple[Adapter, Hashable], list[_Unstacked]] = defaultdict(list)

    @property
    def remembers(self) -> bool:
        return self._last is not None

    def begin(self, name: str) -> Entry:
        """The entry has no tree, and its lists are complete after `finish`."""
        self._file = _File(name)
        self._files.append(self._file)
        return Entry(None, self._file.leaves, self._file.sources)

    def add(self, library: Adapter, array: Any, described: Described, path: KeyPath) -> Node:
        dtype, shape, source, identity, details, shard = described
        # Whether an empty shard is tied cannot be told, and every rank must give the same answer.
        tied = self._tied.get(identity) if shard is None else None
        self._met.append((identity, array))
        if tied is None:
            tied = self._tied[identity] = self._file.name, self._file.new_key(path)
            element = details.get("dtype", dtype) if details else dtype
            self._file.leaves.append(Leaf(tied[1], dtype, shape, shard, library, element))
            self._file.sources.append(source)
        node = {"type": library.library, "key": tied[1]}
        if tied[0] != self._file.name:
            node["of"] = tied[0]
        return node | details if details else node

    def packed(self, values: NDArray[Any], path: KeyPath) -> Node:
        """Plain values that are an array only because they are many. A NaN among them is no divergence."""
        numpy, leaves = adapter("numpy"), self._file.leaves
        count = len(leaves)
        node = self.add(numpy, values, numpy.describe(values), path)
        leaves[count:] = [leaf._replace(element=None) for leaf in leaves[count:]]
        return node

    def frozen(self, entry: Entry, path: KeyPath) -> Node:
        keys = {leaf.key: self._file.new_key((*path, leaf.key)) for leaf in entry.leaves}
        self._file.leaves += [leaf._replace(key=keys[leaf.key]) for leaf in entry.leaves]
        self._file.sources += entry.sources
        return {"type": "frozen", "tree": entry.tree, "keys": keys}

    def stacked(self, library: Adapter, column: Column) -> Node:
        try:
            library.describe(column.values[0])
        except TypeError as error:
            raise UnstorableError(f"{spell(column.path_of(0))} cannot be stored: {error}") from None
        node, form = {"type": "rows"}, library.form_of(column.values[0])
        self._unstacked[library, form].append(_Unstacked(self._file, column, node))
        return node

    def recalled(self, outline: Outline, path: KeyPath) -> KeysAndValues | None:
        """What came of the dict at `path` last time, if the same would come of it now."""
        last = self._last.get(path) if self._last else None
        if not last or last.traits != outline.traits or not last.tied.keys().isdisjoint(self._tied.keys()):
            return None
        keys = [leaf.key for leaf in last.leaves]
        if not self._file.keys.isdisjoint(keys):
            return None
        self._file.keys.update(keys)
        self._file.leaves += last.leaves
        self._file.sources += map(outline.arrays.__getitem__, last.positions)
        self._tied |= last.tied
        self._met.append((None, outline.arrays))
        self._encodings[path] = last
        return last.nodes

    def remembered(
        self, outline: Outline, path: KeyPath, encode: Callable[[], KeysAndValues]
    ) -> KeysAndValues:
        first_leaf, first_tie, first_met = len(self._file.leaves), len(self._tied), len(self._met)
        nodes = encode()
        tied = dict(itertools.islice(self._tied.items(), first_tie, None))
        places = {id(array): at for at, array in enumerate(outline.arrays)}
        positions = [places.get(id(source), -1) for source in self._file.sources[first_leaf:]]
        is_self_contained = all(identity in tied for identity, _ in self._met[first_met:])
        if is_self_contained and -1 not in positions:
            leaves = self._file.leaves[first_leaf:]
            self._encodings[path] = Encoding(outline.traits, nodes, leaves, positions, tied)
        return nodes

    def finish(self) -> None:
        """Stack the tables' arrays. They come last, so that one which is also elsewhere is stored there."""
        alone: dict[tuple[Adapter, Hashable], list[Any]] = defaultdict(list)
        for file in self._files if self._unstacked else ():
            for leaf, source in zip(file.leaves, file.sources, strict=True):
                alone[leaf.adapter, leaf.adapter.form_of(source)].append(source)
        for (library, form), columns in self._unstacked.items():
            self._stack(library, columns, alone[library, form])
        if self._last is not None:
            self._last.clear()
            self._last |= self._encodings

    def _stack(self, library: Adapter, columns: list[_Unstacked], alone: list[Any]) -> None:
        rows, numbers = number_rows(library, [each.column.values for each in columns], alone)
        home, first, _ = columns[0]
        dtype, shape, _, _, details, _ = library.describe(first.values[0])
        # With its length in the key, a stack that grows is new, and so has not diverged if it gains a NaN.
        key = home.new_key((*first.path, f"({len(rows)} rows)"))
        element = (details or {}).get("dtype", dtype)
        home.leaves.append(Leaf(key, dtype, (len(rows), *shape), None, STACK_COPIER, element, is_stack=True))
        home.sources.append(Rows(library, rows))
        stack = {"type": library.library, "key": key, **(details or {})}
        for (file, column, node), own in zip(columns, numbers, strict=True):
            self._file = file
            node["stack"] = stack if file is home else stack | {"of": home.name}
            node["rows"] = self.packed(own, (*column.path, "(row)"))
            tied = {at: column.values[at] for at in np.flatnonzero(own < 0).tolist()}
            node["tied"] = [
                [at, self.add(library, array, library.describe(array), column.path_of(at))]
                for at, array in tied.items()
            ]
