"""A long container, such as a replay buffer, as a table: like items are grouped, and stored by columns.

A tree and an array for each of a million items would take minutes. Here each pass over the items is a loop
inside Python's or numpy's own code.
"""

import enum
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stepkeeper._frameworks import Adapter, Node, adapters, array_adapter, records, registered, stateful
from stepkeeper.checkpoint._errors import KeyPath

from ._walk import class_name

# Fewer like items than this are stored one by one, and so are containers that are wider or lie deeper.
_LEAST_ROWS, _MOST_COLUMNS, _MOST_DEPTH = 32, 256, 8
# Beside the copy of a larger array, the cost of its own tree does not show.
_MOST_ROW_BYTES = 1 << 20

_NUMBER_DTYPES = {float: np.float64, int: np.int64, bool: np.bool_}


class Column(NamedTuple):
    """The values that some items of a container have in one place."""

    values: list[Any]
    rows: NDArray[Any]  # the positions of those items
    keys: Sequence[Any]  # of all of the container's items
    container: KeyPath
    place: KeyPath  # within an item

    @staticmethod
    def of(items: list[Any], keys: Sequence[Any], container: KeyPath, *place: str) -> Column:
        return Column(items, np.arange(len(items), dtype=np.uint32), keys, container, place)

    @property
    def path(self) -> KeyPath:
        return *self.container, "*", *self.place

    def path_of(self, at: int) -> KeyPath:
        return *self.container, self.keys[self.rows[at]], *self.place

    def inner(self, key: Any, values: list[Any]) -> Column:
        return self._replace(values=values, place=(*self.place, key))


Encode = Callable[[Any, KeyPath], Any]  # gives the tree of any one value


class Files(Protocol):
    """Where a table's arrays go."""

    def packed(self, values: NDArray[Any], path: KeyPath) -> Node: ...

    def stacked(self, library: Adapter, column: Column) -> Node: ...


def numbers_of(values: list[Any], kind: type) -> NDArray[Any] | None:
    """The `values`, which are all of that `kind`, if an array can hold them exactly."""
    try:
        return np.array(values, _NUMBER_DTYPES[kind]) if kind in _NUMBER_DTYPES else None
    except OverflowError:
        return None


def table_of(encode: Encode, files: Files, column: Column) -> Any:
    """The tree of a list of the column's values."""
    groups: list[Any] = []
    which = np.empty(len(column.values), np.uint32)
    for positions, group in _groups(column):
        which[positions] = len(groups)
        groups.append(_by_columns(encode, files, group) or _one_by_one(encode, group))
    if all(type(group) is list for group in groups):
        return merged(groups, which)
    if len(groups) == 1 and groups[0]["type"] == "buffer":
        return groups[0]
    which = which.astype(np.min_scalar_type(len(groups)))
    return {"type": "table", "groups": groups, "which": files.packed(which, (*column.path, "(group)"))}


def merged(groups: list[list[Any]], which: NDArray[Any]) -> list[Any]:
    """The groups' items in one list. `which` gives the group of each."""
    if len(groups) == 1:
        return groups[0]
    iterators = [iter(group) for group in groups]
    return list(map(next, map(iterators.__getitem__, which.tolist())))


def _groups(column: Column) -> Iterator[tuple[NDArray[Any], Column]]:
    """Values of one type and one form, with their positions."""
    for outer, of_a_type in _split(column, type):
        if form := _form_of(type(of_a_type.values[0])):
            yield from ((outer[inner], group) for inner, group in _split(of_a_type, form))
        else:
            yield outer, of_a_type


def _form_of(kind: type) -> Callable[[Any], Hashable] | None:
    if adapter := array_adapter(kind):
        return adapter.form_of
    if kind is list or issubclass(kind, tuple):
        return len
    if kind is dict:
        return _keys_of
    if handler := records(kind):
        return lambda record: tuple(handler.fields(record))
    return None


def _keys_of(mapping: dict[Any, Any]) -> Hashable:
    return tuple(mapping) if len(mapping) <= _MOST_COLUMNS else None


def _split(column: Column, key: Callable[[Any], Hashable]) -> Iterator[tuple[NDArray[Any], Column]]:
    numbers: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    which = np.fromiter(map(numbers.__getitem__, map(key, column.values)), np.uint32, len(column.values))
    if len(numbers) == 1:
        yield np.arange(len(which), dtype=np.uint32), column
        return
    for positions in np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1]):
        values = list(map(column.values.__getitem__, positions.tolist()))
        yield positions, column._replace(values=values, rows=column.rows[positions])


def _one_by_one(encode: Encode, group: Column) -> list[Any]:
    first = group.values[0]
    if first is None or (type(first) is str and all(map(str.isascii, group.values))):
        return group.values
    return [encode(value, group.path_of(at)) for at, value in enumerate(group.values)]


def _by_columns(encode: Encode, files: Files, group: Column) -> Node | None:
    first = group.values[0]
    kind = type(first)
    if len(group.values) < _LEAST_ROWS or len(group.place) > _MOST_DEPTH or registered(kind):
        return None
    if (numbers := numbers_of(group.values, kind)) is not None:
        return {"type": "buffer", "as": "list", "data": files.packed(numbers, group.path)}
    if adapter := array_adapter(kind):
        is_stackable = adapter.form_of(first) is not None and 0 < first.nbytes <= _MOST_ROW_BYTES
        return files.stacked(adapter, group) if is_stackable else None
    if kind is list and (matrix := _matrix_of(group.values)) is not None:
        return {"type": "matrix", "data": files.packed(matrix, group.path)}
    if not (found := _containers(group.values)):
        return None
    node, keys, values_under = found
    columns = [table_of(encode, files, group.inner(key, values_under(key))) for key in keys]
    return node | {"columns": columns}


def _matrix_of(rows: list[list[Any]]) -> NDArray[Any] | None:
    """For lists of one length that hold one kind of number, as tokens do."""
    if not (rows[0] and type(rows[0][0]) in _NUMBER_DTYPES):
        return None
    kinds = set(map(type, itertools.chain.from_iterable(rows)))
    return numbers_of(rows, *kinds) if len(kinds) == 1 else None


def _containers(values: list[Any]) -> tuple[Node, Sequence[Any], Callable[[Any], list[Any]]] | None:
    """If they are containers: what they are, their keys, and how to get the values under one key."""
    first = values[0]
    kind = type(first)

    def items_under(key: Any) -> list[Any]:
        return list(map(operator.itemgetter(key), values))

    if kind in (list, tuple, dict):
        if len(first) > _MOST_COLUMNS:
            return None
        if kind is not dict:
            return {"type": kind.__name__}, range(len(first)), items_under
        kinds = set(map(type, itertools.chain.from_iterable(values)))  # a StrEnum's member equals its text
        are_text = kinds <= {str} and all(map(str.isascii, first))
        return ({"type": "dict", "keys": list(first)}, list(first), items_under) if are_text else None
    if stateful(first) or isinstance(first, enum.Enum):
        return None
    if isinstance(first, tuple) and hasattr(kind, "_fields"):
        names = list(first._fields)  # type: ignore[attr-defined]
        node = {"type": "namedtuple", "class": class_name(kind), "keys": names}
        return node, names, lambda name: items_under(names.index(name))
    if (handler := records(kind)) and not any(adapter.split(first) for adapter in adapters()):
        fields = list(map(handler.fields, values))
        node = {"type": "record", "class": class_name(kind), "keys": list(fields[0])}
        return node, list(fields[0]), lambda name: list(map(operator.itemgetter(name), fields))
    return None
