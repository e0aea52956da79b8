"""From a state to JSON trees, and the list of arrays that those trees refer to."""

import enum
import functools
import itertools
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stepkeeper._base import storable
from stepkeeper._frameworks import Adapter, Leaf, Node, Spread, adapters, array_adapter, registered, stateful
from stepkeeper.checkpoint._errors import KeyPath, UnstorableError, spell

from ._frozen import Entry, Frozen
from ._outlines import Encoding, Encodings, Outline, outline_of
from ._pickled import Pickled, dump
from ._plain import CODEC_NAMES, CODECS
from ._stacks import STACK_COPIER, Rows, number_rows
from ._tables import Column, numbers_of, table_of
from ._walk import MOST_OBJECTS, are_plain, class_name, fields_of, objects_of

# The name under which a checkpoint of a Run holds the run's own state.
RUN_STATE_NAME = "stepkeeper"
MAX_DEPTH = 100
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}
FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set, Counter)}

# A torch module's state_dict carries the version of each submodule in this attribute, and loading needs it.
METADATA = "_metadata"

# Bytes, and lists of numbers, longer than this are stored as arrays: JSON is slow and holds the GIL.
_LONG = 256

# With more bare arrays than this among the names, they share one file, since each file costs a sync.
_MANY = 16

# A dict with more keys than this is worth comparing with what it was at the last save.
_MANY_KEYS = 16

# JSON would read these two code points back as one.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


def encode(
    state: Mapping[str, Any], is_alone: bool = False, makes_tables: bool = True, last: Encodings | None = None
) -> dict[str, Entry]:
    """Walk `state` without copying any array. Raises UnstorableError with the path of what cannot go.

    A process that `is_alone` saves with no other rank to store the rest of a dict that is spread.
    `last` spares work that the last call has done, and is updated for the next.
    """
    check_names(state)
    encoder = _Encoder(state, is_alone, makes_tables, last)
    arrays = {name: value for name, value in state.items() if array_adapter(type(value))}
    bare = {name: value for name, value in arrays.items() if not registered(type(value))}
    pooled = bare if len(bare) > _MANY else {}
    entries = {name: encoder.entry(name, value) for name, value in state.items() if name not in pooled}
    if pooled:
        pool = "arrays"
        while pool in state:
            pool += "_"
        entries |= encoder.pool(pool, pooled)
    encoder.finish()
    if last is not None:
        last.clear()
        last |= encoder.encodings
    return entries


def encode_apart(name: str, value: Any, state: Mapping[str, Any]) -> Entry:
    """One value that belongs with `state`. Put into a state, the result is restored as a `Frozen`."""
    encoder = _Encoder(state)
    entry = encoder.entry(name, value)
    encoder.finish()
    return entry


def is_storable(value: Any) -> bool:
    try:
        encode({"value": value})
    except UnstorableError:
        return False
    return True


def check_names(state: object) -> None:
    if not isinstance(state, Mapping):
        usage = 'state must map names to values, as in {"model": model}'
        raise TypeError(f"{usage}; got a {type(state).__name__}")
    for name in state:
        if not isinstance(name, str):
            raise UnstorableError(f"the names in a state must be strings; got {name!r}")


class _File:
    """The arrays of one name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.leaves: list[Leaf] = []
        self.sources: list[Any] = []
        self._keys = {"__metadata__"}  # safetensors keeps this one for itself

    def take(self, leaves: list[Leaf], sources: Iterable[Any]) -> bool:
        """Add them, unless one of their keys is taken."""
        keys = [leaf.key for leaf in leaves]
        if not self._keys.isdisjoint(keys):
            return False
        self._keys.update(keys)
        self.leaves += leaves
        self.sources += sources
        return True

    def new_key(self, path: KeyPath) -> str:
        """A readable name in the safetensors file. The tree refers to it, so it need only be unique."""
        key = str(path[1]) if len(path) == 2 else "/".join(map(str, path[1:] or path))
        if not key.isascii():
            key = storable(key)
        if key in self._keys:
            key = f"{key}#{len(self.leaves)}"
            while key in self._keys:
                key += "#"
        self._keys.add(key)
        return key


class _Unstacked(NamedTuple):
    """A column of arrays, and its node, which is filled in when the walk has ended."""

    file: _File
    column: Column
    node: Node


class _Encoder:
    def __init__(
        self,
        state: Mapping[str, Any],
        is_alone: bool = False,
        makes_tables: bool = True,
        last: Encodings | None = None,
    ) -> None:
        self._is_alone, self._makes_tables = is_alone, makes_tables
        users = {name: value for name, value in state.items() if name != RUN_STATE_NAME}
        self._objects = functools.cache(functools.partial(objects_of, users))
        self._tied: dict[Hashable, tuple[str, str]] = {}  # the name and the key of each identity
        # Each array is kept, after its identity, so that no other can come to have its address.
        self._met: list[tuple[Hashable, Any]] = []
        self._last = last
        self.encodings: Encodings = {}
        self._files: list[_File] = []
        self._rebuilding = 0  # how many `from_state` adapters the walk is inside
        self._unstacked: dict[tuple[Adapter, Hashable], list[_Unstacked]] = defaultdict(list)

    def entry(self, name: str, value: Any) -> Entry:
        file = self._begin(name)
        return Entry(self.node(value, (name,)), file.leaves, file.sources)

    def pool(self, pool: str, arrays: dict[str, Any]) -> dict[str, Entry]:
        file = self._begin(pool)
        trees = {name: {"of": pool} | self.node(array, (name,)) for name, array in arrays.items()}
        entries = {name: Entry(tree, [], []) for name, tree in trees.items()}
        return entries | {pool: Entry(None, file.leaves, file.sources)}

    def _begin(self, name: str) -> _File:
        self._file = _File(name)
        self._files.append(self._file)
        return self._file

    def finish(self) -> None:
        """Stack the tables' arrays. They come last, so that one which is also elsewhere is stored there."""
        alone: dict[tuple[Adapter, Hashable], list[Any]] = defaultdict(list)
        for file in self._files if self._unstacked else ():
            for leaf, source in zip(file.leaves, file.sources, strict=True):
                alone[leaf.adapter, leaf.adapter.form_of(source)].append(source)
        for (adapter, form), columns in self._unstacked.items():
            self._stack(adapter, columns, alone[adapter, form])

    def stacked(self, adapter: Adapter, column: Column) -> Node:
        try:
            adapter.describe(column.values[0])
        except TypeError as error:
            raise UnstorableError(f"{spell(column.path_of(0))} cannot be stored: {error}") from None
        node = {"type": "rows"}
        self._unstacked[adapter, adapter.form_of(column.values[0])].append(
            _Unstacked(self._file, column, node)
        )
        return node

    def _stack(self, adapter: Adapter, columns: list[_Unstacked], alone: list[Any]) -> None:
        rows, numbers = number_rows(adapter, [each.column.values for each in columns], alone)
        home, first, _ = columns[0]
        dtype, shape, _, _, details, _ = adapter.describe(first.values[0])
        # With its length in the key, a stack that grows is new, and so has not diverged if it gains a NaN.
        key = home.new_key((*first.path, f"({len(rows)} rows)"))
        element = (details or {}).get("dtype", dtype)
        home.leaves.append(Leaf(key, dtype, (len(rows), *shape), None, STACK_COPIER, element, is_stack=True))
        home.sources.append(Rows(adapter, rows))
        stack = {"type": adapter.library, "key": key, **(details or {})}
        for (self._file, column, node), own in zip(columns, numbers, strict=True):
            tied = np.flatnonzero(own < 0).tolist()
            node["stack"] = stack if self._file is home else stack | {"of": home.name}
            node["rows"] = self.packed(own, (*column.path, "(row)"))
            node["tied"] = [[at, self.node(column.values[at], column.path_of(at))] for at in tied]

    def node(self, value: Any, path: KeyPath) -> Any:
        kind = type(value)
        if kind is bool or value is None:
            return value
        if kind is str and (value.isascii() or not _SURROGATE_PAIR.search(value)):
            return value
        # Any JSON reader gets these right.
        if (kind is int and abs(value) < 2**53) or (kind is float and math.isfinite(value)):
            return value
        try:
            if (adapter := array_adapter(kind)) and not registered(kind):
                return self._array(adapter, value, path)
            if len(path) > MAX_DEPTH:
                raise UnstorableError(f"{spell(path[:4])}... contains itself, or nests over {MAX_DEPTH} deep")
            node = self._registered(value, kind, path) or self._builtin(value, kind, path)
            return self._object(value, kind, path) if node is None else node
        except _Refusal as refusal:
            raise UnstorableError(f"{spell(path)} cannot be stored: {refusal}") from None

    def _builtin(self, value: Any, kind: type, path: KeyPath) -> Any:
        name = kind.__name__
        if MAPPINGS.get(name) is kind:
            return self._mapping(value, path)
        if kind is list:
            return self._items(value, path)
        if COLLECTIONS.get(name) is kind:
            node = {"type": name, "items": self._items(list(value), path)}
            if kind is deque:
                node["maxlen"] = value.maxlen
            return node
        if kind is bytearray or (kind is bytes and len(value) > _LONG):
            return {"type": "buffer", "as": name, "data": self.packed(np.frombuffer(value, np.uint8), path)}
        if kind in CODEC_NAMES:
            return {"type": CODEC_NAMES[kind], "value": _refusing(CODECS[CODEC_NAMES[kind]].encode, value)}
        return None

    def _registered(self, value: Any, kind: type, path: KeyPath) -> Node | None:
        if not (registration := registered(kind)):
            return None
        state = registration.get_state(value)
        if registered(type(state)) is registration:
            raise _Refusal(f"its adapter's get_state returned another {type(state).__name__}")
        if registration.set_state:
            return self._stateful(kind, "state_dict", state, path)
        self._rebuilding += 1
        tree = self.node(state, path)
        self._rebuilding -= 1
        return {"type": "registered", "class": class_name(kind), "state": tree}

    def _stateful(self, kind: type, stored_kind: str, state: Any, path: KeyPath) -> Node:
        if self._rebuilding:
            raise _Refusal(f"a {kind.__name__} is restored in place, so the adapter needs set_state=")
        return {"type": "stateful", "kind": stored_kind, "state": self.node(state, path)}

    def _object(self, value: Any, kind: type, path: KeyPath) -> Node:
        if kind is Entry or kind is Frozen:
            return self._frozen(value.entry() if kind is Frozen else value, path)
        if kind is Spread and self._is_alone and value.gathered:
            return self._mapping(value.gathered(), path)
        if kind is Spread:
            return self._mapping(dict(value), path, may_be_table=False) | {
                "spread": spell(path),
                "among": value.ranks,
            }
        if kind is Pickled:
            buffers = _refusing(functools.partial(dump, shared=self._objects()), value.value)
            data = [self.packed(np.frombuffer(each, np.uint8), path) for each in buffers]
            return {"type": "pickled", "class": class_name(type(value.value)), "data": data}
        if found := stateful(value, self._objects):
            # What an adapter checks against a template, such as a model's weights, stays under its own keys.
            outer, self._makes_tables = self._makes_tables, self._makes_tables and not found.template
            node = self._stateful(kind, found.kind, found.get(), path)
            self._makes_tables = outer
            return node
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            return {"type": "enum", "class": class_name(kind), "name": value.name}
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            fields = dict(zip(kind._fields, value, strict=True))
            return {"type": "namedtuple", "class": class_name(kind), "fields": self._fields(fields, path)}
        for adapter in adapters():
            if split := adapter.split(value):
                parts = self._fields(split[1], path)
                return {"type": "parts", "library": adapter.library, "kind": split[0], "fields": parts}
        if (attributes := fields_of(value)) is not None:
            return {"type": "record", "class": class_name(kind), "fields": self._fields(attributes, path)}
        raise _Refusal(
            f"it is a {kind.__module__}.{kind.__qualname__}. Wrap it in stepkeeper.Pickled, give it "
            "state_dict and load_state_dict methods, or call stepkeeper.register_adapter for it"
        )

    def _frozen(self, entry: Entry, path: KeyPath) -> Node:
        keys = {leaf.key: self._file.new_key((*path, leaf.key)) for leaf in entry.leaves}
        self._file.leaves += [leaf._replace(key=keys[leaf.key]) for leaf in entry.leaves]
        self._file.sources += entry.sources
        return {"type": "frozen", "tree": entry.tree, "keys": keys}

    def _fields(self, fields: dict[str, Any], path: KeyPath) -> Node:
        return {name: self.node(field, (*path, name)) for name, field in fields.items()}

    def _items(self, items: list[Any], path: KeyPath) -> Any:
        kinds = set(map(type, items)) if len(items) > _LONG else None
        if kinds in ({float}, {int}) and (numbers := numbers_of(items, *kinds)) is not None:
            return {"type": "buffer", "as": "list", "data": self.packed(numbers, path)}
        if len(items) > MOST_OBJECTS and self._makes_tables:
            return table_of(self, Column.of(list(items), range(len(items)), path))
        return [self.node(item, (*path, index)) for index, item in enumerate(items)]

    def packed(self, values: Any, path: KeyPath) -> Any:
        """Plain values that are an array only because they are many. A NaN among them is no divergence."""
        node = self.node(values, path)
        self._file.leaves[-1] = self._file.leaves[-1]._replace(element=None)
        return node

    def _mapping(self, items: Any, path: KeyPath, may_be_table: bool = True) -> Node:
        if len(items) > MOST_OBJECTS and may_be_table and self._makes_tables and _is_data(items):
            names = list(items)
            keys = table_of(self, Column.of(names, names, path, "(key)"))
            values = table_of(self, Column.of(list(items.values()), names, path))
        elif len(items) > _MANY_KEYS and self._last is not None and (outline := outline_of(items)):
            keys, values = self._recalled(outline, path) or self._remembered(items, outline, path)
        else:
            keys, values = self._keys_and_values(items, path)
        node: Node = {"type": type(items).__name__, "keys": keys, "values": values}
        if factory := getattr(items, "default_factory", None):
            node["factory"] = next((name for name, kind in FACTORIES.items() if kind is factory), "other")
        if metadata := getattr(items, METADATA, None):
            node["metadata"] = self.node(metadata, (*path, METADATA))
        return node

    def _keys_and_values(self, items: dict[Any, Any], path: KeyPath) -> tuple[list[Any], list[Any]]:
        keys = [key if type(key) is str and key.isascii() else self.node(key, (*path, key)) for key in items]
        return keys, [self.node(value, (*path, key)) for key, value in items.items()]

    def _recalled(self, outline: Outline, path: KeyPath) -> tuple[list[Any], list[Any]] | None:
        last = self._last.get(path) if self._last else None
        if not last or last.traits != outline.traits or not last.tied.keys().isdisjoint(self._tied.keys()):
            return None
        if not self._file.take(last.leaves, map(outline.arrays.__getitem__, last.positions)):
            return None
        self._tied |= last.tied
        self._met.append((None, outline.arrays))
        self.encodings[path] = last
        return last.keys, last.values

    def _remembered(self, items: Any, outline: Outline, path: KeyPath) -> tuple[list[Any], list[Any]]:
        first_leaf, first_tie, first_met = len(self._file.leaves), len(self._tied), len(self._met)
        keys, values = self._keys_and_values(items, path)
        tied = dict(itertools.islice(self._tied.items(), first_tie, None))
        places = {id(array): at for at, array in enumerate(outline.arrays)}
        positions = [places.get(id(source), -1) for source in self._file.sources[first_leaf:]]
        is_self_contained = all(identity in tied for identity, _ in self._met[first_met:])
        if is_self_contained and -1 not in positions:
            leaves = self._file.leaves[first_leaf:]
            self.encodings[path] = Encoding(outline.traits, keys, values, leaves, positions, tied)
        return keys, values

    def _array(self, adapter: Adapter, array: Any, path: KeyPath) -> Node:
        dtype, shape, source, identity, details, shard = _refusing(adapter.describe, array)
        # Whether an empty shard is tied cannot be told, and every rank must give the same answer.
        tied = self._tied.get(identity) if shard is None else None
        self._met.append((identity, array))
        if tied is None:
            tied = self._tied[identity] = self._file.name, self._file.new_key(path)
            element = details.get("dtype", dtype) if details else dtype
            self._file.leaves.append(Leaf(tied[1], dtype, shape, shard, adapter, element))
            self._file.sources.append(source)
        node = {"type": adapter.library, "key": tied[1]}
        if tied[0] != self._file.name:
            node["of"] = tied[0]
        return node | details if details else node


def _is_data(items: dict[Any, Any]) -> bool:
    """As opposed to named weights, each of which should be under its own key in the file."""
    return are_plain(items.values()) or any(type(key) is not str for key in items)


class _Refusal(Exception):
    """Why one value cannot be stored. Not a TypeError, which a user's own `state_dict` might raise."""


def _refusing(function: Any, value: Any) -> Any:
    try:
        return function(value)
    except TypeError as error:
        raise _Refusal(str(error)) from None
