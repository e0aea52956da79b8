"""From a checkpoint back into a live state: first a plan that changes nothing, then the changes."""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

from stepkeeper.checkpoint._adapter import LIBRARIES, Node, ShardedLike, adapter, array_adapter, stateful
from stepkeeper.checkpoint._encode import COLLECTIONS, FACTORIES, MAPPINGS, MAX_DEPTH, fields_of
from stepkeeper.checkpoint._errors import Path, SignatureMismatchError, spell
from stepkeeper.checkpoint._plain import CODECS
from stepkeeper.checkpoint._reader import Reader, StoredArray

MAX_DIFFERENCES_SHOWN = 20


def plan_restore(reader: Reader, state: MutableMapping[str, Any]) -> Callable[[], None]:
    """Read and check all that `state` names, and return the function that puts it in place."""
    planner = _Planner(reader)
    values = {name: planner.entry(name, live) for name, live in state.items()}
    if differences := planner.differences:
        lines = differences[:MAX_DIFFERENCES_SHOWN]
        if len(differences) > len(lines):
            lines.append(f"and {len(differences) - len(lines)} more")
        heading = f"the checkpoint {str(reader.folder)!r} does not fit the state:"
        raise SignatureMismatchError("\n  ".join([heading, *lines]))
    replaced = {name: value for name, value in values.items() if value is not state[name]}
    if replaced and not isinstance(state, MutableMapping):
        raise TypeError(f"state must be a dict, so that {next(iter(replaced))!r} can be replaced in it")

    def apply() -> None:
        for change in planner.changes:
            change()
        for name, value in replaced.items():
            state[name] = value

    return apply


class _Planner:
    """Walks a stored tree and the live value side by side.

    Each method returns the restored value. Where that is the live object itself, the change to it waits
    in `changes`. Inside an object's `state_dict` all is built anew, and the live value is only a guide.
    """

    def __init__(self, reader: Reader) -> None:
        self.differences: list[str] = []
        self.changes: list[Callable[[], object]] = []
        self._reader = reader
        self._in_place = True
        self._places_arrays = True
        self._built: dict[Hashable, Any] = {}
        self._ties: dict[Hashable, tuple[StoredArray, Path, Any]] = {}
        self._classes: dict[str, type] = {}

    def entry(self, name: str, live: Any) -> Any:
        self._name = name
        if name not in self._reader.trees:
            return self._differ((name,), f"not in the checkpoint, which has {list(self._reader.trees)}")
        return self._value(self._reader.trees[name], live, (name,))

    def _differ(self, path: Path, difference: str) -> None:
        self.differences.append(f"{spell(path)}: {difference}")

    def _value(self, node: Any, live: Any, path: Path) -> Any:
        kind = node["type"] if type(node) is dict else None
        if kind in LIBRARIES:
            return self._array(node, live, path)
        if kind == "stateful":
            return self._stateful(node, live, path)
        if len(path) > MAX_DEPTH + 1:
            raise ValueError("its tree nests too deeply")
        if kind in MAPPINGS:
            return self._mapping(node, live, path)
        if type(node) is list or kind in COLLECTIONS:
            return self._sequence(node, live, path)
        if kind in ("namedtuple", "record", "parts"):
            return self._composite(node, live, path)
        self._absent(live, path, "a plain value")
        if kind == "buffer":
            return self._buffer(node, live, path)
        if kind == "enum":
            member = node["name"]
            found = self._class(
                node, live, path, lambda k: issubclass(k, enum.Enum) and member in k.__members__
            )
            return None if found is None else found[member]
        return node if kind is None else CODECS[kind].decode(node["value"])

    def _absent(self, live: Any, path: Path, stored: str = "nothing") -> None:
        """Note each array or stateful object in `live`, for which the checkpoint has only `stored`."""
        if live is None or type(live) in (int, float, str, bool) or len(path) > MAX_DEPTH:
            return
        if (array_adapter(type(live)) and live.shape != ()) or stateful(live):
            self._differ(path, f"the state has a {type(live).__name__} and the checkpoint has {stored}")
        elif isinstance(live, Mapping | list | tuple):
            for key, item in live.items() if isinstance(live, Mapping) else enumerate(live):
                self._absent(item, (*path, key), stored)

    def _array(self, node: Node, live: Any, path: Path) -> Any:
        stored = self._reader.array(node.get("of", self._name), node["key"])
        library = adapter(node["type"])
        like = None
        if type(live) is ShardedLike:
            like = live.array if tuple(live.array.shape) == stored.shape else None
        elif array_adapter(type(live)):
            self._compare(stored, node, live, path)
            like = live if array_adapter(type(live)) is library else None
        else:
            self._absent(live, path, "an array")
        if self.differences:
            return None  # nothing will be restored, so nothing more is read
        in_place = self._in_place and like is not None and library.is_writable(like)
        place = self._places_arrays and not in_place
        # Tied arrays come back as one object, but an object that has been written into is not shared out.
        key = stored, node.get("parameter"), place
        if key not in self._built:
            try:
                self._built[key] = library.build(stored, node, like, place)
            except LookupError as error:
                return self._differ(path, str(error))
        if not in_place:
            return self._built[key]
        self.changes.append(functools.partial(library.write, live, self._built[key]))
        for placed in (False, True):
            self._built.setdefault((stored, node.get("parameter"), placed), live)
        return live

    def _compare(self, stored: StoredArray, node: Node, live: Any, path: Path) -> None:
        library = array_adapter(type(live))
        assert library
        try:
            described = library.describe(live)
        except TypeError as error:
            return self._differ(path, str(error))
        have = (
            (described.details or {}).get("dtype", described.dtype),
            described.shard[0] if described.shard else described.shape,
        )
        want = node.get("dtype", stored.dtype), stored.shape
        # A numpy scalar is a number like any other, and a string's length is part of its dtype.
        if have != want and not (node.get("scalar") and live.shape == ()):
            saved, now = (f"{dtype}{list(shape)}" for dtype, shape in (want, have))
            self._differ(path, f"{saved} in the checkpoint, {now} in the state")
        elif (
            library.library != node["type"]
            and live.shape != ()
            and library.is_writable(live)
            and node["type"] != "jax"
        ):
            self._differ(
                path, f"a {node['type']} array in the checkpoint, a {library.library} one in the state"
            )
        elif (
            described.shard is None
            and library.is_writable(live)
            and (self._in_place or not self._places_arrays)
        ):
            first, first_path, _ = self._ties.setdefault(described.identity, (stored, path, described.source))
            if first is not stored:
                self._differ(path, f"tied to {spell(first_path)} in the state but not in the checkpoint")

    def _stateful(self, node: Node, live: Any, path: Path) -> Any:
        found = stateful(live)
        if not found or found.kind != node["kind"]:
            have = found.kind if found and found.kind != "state_dict" else type(live).__name__
            return self._differ(
                path, f"the checkpoint has the state of a {node['kind']} object; the state has a {have}"
            )
        outer = self._in_place, self._places_arrays
        self._in_place, self._places_arrays = False, not found.places_arrays
        known = len(self.differences)
        value = self._value(node["state"], (found.template or found.get)(), path)
        self._in_place, self._places_arrays = outer
        if found.objection and (objection := found.objection(value)):
            self._differ(path, objection)
        if len(self.differences) == known:
            self.changes.append(functools.partial(found.set, value))
        return live

    def _children(self, nodes: Mapping[Any, Any], live: Mapping[Any, Any], path: Path) -> dict[Any, Any]:
        for key in live:
            if key not in nodes:
                self._absent(live[key], (*path, key))
        # `in` first: a defaultdict would grow.
        return {
            key: self._value(node, live[key] if key in live else None, (*path, key))
            for key, node in nodes.items()
        }

    def _mapping(self, node: Node, live: Any, path: Path) -> Any:
        keys = [key if type(key) is str else self._value(key, None, (*path, "key")) for key in node["keys"]]
        guide = live if isinstance(live, Mapping) else {}
        if type(live) is ShardedLike:
            guide = dict.fromkeys(keys, live)
        elif guide is not live:
            self._absent(live, path, "a dict")
        items = self._children(dict(zip(keys, node["values"], strict=True)), guide, path)
        kind = MAPPINGS[node["type"]]
        if self._in_place and type(live) is kind:
            mapping = live
        elif kind is collections.defaultdict:
            mapping = collections.defaultdict(
                FACTORIES.get(node.get("factory", ""), getattr(live, "default_factory", None))
            )
        else:
            mapping = kind()
        metadata = self._value(node.get("metadata"), None, (*path, "_metadata"))

        def fill() -> None:
            mapping.clear()
            for key, item in items.items():
                mapping[key] = item
            if metadata is not None:
                mapping._metadata = metadata

        return self._now_or_later(fill, mapping, live)

    def _sequence(self, node: Any, live: Any, path: Path) -> Any:
        kind, nodes = (list, node) if type(node) is list else (COLLECTIONS[node["type"]], node["items"])
        guide = live if isinstance(live, list | tuple | collections.deque) else ()
        if guide is not live:
            self._absent(live, path, f"a {kind.__name__}")
        if type(nodes) is list:
            items = list(self._children(dict(enumerate(nodes)), dict(enumerate(guide)), path).values())
        else:
            items = self._value(nodes, None, path) or []
        value = collections.deque(items, node["maxlen"]) if kind is collections.deque else kind(items)
        return self._refilled(live, value)

    def _buffer(self, node: Node, live: Any, path: Path) -> Any:
        data = self._array(node["data"], None, path)
        if data is None:
            return None
        converters: dict[str, Callable[[Any], Any]] = {
            "list": type(data).tolist,
            "bytes": bytes,
            "bytearray": bytearray,
        }
        return self._refilled(live, converters[node["as"]](data.reshape(-1)))

    def _refilled(self, live: Any, value: Any) -> Any:
        """`live` with the items of `value` if it is a container that can take them, or else `value`."""
        same = type(live) is type(value) and getattr(live, "maxlen", None) == getattr(value, "maxlen", None)
        if not (self._in_place and same and hasattr(live, "clear")):
            return value
        self.changes += [
            live.clear,
            functools.partial(live.update if type(live) is set else live.extend, value),
        ]
        return live

    def _composite(self, node: Node, live: Any, path: Path) -> Any:
        if node["type"] == "parts":
            library = adapter(node["library"])
            split = library.split(live) if live is not None else None
            parts = self._children(node["fields"], split[1] if split else {}, path)
            try:
                return None if self.differences else library.join(node["kind"], parts, live)
            except LookupError as error:
                return self._differ(path, str(error))
        if node["type"] == "namedtuple":
            names = tuple(node["fields"])
            kind = self._class(
                node,
                live,
                path,
                lambda found: issubclass(found, tuple) and getattr(found, "_fields", None) == names,
            )
            fields = self._children(node["fields"], live._asdict() if hasattr(live, "_asdict") else {}, path)
            return kind and tuple.__new__(kind, fields.values())
        return self._record(node, live, path)

    def _record(self, node: Node, live: Any, path: Path) -> Any:
        namespaces = (types.SimpleNamespace, argparse.Namespace)
        kind = self._class(
            node, live, path, lambda found: found in namespaces or dataclasses.is_dataclass(found)
        )
        fields = self._children(node["fields"], fields_of(live) or {}, path)
        if kind is None:
            return None
        if type(live) is kind:
            frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
            record = live if self._in_place and not frozen else copy.copy(live)
        else:
            record = kind() if kind in namespaces else object.__new__(kind)

        def fill() -> None:
            for name, field in fields.items():
                if name in getattr(kind, "__slots__", ()):
                    object.__setattr__(record, name, field)
                else:
                    vars(record)[name] = field

        return self._now_or_later(fill, record, live)

    def _now_or_later(self, fill: Callable[[], None], value: Any, live: Any) -> Any:
        if value is live:
            self.changes.append(fill)
        else:
            fill()
        return value

    def _class(self, node: Node, live: Any, path: Path, fits: Callable[[type], bool]) -> Any:
        """The class that `node` names: the live value's, or one that is loaded. Nothing is imported."""
        name = node["class"]
        module, _, qualified = name.partition(":")
        # By its last name, so that a class may move between modules.
        if type(live).__name__ == qualified.rpartition(".")[2] and fits(type(live)):
            self._classes[name] = type(live)
        found: Any = self._classes.get(name)
        if found is None:
            found = sys.modules.get(module)
            for part in qualified.split("."):
                found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type) and fits(found):
            return found
        fields = f" with the fields {list(node['fields'])}" if "fields" in node else ""
        return self._differ(path, f"needs the class {name}{fields}: import it, or put one here in the state")
