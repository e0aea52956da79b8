"""The one walk over the objects inside a value, for whoever searches it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from stepkeeper.checkpoint._errors import KeyPath
from stepkeeper.checkpoint._state._classes import fields_of

Children = Callable[[Any], Iterable[tuple[Any, Any]]]  # gives each key, and the child under it

PLAIN_TYPES = frozenset({type(None), bool, int, float, str})


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The children of a mapping, a list or a tuple."""
    if isinstance(value, Mapping):
        return value.items()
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
