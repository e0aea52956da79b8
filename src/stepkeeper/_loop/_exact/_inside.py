"""An array that a variable shares with an object of the state, as an observation may be its environment's.

Restored as a copy, it would no longer follow what that object writes.
"""

import contextlib
import functools
import itertools
import types
from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

from stepkeeper._frameworks import Placement, array_adapter
from stepkeeper.checkpoint import Pickled, digest_of_all, walk

_MOST_OBJECTS = 1000  # of the whole state, the nearest first
_MOST_ITEMS = 64
_CODE = (type, types.ModuleType, types.FunctionType)


class Inside(TypedDict):
    path: list[Any]  # the name in the state, and the keys that lead from its object to an array
    # If the variable holds only a view of that array, these two in bytes:
    offset: NotRequired[int]
    strides: NotRequired[list[int]]


class _Found(NamedTuple):
    path: list[Any]
    array: Any
    placement: Placement | None


class ArraysInside:
    """Those of a state, as it is at one save."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state

    def find(self, array: Any) -> Inside | None:
        if not (adapter := array_adapter(type(array))) or adapter.is_immutable:
            return None
        for each in self._arrays:
            if each.array is array:
                return Inside(path=each.path)
        if view := adapter.placement(array):
            for path, _, whole in self._arrays:
                if whole and whole.contains(view):
                    return Inside(path=path, offset=view.address - whole.address, strides=list(view.strides))
        return None

    @functools.cached_property
    def _arrays(self) -> list[_Found]:
        entries = _entries(self._state)

        def children(value: Any) -> Any:
            return (entries if value is entries else _members(value)).items()

        return [
            _Found(list(path), each, adapter.placement(each))
            for path, each in itertools.islice(walk(entries, children, breadth_first=True), _MOST_OBJECTS)
            if (adapter := array_adapter(type(each)))
        ]


def array_inside(state: Mapping[str, Any], inside: Inside, copy: Any) -> Any:
    """The one in the state, or else `copy`: a class may choose to leave its array out of a checkpoint."""
    name, *keys = inside["path"]
    found = _entries(state).get(name)
    for key in keys:
        found = _members(found).get(key)
    if "offset" in inside:
        found = _view_into(found, inside["offset"], inside["strides"], copy)
    return found if type(found) is type(copy) and digest_of_all(found) == digest_of_all(copy) else copy


def _view_into(array: Any, offset: int, strides: list[int], like: Any) -> Any:
    """None unless it fits, since the program may have been edited."""
    owner, viewer = array_adapter(type(array)), array_adapter(type(like))
    if not (owner and viewer):
        return None
    whole, view = owner.placement(array), viewer.placement(like)
    if not (whole and view and len(strides) == len(view.shape)):
        return None
    if not whole.contains(view._replace(address=whole.address + offset, strides=strides)):
        return None
    return viewer.view_of_bytes(owner.raw_bytes(array), offset, strides, like)


def _entries(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each.value if type(each) is Pickled else each for name, each in state.items()}


def _members(value: Any) -> dict[Any, Any]:
    kind = type(value)  # `isinstance` would ask a proxy, which may raise
    if issubclass(kind, (*_CODE, str, bytes)) or array_adapter(kind):
        return {}
    items: dict[Any, Any]
    if not issubclass(kind, list | tuple | dict):
        items = _attributes(value)
    elif len(value) > _MOST_ITEMS:
        return {}
    else:
        items = value if issubclass(kind, dict) else dict(enumerate(value))
    return {key: each for key, each in items.items() if type(key) in (str, int) and not _is_empty(each)}


def _attributes(value: Any) -> dict[str, Any]:
    """Without running the code of its class."""
    found = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for name, slot in _slots(type(value)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


@functools.lru_cache(maxsize=256)
def _slots(kind: type) -> list[tuple[str, Any]]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return [(name, each) for name, each in members if type(each) is types.MemberDescriptorType]


def _is_empty(value: Any) -> bool:
    """A torch module has a dozen such tables, which would crowd out its arrays."""
    return issubclass(type(value), dict | set) and not value
