"""Looking inside values: the fields of the user's classes, and the one walk for whoever searches a state."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from stepkeeper._frameworks import adapters, records
from stepkeeper.checkpoint._errors import KeyPath

Children = Callable[[Any], Iterable[tuple[Any, Any]]]  # gives each key, and the child under it

PLAIN_TYPES = frozenset({type(None), bool, int, float, str})

# A container with more items than this is taken for data, among which there is no model or optimizer.
MOST_OBJECTS = 1000


def are_plain(values: Iterable[Any]) -> bool:
    return PLAIN_TYPES.issuperset(map(type, values))


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def is_record(kind: type) -> bool:
    return records(kind) is not None


def fields_of(value: Any) -> dict[str, Any] | None:
    """The attributes of a record, such as a dataclass or a namespace."""
    found = records(type(value))
    return found.fields(value) if found else None


class ClassFinder:
    """Finds a stored class in the live state, or among those that are loaded. Nothing is imported."""

    def __init__(self) -> None:
        self._in_state: dict[str, type] = {}

    def find(self, name: str, live: Any, fits: Callable[[type], bool]) -> Any:
        module, _, qualified = name.partition(":")
        # By its last name, so that a class may move between modules.
        if type(live).__name__ == qualified.rpartition(".")[2] and fits(type(live)):
            self._in_state[name] = type(live)
        found = self._in_state.get(name) or _loaded(module, qualified)
        return found if found is not None and fits(found) else None


def _loaded(module: str, qualified: str) -> type | None:
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    # A finalizer would run on whatever attributes the checkpoint chose.
    return found if isinstance(found, type) and not hasattr(found, "__del__") else None


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The children of a mapping, a list or a tuple."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, Mapping):
        return () if any(each.is_opaque(value) for each in adapters()) else value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def contents_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """`items_of`, or the fields of a dataclass or a namespace."""
    return items_of(value) or items_of(fields_of(value))


def walk(root: Any, children: Children, breadth_first: bool = False) -> Iterator[tuple[KeyPath, Any]]:
    """Each object once, `root` first, with the first path that leads to it. Plain values are left out."""
    seen: dict[int, Any] = {}  # keeps each object, so that no other can come to have its id
    pending: deque[tuple[KeyPath, Any]] = deque([((), root)])
    while pending:
        path, value = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield path, value
        found = [((*path, key), child) for key, child in children(value) if type(child) not in PLAIN_TYPES]
        if breadth_first:
            pending.extend(found)
        else:
            pending.extendleft(reversed(found))


def objects_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """The objects and arrays of a state, by their paths. It does not look into a `state_dict`."""
    return {path: value for path, value in _found_in(state) if type(value) not in (list, tuple, dict)}


def data_in(state: Mapping[str, Any]) -> list[str]:
    """The paths of the containers that are too long for `objects_of` to look into."""
    return [path for path, value in _found_in(state) if _is_long(value) and value is not state]


def _is_long(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and len(value) > MOST_OBJECTS


def _found_in(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    def children(value: Any) -> Iterable[tuple[Any, Any]]:
        return () if _is_long(value) and value is not state else contents_of(value)

    return (("/".join(map(str, path)), value) for path, value in walk(state, children, breadth_first=True))
