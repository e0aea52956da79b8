"""Finding the arrays that any object holds, and putting another in the place of one."""

import contextlib
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from stepkeeper._frameworks import array_adapter
from stepkeeper.checkpoint import walk

_MOST_OBJECTS = 1000  # the nearest first
_MOST_ITEMS = 64
_CODE = (type, types.ModuleType, types.FunctionType)


def arrays_in(root: Any) -> Iterator[tuple[list[Any], Any]]:
    """Each with the keys that lead to it. Those that never change are left out."""
    found = walk(root, lambda each: members_of(each).items(), breadth_first=True)
    for keys, each in itertools.islice(found, _MOST_OBJECTS):
        if (adapter := array_adapter(type(each))) and not adapter.is_immutable:
            yield list(keys), each


def member_at(root: Any, keys: Sequence[Any]) -> Any:
    """None if there is none."""
    for key in keys:
        root = members_of(root).get(key)
    return root


def with_member(root: Any, keys: Sequence[Any], new: Any) -> Any:
    """`root`, changed in place unless it is a tuple or is itself replaced."""
    if not keys:
        return new
    key, old = keys[0], member_at(root, keys[:1])
    if (child := with_member(old, keys[1:], new)) is old:
        return root
    if isinstance(root, tuple):
        items = [*root[:key], child, *root[key + 1 :]]
        return getattr(root, "_make", type(root))(items)
    if isinstance(root, list | dict):
        root[key] = child
    else:
        object.__setattr__(root, key, child)
    return root


def members_of(value: Any) -> dict[Any, Any]:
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
