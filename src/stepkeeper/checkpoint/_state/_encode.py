"""From a state to JSON trees, and the list of arrays that those trees refer to."""

import enum
import functools
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepkeeper._frameworks import Node, Spread, adapters, array_adapter, registered, stateful
from stepkeeper.checkpoint._errors import KeyPath, UnstorableError, spell

from ._files import ArrayFiles
from ._frozen import Entry, Frozen
from ._outlines import Encodings, KeysAndValues, outline_of
from ._pickled import Pickled, dump
from ._plain import CODEC_NAMES, CODECS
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
    encoder = _Encoder(state, ArrayFiles(last), is_alone, makes_tables)
    arrays = {name: value for name, value in state.items() if array_adapter(type(value))}
    bare = {name: value for name, value in arrays.items() if not registered(type(value))}
    pooled = bare if len(bare) > _MANY else {}
    entries = {name: encoder.entry(name, value) for name, value in state.items() if name not in pooled}
    if pooled:
        pool = "arrays"
        while pool in state:
            pool += "_"
        entries |= encoder.pool(pool, pooled)
    encoder.files.finish()
    return entries


def encode_apart(name: str, value: Any, state: Mapping[str, Any]) -> Entry:
    """One value that belongs with `state`. Put into a state, the result is restored as a `Frozen`."""
    encoder = _Encoder(state, ArrayFiles(None))
    entry = encoder.entry(name, value)
    encoder.files.finish()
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


class _Encoder:
    def __init__(
        self, state: Mapping[str, Any], files: ArrayFiles, is_alone: bool = False, makes_tables: bool = True
    ) -> None:
        self.files, self._is_alone, self._makes_tables = files, is_alone, makes_tables
        users = {name: value for name, value in state.items() if name != RUN_STATE_NAME}
        self._objects = functools.cache(functools.partial(objects_of, users))
        self._rebuilding = 0  # how many `from_state` adapters the walk is inside

    def entry(self, name: str, value: Any) -> Entry:
        entry = self.files.begin(name)
        return entry._replace(tree=self.node(value, (name,)))

    def pool(self, pool: str, arrays: dict[str, Any]) -> dict[str, Entry]:
        entry = self.files.begin(pool)
        trees = {name: {"of": pool} | self.node(array, (name,)) for name, array in arrays.items()}
        return {name: Entry(tree, [], []) for name, tree in trees.items()} | {pool: entry}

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
                return self.files.add(adapter, value, _refusing(adapter.describe, value), path)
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
            return self._items(list(value), path)
        if COLLECTIONS.get(name) is kind:
            node = {"type": name, "items": self._items(list(value), path)}
            if kind is deque:
                node["maxlen"] = value.maxlen
            return node
        if kind is bytearray or (kind is bytes and len(value) > _LONG):
            return {
                "type": "buffer",
                "as": name,
                "data": self.files.packed(np.frombuffer(value, np.uint8), path),
            }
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
            return self.files.frozen(value.entry() if kind is Frozen else value, path)
        if kind is Spread and self._is_alone and value.gathered:
            return self._mapping(value.gathered(), path)
        if kind is Spread:
            return self._mapping(dict(value), path, may_be_table=False) | {
                "spread": spell(path),
                "among": value.ranks,
            }
        if kind is Pickled:
            buffers = _refusing(functools.partial(dump, shared=self._objects()), value.value)
            data = [self.files.packed(np.frombuffer(each, np.uint8), path) for each in buffers]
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

    def _fields(self, fields: dict[str, Any], path: KeyPath) -> Node:
        return {name: self.node(field, (*path, name)) for name, field in fields.items()}

    def _items(self, items: list[Any], path: KeyPath) -> Any:
        kinds = set(map(type, items)) if len(items) > _LONG else None
        if kinds in ({float}, {int}) and (numbers := numbers_of(items, *kinds)) is not None:
            return {"type": "buffer", "as": "list", "data": self.files.packed(numbers, path)}
        if len(items) > MOST_OBJECTS and self._makes_tables:
            return table_of(self.node, self.files, Column.of(items, range(len(items)), path))
        return [self.node(item, (*path, index)) for index, item in enumerate(items)]

    def _mapping(self, items: Any, path: KeyPath, may_be_table: bool = True) -> Node:
        if len(items) > MOST_OBJECTS and may_be_table and self._makes_tables and not _has_named_arrays(items):
            names = list(items)
            keys = table_of(self.node, self.files, Column.of(names, names, path, "(key)"))
            values = table_of(self.node, self.files, Column.of(list(items.values()), names, path))
        elif len(items) > _MANY_KEYS and self.files.remembers and (outline := outline_of(items)):
            encode_anew = functools.partial(self._keys_and_values, items, path)
            keys, values = self.files.recalled(outline, path) or self.files.remembered(
                outline, path, encode_anew
            )
        else:
            keys, values = self._keys_and_values(items, path)
        node: Node = {"type": type(items).__name__, "keys": keys, "values": values}
        if factory := getattr(items, "default_factory", None):
            node["factory"] = next((name for name, kind in FACTORIES.items() if kind is factory), "other")
        if metadata := getattr(items, METADATA, None):
            node["metadata"] = self.node(metadata, (*path, METADATA))
        return node

    def _keys_and_values(self, items: dict[Any, Any], path: KeyPath) -> KeysAndValues:
        keys = [key if type(key) is str and key.isascii() else self.node(key, (*path, key)) for key in items]
        return keys, [self.node(value, (*path, key)) for key, value in items.items()]


def _has_named_arrays(items: dict[Any, Any]) -> bool:
    """Such as weights, each of which should be under its own key in the file."""
    return not are_plain(items.values()) and all(type(key) is str for key in items)


class _Refusal(Exception):
    """Why one value cannot be stored. Not a TypeError, which a user's own `state_dict` might raise."""


def _refusing(function: Any, value: Any) -> Any:
    try:
        return function(value)
    except TypeError as error:
        raise _Refusal(str(error)) from None
