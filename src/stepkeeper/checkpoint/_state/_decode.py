"""From a stored tree back to a value, guided by the live one."""

import collections
import copy
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from numpy.typing import NDArray

from stepkeeper._base import describe
from stepkeeper._frameworks import (
    Node,
    ShardedLike,
    Spread,
    Stored,
    adapter,
    array_adapter,
    records,
    registrations,
    stateful,
)
from stepkeeper.checkpoint._errors import CheckpointError, KeyPath, spell

from ._encode import COLLECTIONS, FACTORIES, MAPPINGS, MAX_DEPTH, METADATA
from ._frozen import ArrayCopy, Frozen
from ._pickled import Pickled, plan_load
from ._plain import CODECS
from ._plan import ArrayDecoder, Mode, Plan, StoredState
from ._table_reading import TableTrees, TableValues
from ._walk import (
    ClassFinder,
    are_plain,
    class_name,
    fields_of,
    is_record,
    objects_of,
)


class Decoder:
    """Walks a stored tree and the live value side by side.

    Each method returns the restored value. Where that is the live object itself, the change to it waits
    in the plan.
    """

    def __init__(
        self, reader: StoredState, plan: Plan, arrays: ArrayDecoder, state: Mapping[str, Any]
    ) -> None:
        self._objects = functools.cache(functools.partial(objects_of, state))
        self._reader = reader
        self._plan = plan
        self._arrays = arrays
        self._classes = ClassFinder()
        self._left_out = 0  # how many arrays a partial copy has lacked, for which live ones stand in
        self._refilled: dict[int, tuple[Any, Any]] = {}

    def entry(self, name: str, live: Any, in_place: bool) -> Any:
        self._name, self._mode = name, Mode(in_place, places_arrays=True)
        if name not in self._reader.trees:
            names = list(self._reader.trees)
            return self._plan.differ((name,), f"not in the checkpoint, which has {names!s:.500}")
        return self.value(self._reader.trees[name], live, (name,))

    def value(self, node: Any, live: Any, path: KeyPath) -> Any:
        if len(path) > MAX_DEPTH + 1:
            raise ValueError("its tree nests too deeply")
        if type(node) is list:
            return self._sequence(node, live, path)
        if type(node) is dict and node["type"] in self._BY_TYPE:
            return self._BY_TYPE[node["type"]](self, node, live, path)
        if type(node) is dict and node["type"] not in CODECS:  # it is the name of an array's library
            if stored := self._reader.array(node.get("of", self._name), node["key"]):
                stored = self._arrays.row(stored, node["row"]) if "row" in node else stored
                return self._arrays.decode(stored, node, live, path, self._mode)
            self._left_out += 1
            return live if array_adapter(type(live)) else None
        self._plan.lacks(live, path, "a plain value")
        return CODECS[node["type"]].decode(node["value"]) if type(node) is dict else node

    def _children(self, nodes: Mapping[Any, Any], live: Mapping[Any, Any], path: KeyPath) -> dict[Any, Any]:
        for key in [key for key in live if key not in nodes and (id(live), key) not in self._plan.added_keys]:
            # A key with a NaN in it equals no other, so its twin is known by its spelling.
            twins = (each for each in nodes if each not in live and repr(each) == repr(key))
            if "nan" in repr(key).lower() and (twin := next(twins, None)) is not None:
                live = {**live, twin: live[key]}
            else:
                self._plan.lacks(live[key], (*path, key), "nothing")
        return {key: self.value(node, _guide(live, key, node), (*path, key)) for key, node in nodes.items()}

    def _stored(self, node: Node) -> Stored:
        stored = self._reader.array(node.get("of", self._name), node["key"])
        assert stored is not None
        return stored

    def _frozen(self, node: Node, live: Any, path: KeyPath) -> Any:
        # Its arrays are read now, since the checkpoint may be gone by the time that they are needed.
        try:
            arrays = {own: ArrayCopy.of(self._stored({"key": key})) for own, key in node["keys"].items()}
        except LookupError as error:
            return self._plan.differ(path, str(error))
        return Frozen(node["tree"], arrays)

    def _pickled(self, node: Node, live: Any, path: KeyPath) -> Any:
        saved = node["class"].rpartition(":")[2]
        if type(live) is not Pickled or type(live.value).__qualname__ != saved:
            advice = "only a stepkeeper.Pickled of one, in this place, can take it"
            return self._plan.differ(path, f"the checkpoint has a pickled {saved}: {advice}")
        buffers = [self._stored(each).whole() for each in node["data"]]
        try:
            fill = plan_load(live.value, self._objects(), buffers)
        except Exception as error:
            return self._plan.differ(path, f"it cannot be unpickled: {describe(error):.1000}")
        self._plan.changes.append(functools.partial(_load, lambda _: fill(), None, path))
        return live

    def _stateful(self, node: Node, live: Any, path: KeyPath) -> Any:
        found = stateful(live, self._objects, node["kind"]) or stateful(live)
        if live is None:
            difference = "the checkpoint has an object's state here, and there is no object"
            return self._plan.differ(path, difference)
        if not found or found.kind != node["kind"]:
            have = found.kind if found and found.kind != "state_dict" else type(live).__name__
            stored = f"the checkpoint has the state of a {node['kind']} object"
            advice = "" if found else " (if it had an adapter, call stepkeeper.register_adapter first)"
            return self._plan.differ(path, f"{stored}; the state has a {have}{advice}")
        mode = Mode(in_place=False, places_arrays=not found.places_arrays)
        is_strict = self._plan.is_strict
        guide = ((found.template if is_strict else found.guide) or found.get)()
        value = self._in_mode(mode, node["state"], guide, path)
        if is_strict and found.objection and (objection := found.objection(value)):
            self._plan.differ(path, objection)
        revise = self._plan.revisions.get(id(live), lambda state: state)
        self._plan.changes.append(
            functools.partial(_load, lambda state: found.set(revise(state)), value, path)
        )
        return live

    def _mapping(self, node: Node, live: Any, path: KeyPath) -> Any:
        guide = live if isinstance(live, Mapping) else {}
        if type(live) is ShardedLike:
            guide = dict.fromkeys(self._item_nodes(node, live, path), live)
        elif guide is not live:
            self._plan.lacks(live, path, "a dict")
        mapping: Any = MAPPINGS[node["type"]]()
        is_spread = type(live) is Spread
        values = self._unguided(node["values"], path) if are_plain(guide.values()) and not is_spread else None
        if values is None:
            mapping.update(self._children(self._item_nodes(node, live, path), guide, path))
        else:
            mapping.update(dict(zip(self._keys(node, path), values, strict=True)))
        if "spread" in node:
            self._gather(mapping, node, guide, path)
        if "factory" in node:
            mapping.default_factory = FACTORIES.get(node["factory"], getattr(live, "default_factory", None))
            if mapping.default_factory is None:
                self._plan.differ(path, "needs a defaultdict's factory: put such a dict here in the state")
        if "metadata" in node:
            setattr(mapping, METADATA, self.value(node["metadata"], None, (*path, METADATA)))
        return self._refill(live, node, mapping)

    def _item_nodes(self, node: Node, live: Any, path: KeyPath) -> dict[Any, Any]:
        items = zip(self._keys(node, path), TableTrees(self, path).column(node["values"]), strict=True)
        others = live.others if type(live) is Spread else ()
        return {key: item for key, item in items if key not in others}

    def _keys(self, node: Node, path: KeyPath) -> list[Any]:
        return TableValues(self, (*path, "key")).column(node["keys"])

    def _gather(self, mapping: Any, node: Node, guide: Mapping[Any, Any], path: KeyPath) -> None:
        """Add the items that other ranks have saved of a dict that is spread."""
        own = self._reader
        for reader, other in own.spread_over(self._name, node):
            self._reader = reader
            for key, item in self._item_nodes(other, guide, path).items():
                if key not in mapping:
                    mapping[key] = self.value(item, guide.get(key), (*path, key))
        self._reader = own

    def _sequence(self, node: Any, live: Any, path: KeyPath) -> Any:
        is_list = type(node) is list or node["type"] == "table"
        kind: type = list if is_list else COLLECTIONS[node["type"]]
        nodes: Any = node if is_list else node["items"]
        guide = live if isinstance(live, list | tuple | collections.deque) else ()
        if guide is not live:
            self._plan.lacks(live, path, f"a {kind.__name__}")
        if type(nodes) is dict and nodes["type"] == "buffer":
            self._plan.lacks(guide, path, "numbers")
            items = self._buffer(nodes, None, path)
        else:
            items = self._items(nodes, guide, path)
        value = collections.deque(items, node["maxlen"]) if kind is collections.deque else kind(items)
        return self._refill(live, node, value)

    def _items(self, nodes: Any, guide: Sequence[Any], path: KeyPath) -> list[Any]:
        is_replaced = are_plain(guide) or (type(nodes) is dict and self._has_moved_on(nodes, guide))
        if is_replaced and (items := self._unguided(nodes, path)) is not None:
            return items
        trees = TableTrees(self, path).column(nodes)
        return list(self._children(dict(enumerate(trees)), dict(enumerate(guide)), path).values())

    def _has_moved_on(self, table: Node, guide: Sequence[Any]) -> bool:
        """In a deque, or a list that has grown, a live item has nothing to do with the one in its place."""
        has_grown = len(guide) < self._stored(table["which"]).shape[0]
        return has_grown or type(guide) is collections.deque

    def _unguided(self, nodes: Any, path: KeyPath) -> list[Any] | None:
        """The items, if they can be built much sooner than one by one, and with no help from live ones."""
        if type(nodes) is list:
            return list(nodes) if are_plain(nodes) else None
        known, left_out = len(self._plan.differences), self._left_out
        items = TableValues(self, path).column(nodes)
        if len(self._plan.differences) == known and self._left_out == left_out:
            return items
        del self._plan.differences[known:]
        return None

    def numbers(self, node: Node) -> NDArray[Any]:
        return self._stored(node).whole().reshape(-1)

    def rows_of(self, stack: Node, path: KeyPath) -> list[Any] | None:
        return self._arrays.rows(self._stored(stack), stack, path, self._mode)

    def _buffer(self, node: Node, live: Any, path: KeyPath) -> Any:
        self._plan.lacks(live, path, "a plain value")
        data = self.numbers(node["data"])
        convert: Any = {"list": type(data).tolist, "bytes": bytes, "bytearray": bytearray}[node["as"]]
        return self._refill(live, node, convert(data))

    def _refill(self, live: Any, node: Any, value: Any) -> Any:
        """`live`, if it is a container that can take the items of `value`; or else `value`."""
        same = type(live) is type(value) and getattr(live, "maxlen", None) == getattr(value, "maxlen", None)
        if not (same and hasattr(live, "clear") and self._may_change(live, node)):
            return value
        self._plan.changes.append(functools.partial(_take_items, live, value))
        return live

    def _may_change(self, live: Any, node: Any) -> bool:
        """One object in two places of the state, as in `[[]] * 2`, can take only one stored value."""
        if not self._mode.in_place:
            return False
        _, first = self._refilled.setdefault(id(live), (live, node))
        return first is node or repr(first) == repr(node)  # by repr, since 1, 1.0 and True are equal

    def _parts(self, node: Node, live: Any, path: KeyPath) -> Any:
        library = adapter(node["library"])
        split = library.split(live) if live is not None else None
        # The parts are not restored in place: `join` may copy them now, before the plan has filled them.
        outer, self._mode = self._mode, self._mode._replace(in_place=False)
        parts = self._children(node["fields"], split[1] if split else {}, path)
        self._mode = outer
        try:
            joined = None if self._plan.differences else library.join(node["kind"], parts, live)
        except LookupError as error:
            return self._plan.differ(path, str(error))
        # The program may train it in place, and go on using the object that it has.
        refill = None if joined is None else library.refiller(live, joined)
        if refill and self._may_change(live, node):
            self._plan.changes.append(refill)
            return live
        return joined

    def _registered(self, node: Node, live: Any, path: KeyPath) -> Any:
        # By its full name or else by its last, so that a class may move between modules.
        named = [kind for kind in registrations if class_name(kind) == node["class"]]
        kind = named[-1] if named else self._classes.find(node["class"], live, registrations.__contains__)
        if not (kind and (from_state := registrations[kind].from_state)):
            advice = "call stepkeeper.register_adapter for it, with from_state="
            return self._plan.differ(path, f"the checkpoint has a {node['class']}: {advice}")
        if not isinstance(live, kind):
            self._plan.lacks(live, path, f"a {node['class']}")
        state = self._in_mode(Mode(in_place=False, places_arrays=True), node["state"], None, path)
        try:
            return None if self._plan.differences else from_state(state)
        except Exception as error:
            raise CheckpointError(f"the from_state of {spell(path)} raised {error!r:.1000}") from error

    def _in_mode(self, mode: Mode, node: Any, live: Any, path: KeyPath) -> Any:
        outer, self._mode = self._mode, mode
        value = self.value(node, live, path)
        self._mode = outer
        return value

    def _enum(self, node: Node, live: Any, path: KeyPath) -> Any:
        self._plan.lacks(live, path, "a plain value")
        kind = self.class_of(node, live, path)
        return None if kind is None else kind[node["name"]]

    def _namedtuple(self, node: Node, live: Any, path: KeyPath) -> Any:
        kind = self.class_of(node, live, path)
        guide = live._asdict() if isinstance(live, tuple) and hasattr(live, "_asdict") else None
        fields = self._fields(node, guide, live, path)
        return None if kind is None else tuple.__new__(kind, fields.values())

    def _record(self, node: Node, live: Any, path: KeyPath) -> Any:
        kind = self.class_of(node, live, path)
        fields = self._fields(node, fields_of(live), live, path)
        if kind is None or (handler := records(kind)) is None:
            return None
        if type(live) is kind and not handler.is_frozen(kind) and self._may_change(live, node):
            self._plan.changes.append(functools.partial(handler.set_fields, live, fields))
            return live
        record = copy.copy(live) if type(live) is kind else handler.blank(kind)
        handler.set_fields(record, fields)
        return record

    def _fields(self, node: Node, guide: dict[str, Any] | None, live: Any, path: KeyPath) -> dict[str, Any]:
        if guide is None:
            self._plan.lacks(live, path, f"a {node['class']}")
        return self._children(node["fields"], guide or {}, path)

    def class_of(self, node: Node, live: Any, path: KeyPath) -> Any:
        kind = self._classes.find(node["class"], live, functools.partial(_can_stand_for, node))
        if kind is None:
            members = list(node["fields"]) if "fields" in node else node["name"]
            advice = "import it, or put one here in the state"
            self._plan.differ(path, f"needs the class {node['class']} with {members}: {advice}")
        return kind

    _BY_TYPE: ClassVar[dict[str, Callable[..., Any]]] = {
        **dict.fromkeys(MAPPINGS, _mapping),
        **dict.fromkeys(COLLECTIONS, _sequence),
        "table": _sequence,
        "stateful": _stateful,
        "frozen": _frozen,
        "pickled": _pickled,
        "buffer": _buffer,
        "parts": _parts,
        "registered": _registered,
        "enum": _enum,
        "namedtuple": _namedtuple,
        "record": _record,
    }


def _can_stand_for(node: Node, kind: type) -> bool:
    if node["type"] == "enum":
        return issubclass(kind, enum.Enum) and node["name"] in kind.__members__
    if node["type"] == "namedtuple":
        return issubclass(kind, tuple) and getattr(kind, "_fields", None) == tuple(node["fields"])
    return is_record(kind)


def _guide(live: Mapping[Any, Any], key: Any, node: Any) -> Any:
    """The live value at `key`. For a nested defaultdict yet to come, a blank one, which has its factory."""
    if key in live:
        return live[key]
    factory = getattr(live, "default_factory", None)
    return factory() if factory and type(node) is dict and node.get("factory") == "other" else None


def _load(set_state: Callable[[Any], object], state: Any, path: KeyPath) -> None:
    try:
        set_state(state)
    except Exception as error:
        refusal = f"{spell(path)} refused its saved state, so the state is only partly restored"
        raise CheckpointError(f"{refusal}: {error!r:.1000}") from error


def _take_items(container: Any, source: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(source)
    else:
        container.extend(source)
    if hasattr(source, METADATA):
        setattr(container, METADATA, getattr(source, METADATA))
