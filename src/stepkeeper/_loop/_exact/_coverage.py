"""Which live objects are saved with the state, and under which of its names."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from stepkeeper._base import is_user_module
from stepkeeper._frameworks import adapters, array_adapter, stateful
from stepkeeper.checkpoint import Pickled, contents_of, walk

_MOST_OBJECTS = 2000  # of one name, apart from the parts of its models
_LONG = 1000


def coverage_of(state: Mapping[str, Any]) -> dict[Hashable, str]:
    """By the id of each object, and by the identity of each array, which its views share."""
    covered: dict[Hashable, str] = {}
    for name, entry in state.items():
        inside = itertools.islice(walk(entry, _saved_with, breadth_first=True), _MOST_OBJECTS)
        for _, value in inside:
            for part in (value, *_parts_of(value)):
                covered.setdefault(id(part), name)
                if adapter := array_adapter(type(part)):
                    with contextlib.suppress(TypeError):
                        covered.setdefault(adapter.describe(part).identity, name)
    return covered


def names_behind(values: Iterable[Any], covered: Mapping[Hashable, str]) -> set[str]:
    """The names of the state that code can reach with `values`: a scheduler leads to its optimizer."""
    found = set()
    for value in {id(each): each for each in values}.values():
        for path, part in itertools.islice(walk(value, _neighbours, breadth_first=True), _LONG):
            if len(path) > 2:
                break
            if id(part) in covered:
                found.add(covered[id(part)])
    return found


def _parts_of(value: Any) -> list[Any]:
    return next((parts for adapter in adapters() if (parts := adapter.parts_of(value)) is not None), [])


def _neighbours(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple | dict):
        return itertools.islice(contents_of(value), _LONG)
    is_ours = type(value).__module__.startswith("stepkeeper")
    is_code = callable(value) and stateful(value) is None
    return () if is_ours or is_code else getattr(value, "__dict__", {}).items()


def _saved_with(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) is Pickled:
        inside = walk(value.value, _neighbours, breadth_first=True)
        return enumerate(each for _, each in itertools.islice(inside, _MOST_OBJECTS))
    if stateful(value) is None:
        return itertools.islice(contents_of(value), _LONG)
    attributes = getattr(value, "__dict__", {})
    # The user's own `state_dict` is trusted. A library's leaves out the objects that it only works on.
    if is_user_module(type(value).__module__) and not _parts_of(value):
        return attributes.items()
    return [(name, each) for name, each in attributes.items() if _is_wrapped(name, value)]


def _is_wrapped(name: str, wrapper: Any) -> bool:
    """As the `optimizer` of an `AcceleratedOptimizer` is, unlike that of a scheduler."""
    return type(wrapper).__name__.lower().endswith(name)
