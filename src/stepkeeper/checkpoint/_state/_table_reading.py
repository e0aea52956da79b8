"""From a table back to its items: as new values, a column at a time, or as a tree for each item."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stepkeeper._frameworks import Node, records
from stepkeeper.checkpoint._errors import KeyPath

from ._tables import merged
from ._walk import are_plain

_MOST_DEPTH = 16


class Decoder(Protocol):
    """What a table needs of the walk that it is part of."""

    def value(self, node: Any, live: Any, path: KeyPath) -> Any: ...

    def numbers(self, node: Node) -> NDArray[Any]: ...

    def rows_of(self, stack: Node, path: KeyPath) -> list[Any] | None: ...

    def class_of(self, node: Node, live: Any, path: KeyPath) -> Any: ...


class TableValues:
    """Builds the items anew. One that cannot be built is None, and the plan has the difference."""

    def __init__(self, decoder: Decoder, path: KeyPath) -> None:
        self._decoder, self._path = decoder, (*path, "*")

    def column(self, node: Any, depth: int = 0) -> list[Any]:
        if depth > _MOST_DEPTH:
            raise ValueError("its table nests too deeply")
        if type(node) is list:
            return node if are_plain(node) else list(map(self._item, node))
        if node["type"] == "buffer":
            return list(self._decoder.numbers(node["data"]).tolist())
        which = self._decoder.numbers(node["which"])
        if which.dtype.kind != "u" or which.max() >= len(node["groups"]):
            raise ValueError("its table has an item in no group")
        counts = np.bincount(which.astype(np.intp), minlength=len(node["groups"])).tolist()
        groups = [self._group(each, count, depth) for each, count in zip(node["groups"], counts, strict=True)]
        if list(map(len, groups)) != counts:
            raise ValueError("its table has a group of the wrong length")
        return merged(groups, which)

    def _group(self, node: Any, count: int, depth: int) -> list[Any]:
        if type(node) is list or node["type"] == "buffer":
            return self.column(node, depth)
        if node["type"] == "matrix":
            return list(self._decoder.numbers(node["data"]).reshape(count, -1).tolist())
        if node["type"] == "rows":
            numbers = self._decoder.numbers(node["rows"]).tolist()
            arrays = self._rows(node["stack"], numbers)
            for position, tied in node["tied"]:
                arrays[position] = self._item(tied)
            return arrays
        columns = [self.column(each, depth + 1) for each in node["columns"]]
        rows = zip(*columns, strict=True) if columns else itertools.repeat((), count)
        return list(self._containers(node, rows))

    def _item(self, node: Any) -> Any:
        return self._decoder.value(node, None, self._path)

    def _rows(self, stack: Node, numbers: list[int]) -> list[Any]:
        rows = self._decoder.rows_of(stack, self._path)
        return list(map(rows.__getitem__, numbers)) if rows else [None] * len(numbers)

    def _containers(self, node: Node, rows: Iterator[tuple[Any, ...]]) -> Iterable[Any]:
        if node["type"] in ("tuple", "list"):
            return rows if node["type"] == "tuple" else map(list, rows)
        keyed = map(dict, map(functools.partial(zip, node["keys"]), rows))
        if node["type"] == "dict":
            return keyed
        kind = self._decoder.class_of(node | {"fields": dict.fromkeys(node["keys"])}, None, self._path)
        if kind is None:
            return (None for _ in rows)
        if node["type"] == "namedtuple":
            return map(functools.partial(tuple.__new__, kind), rows)
        return map(_record_builder(kind), keyed)


class TableTrees(TableValues):
    """Gives each item the tree that it would have in a short sequence, so that a live item can guide it."""

    def _item(self, node: Any) -> Any:
        return node

    def _rows(self, stack: Node, numbers: list[int]) -> list[Any]:
        return [stack | {"row": number} for number in numbers]

    def _containers(self, node: Node, rows: Iterator[tuple[Any, ...]]) -> Iterable[Any]:
        if node["type"] == "list":
            return map(list, rows)
        if node["type"] in ("tuple", "dict"):
            return (node | {"items" if node["type"] == "tuple" else "values": list(row)} for row in rows)
        return (node | {"fields": dict(zip(node["keys"], row, strict=True))} for row in rows)


def _record_builder(kind: type) -> Callable[[dict[str, Any]], Any]:
    handler = records(kind)
    assert handler is not None

    def build(fields: dict[str, Any]) -> Any:
        record = handler.blank(kind)
        handler.set_fields(record, fields)
        return record

    return build
