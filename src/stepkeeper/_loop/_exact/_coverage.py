"""Which live objects are saved with the state, and under which of its names."""

import collections
import contextlib
import itertools
import types
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any

from stepkeeper._base import is_user_module
from stepkeeper._frameworks import array_adapter, parts_of, stateful
from stepkeeper._loop._caller import is_left_out
from stepkeeper.checkpoint import Pickled, contents_of, walk

_MOST_OBJECTS = 2000  # of one name, apart from the parts of its models
_LONG = 1000


class Coverage:
    """It contains the id of each such object, and the identity of each array, which its views share.

    For an object that is saved by pickle it also contains `(Pickled, id)`.
    """

    def __init__(self) -> None:
        self._names: dict[Hashable, str | None] = {}
        self.hooks: list[Any] = []  # the functions that a library calls for these objects

    def __contains__(self, key: object) -> bool:
        return key in self._names

    def with_ids(self, ids: Iterable[int]) -> Container[Hashable]:
        return collections.ChainMap(self._names, dict.fromkeys(ids))

    def survey(self, state: Mapping[str, Any], streams: Iterable[Any]) -> None:
        self._names = dict.fromkeys(map(id, (state, *streams)))
        self.hooks = []
        for name, entry in state.items():
            for _, value in itertools.islice(walk(entry, _saved_with, breadth_first=True), _MOST_OBJECTS):
                for part in (value, *(parts_of(value) or ())):
                    self._add(part, name)

    def names_behind(self, values: Iterable[Any], depth: int = 2) -> set[str]:
        """The names of the state that code can reach with `values`: a scheduler leads to its optimizer."""
        found = set()
        for value in {id(each): each for each in values}.values():
            for path, part in itertools.islice(walk(value, _neighbours, breadth_first=True), _LONG):
                if len(path) > depth:
                    break
                found.add(self._names.get(id(part)))
        return {name for name in found if name is not None}

    def _add(self, part: Any, name: str) -> None:
        if part is None or isinstance(part, bool | int | float | str):  # which other values share
            return
        self._names.setdefault(id(part), name)
        if type(part) is Pickled:
            self._names[Pickled, id(part.value)] = name
        elif adapter := array_adapter(type(part)):
            with contextlib.suppress(TypeError):
                self._names.setdefault(adapter.describe(part).identity, name)
        else:
            self.hooks += _hooks_of(part)


def _hooks_of(value: Any) -> list[Any]:
    tables = (each for name, each in getattr(value, "__dict__", {}).items() if name.endswith("_hooks"))
    return [hook for table in tables if isinstance(table, dict) for hook in table.values()]


def _neighbours(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple | dict):
        return itertools.islice(contents_of(value), _LONG)
    is_ours = type(value).__module__.startswith("stepkeeper")
    is_code = isinstance(value, types.ModuleType) or (callable(value) and stateful(value) is None)
    return () if is_ours or is_code else getattr(value, "__dict__", {}).items()


def _saved_with(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) is Pickled:  # what is inside it is built anew, so a variable that holds a part goes stale
        return [("value", value.value)]
    if stateful(value) is None:
        return itertools.islice(contents_of(value), _LONG)
    attributes = getattr(value, "__dict__", {})
    if is_user_module(type(value).__module__) and not parts_of(value):
        return [(name, each) for name, each in attributes.items() if not is_left_out(value, name)]
    # A library's `state_dict` leaves out the objects that it only works on.
    return [(name, each) for name, each in attributes.items() if _is_wrapped(name, value)]


def _is_wrapped(name: str, wrapper: Any) -> bool:
    """As the `optimizer` of an `AcceleratedOptimizer` is, unlike that of a scheduler."""
    return type(wrapper).__name__.lower().endswith(name)
