"""An array that a variable shares with a `Pickled` object, as an observation may be its environment's own."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from stepkeeper._frameworks import array_adapter
from stepkeeper.checkpoint import Pickled, digest_of_all, walk

_MOST_OBJECTS, _MOST_ITEMS = 500, 64


def path_inside_pickled(state: Mapping[str, Any], array: Any) -> list[Any] | None:
    """The name in the state, and the keys that lead from its object to `array`."""
    for name, entry in state.items() if array_adapter(type(array)) else ():
        if type(entry) is Pickled:
            found = walk(entry.value, lambda each: _holdings(each).items(), breadth_first=True)
            for keys, each in itertools.islice(found, _MOST_OBJECTS):
                if each is array:
                    return [name, *keys]
    return None


def array_inside_pickled(state: Mapping[str, Any], path: Sequence[Any], like: Any) -> Any:
    """The one at `path`, or else `like`: a class may choose to leave its array out of the pickle."""
    name, *keys = path
    found = getattr(state.get(name), "value", None)
    for key in keys:
        found = _holdings(found).get(key)
    return found if type(found) is type(like) and digest_of_all(found) == digest_of_all(like) else like


def _holdings(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= _MOST_ITEMS else {}
    items = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if not isinstance(items, dict) or (items is value and len(items) > _MOST_ITEMS) or callable(value):
        return {}
    return {key: each for key, each in items.items() if type(key) in (str, int)}
