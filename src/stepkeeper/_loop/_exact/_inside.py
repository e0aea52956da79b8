"""An array that a variable shares with an object of the state, as an observation may be its environment's.

Restored as a copy, it would no longer follow what that object writes.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, NotRequired, TypedDict

from stepkeeper._frameworks import Window, array_adapter
from stepkeeper.checkpoint import Pickled, digest_of_all, walk

_MOST_OBJECTS, _MOST_ITEMS = 500, 64


class Inside(TypedDict):
    path: list[Any]  # the name in the state, and the keys that lead from its object to an array
    window: NotRequired[Window]  # if the variable holds only a view of that array


class ArraysInside:
    """Those of a state, as it is at one save."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state

    def find(self, array: Any) -> Inside | None:
        if not (adapter := array_adapter(type(array))) or adapter.is_immutable:
            return None
        candidates = self._by_memory.get(adapter.memory_of(array), ())
        for path, each in candidates:
            if each is array:
                return Inside(path=path)
        for path, each in candidates:
            if window := adapter.window_of(array, each):
                return Inside(path=path, window=window)
        return None

    @functools.cached_property
    def _by_memory(self) -> dict[Hashable, list[tuple[list[Any], Any]]]:
        arrays = defaultdict(list)
        for name, entry in self._state.items():
            found = walk(_unwrapped(entry), lambda each: _members(each).items(), breadth_first=True)
            for keys, each in itertools.islice(found, _MOST_OBJECTS):
                if adapter := array_adapter(type(each)):
                    arrays[adapter.memory_of(each)].append(([name, *keys], each))
        return arrays


def array_inside(state: Mapping[str, Any], inside: Inside, copy: Any) -> Any:
    """The one in the state, or else `copy`: a class may choose to leave its array out of a checkpoint."""
    name, *keys = inside["path"]
    found = _unwrapped(state.get(name))
    for key in keys:
        found = _members(found).get(key)
    if "window" in inside and type(found) is type(copy) and (adapter := array_adapter(type(copy))):
        found = adapter.through_window(found, inside["window"], copy)
    return found if type(found) is type(copy) and digest_of_all(found) == digest_of_all(copy) else copy


def _unwrapped(entry: Any) -> Any:
    return entry.value if type(entry) is Pickled else entry


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= _MOST_ITEMS else {}
    items = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if not isinstance(items, dict) or (items is value and len(items) > _MOST_ITEMS) or callable(value):
        return {}
    return {key: each for key, each in items.items() if type(key) in (str, int)}
