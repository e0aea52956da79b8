"""Telling quickly that a dict of many arrays would be encoded as it was at the last save."""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

from stepkeeper._frameworks import Leaf, array_adapter, registered
from stepkeeper.checkpoint._errors import KeyPath

from ._walk import MOST_OBJECTS

# Values of these types are equal only if they are stored alike, unlike 0.0 and -0.0, or 1 and True.
_EXACT_TYPES = frozenset({str, int, type(None)})


KeysAndValues = tuple[list[Any], list[Any]]  # the trees of a dict's


class Outline(NamedTuple):
    traits: list[Any]  # all that its tree and its leaves depend on
    arrays: list[Any]


class Encoding(NamedTuple):
    """What came of a dict. It holds no array, which would keep that array's memory in use."""

    traits: list[Any]
    nodes: KeysAndValues
    leaves: list[Leaf]
    positions: list[int]  # of each leaf's source among the outline's arrays
    tied: dict[Hashable, tuple[str, str]]


Encodings = dict[KeyPath, Encoding]


def outline_of(mapping: dict[Any, Any]) -> Outline | None:
    """For a dict of arrays or of dicts of arrays, as a model's and an optimizer's states are."""
    keys, values = list(mapping), list(mapping.values())
    traits: list[Any] = [keys]
    if set(map(type, values)) == {dict}:
        traits.append(lengths := list(map(len, values)))
        if max(lengths) > MOST_OBJECTS:
            return None
        keys = [*keys, *itertools.chain.from_iterable(values)]
        traits.append(keys)
        values = list(itertools.chain.from_iterable(map(dict.values, values)))
    if not _EXACT_TYPES.issuperset(map(type, keys)):
        return None
    kind, *other_kinds = kinds = set(map(type, values)) or {type(None)}
    if kinds <= _EXACT_TYPES:
        return Outline([*traits, values], [])
    if other_kinds or registered(kind) or not (adapter := array_adapter(kind)):
        return None
    if (forms := adapter.forms_of(values)) is None:
        return None
    return Outline([*traits, kind, forms, list(map(adapter.address_of, values))], values)
